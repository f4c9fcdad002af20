"""When tensordinfer waits, drops and recovers, in real pipelines under the sanitizers."""

import itertools

import numpy as np
import pytest

from tests.client.gstreamer.pipelines import CAMERA, TINY
from tests.support import fake
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("gstreamer")]


@pytest.fixture
def occupy(daemon, journal):
    """Takes the daemon's only lane, until the journal's gate opens."""
    with daemon.connect() as runtime:
        executor = runtime.compile(fake.model(journal=journal)).create_executor(priority="high")

        def occupy():
            fake.prepare(executor, 1000, fake.GATE).submit()
            journal.await_run(1000)

        yield occupy
        journal.open_gate()


def await_queued(daemon, count):
    wait_until(lambda: sum(worker.queued for worker in daemon.status().workers) == count)


def test_a_live_source_goes_on_while_the_model_waits_and_the_newest_frame_wins(
    start, occupy, journal, daemon
):
    run = start(CAMERA).until("tensordinfer")
    occupy()
    await_queued(daemon, 1)
    run.command("nothing").until("frame", 30)
    results_before, newest = len(run["tensordinfer"]), run.times("frame")[-1]
    journal.open_gate()
    run.until("tensordinfer", 2)
    assert run.times("tensordinfer")[results_before + 1] >= newest
    wait_until(lambda: any(client.activity.dropped >= 20 for client in daemon.status().clients))
    counts = run.command("eos").end().counts()
    assert counts["done"] + counts["dropped"] == len(run["frame"])
    assert counts.keys() == {"done", "dropped"}
    assert set(run.times("tensordinfer")) < set(run.times("frame"))
    assert run.times("tensordinfer")[-1] == run.times("frame")[-1]


def test_a_live_frame_carries_the_latest_results(start):
    run = start(CAMERA).until("attached", 5).command("stop").end()
    for (_, frame), (name, attached) in itertools.pairwise(
        each for each in run.events if each[0] in ("frame", "attached")
    ):
        if name == "attached":
            assert attached in run["tensordinfer"] and attached["timestamp"] < frame["timestamp"]


def test_two_live_elements_in_a_row_reuse_their_pool(start):
    source = f"videotestsrc num-buffers=60 is-live=true ! {TINY},framerate=100/1 ! tensordinfer model=served"
    run = start(source, delay_ms=15).end()
    assert "copied" not in run.counts() and max(frame["memory"] for frame in run["frame"]) <= 8


def test_drop_overrules_the_kind_of_source(start):
    waits = start(
        f"videotestsrc is-live=true num-buffers=4 ! {TINY},framerate=100/1", "drop=never", delay_ms=30
    ).end()
    assert waits.counts() == {"done": 4}
    assert len(waits["attached"]) == 4
    drops = start(f"videotestsrc num-buffers=200 ! {TINY}", "drop=always", delay_ms=100).end()
    assert drops.counts()["dropped"] > 100


def test_drawing_downstream_never_reaches_the_model(start):
    source = f"videotestsrc pattern=black is-live=true num-buffers=30 ! {TINY},framerate=200/1"
    run = start(source, sink="videobalance brightness=1 ! fakesink").end()
    assert np.max(run.images()) == 0


def test_priority_decides_who_runs_first(start, occupy, journal, daemon):
    for gray, priority in [(10, "low"), (20, "high")]:
        source = f"videotestsrc pattern=solid-color foreground-color={gray * 0x10101} ! {TINY},framerate=20/1"
        start(source, f"priority={priority}", sink="fakesink sync=true", journal=journal).until("frame")
    occupy()
    await_queued(daemon, 2)
    journal.open_gate()
    wait_until(lambda: journal.runs()[-1] != 1000)
    assert journal.runs()[journal.runs().index(1000) + 1] == 20


@pytest.mark.parametrize("drop", ["never", "always"])
def test_a_seek_and_a_stop_do_not_wait_for_the_model(start, occupy, journal, daemon, drop):
    source = f"videotestsrc ! {TINY},framerate=50/1"
    run = start(source, f"drop={drop}", sink="fakesink sync=true").until("tensordinfer")
    occupy()
    await_queued(daemon, 1)
    run.command("seek")
    before = len(run["tensordinfer"])
    assert "failed" not in run.command("stop").end().counts()
    assert len(run["tensordinfer"]) == before
    assert run["error"] == run["warning"] == []


@pytest.mark.parametrize("drop", ["never", "always"])
def test_results_go_on_after_a_seek_and_a_restart(start, drop):
    run = start(f"videotestsrc ! {TINY},framerate=50/1", f"drop={drop}", sink="fakesink sync=true")
    run.until("tensordinfer").command("seek").until("tensordinfer")
    latest = run["tensordinfer"][-1]
    assert latest["stream-time"] == latest["timestamp"] == latest["running-time"] + 100 * 10**9
    assert run.command("restart").until("tensordinfer").times("tensordinfer")[-1] < 100 * 10**9
    assert run.command("stop").end()["error"] == []


def test_a_camera_outlives_a_crash_of_the_daemon(start, start_daemon):
    own = start_daemon()
    run = start(CAMERA, env=own.env).until("tensordinfer")
    own.stop(9)
    run.command("nothing").until("frame", 20)
    own.start()
    run.command("nothing").until("tensordinfer", 3).command("stop").end()
    assert len(run["warning"]) <= 1
    assert run["error"] == []
    assert "copied" not in run.counts()


def test_a_pool_grows_without_the_daemon_and_a_changed_model_is_an_error(start, start_daemon, tmp_path):
    served = tmp_path / "served"
    served.write_bytes(fake.model(shape=(1, 4, 4, 3), dtype="uint8", commands=False))
    own = start_daemon(f"[models.served]\nmodel_path = '{served}'")
    run = start(CAMERA, "model=served", env=own.env).until("tensordinfer")
    own.stop(9)
    # If each new frame waited for the daemon, these would outlast the test.
    run.command("hoard").until("frame", 30)
    served.write_bytes(fake.model(shape=(1, 8, 8, 3), dtype="uint8", commands=False))
    own.start()
    assert "another version" in run.end()["error"][0]["text"]


def test_a_file_loses_no_frame_to_a_crash_of_the_worker(start, start_daemon, journal):
    own = start_daemon()
    source = f"videotestsrc pattern=white num-buffers=3 ! {TINY}"
    run = start(source, env=own.env, delay_ms=200, journal=journal)
    journal.await_run(255)
    own.kill_worker()
    assert run.end().counts() == {"done": 3}


def test_a_timeout_warns_a_camera_once_and_stops_a_file(start, daemon, occupy):
    with daemon.connect() as runtime:
        runtime.open("served")  # It loads in the background.
    occupy()
    camera = start(CAMERA, "model=served timeout=5").until("warning").until("frame", 20).command("stop").end()
    assert (len(camera["warning"]), camera["error"]) == (1, [])
    file = start(f"videotestsrc ! {TINY}", "model=served timeout=5").end()
    assert file["error"]
    assert file.counts() == {"failed": 1}


def test_a_full_budget_costs_copies_and_not_the_video(start, start_daemon):
    own = start_daemon("[limits.client]\nbuffers = 7")
    source = f"videotestsrc num-buffers=12 ! {TINY} ! queue min-threshold-buffers=12"
    counts = start(source, env=own.env).end().counts()
    assert counts["done"] == 12
    assert counts["copied"] > 0
