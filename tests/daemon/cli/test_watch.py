"""Cameras as `watch`, `status`, `doctor` and the metrics show them."""

import contextlib
import io
import json
import re
import subprocess
import sys
import time
import urllib.request

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

import tensord
from tensord_daemon.cli.doctor import cameras as doctor
from tensord_daemon.cli.status import view
from tests.support import needs, spots
from tests.support.daemon import Daemon
from tests.support.ports import reserved_port
from tests.support.waiting import wait_until

CAMERAS = """
[cameras]
tint = { source = "camera:yard", model = "tints" }
plain = { source = "camera:yard" }
lost = { source = "rtsp://admin:hunter2@127.0.0.1:1/", model = "absent" }
idle = { source = "program" }

[cameras.yard]
source = "program"
model = "spots"
zones = { porch = [[0, 0], [0.6, 0], [0.6, 1], [0, 1]] }
lines = { gate = [[0.5, 0], [0.5, 1]] }
then = { model = "tints" }
"""
WALK = [1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 6]
"""The columns of a red spot."""


@pytest.fixture(scope="module")
def port():
    with reserved_port() as reserved:
        yield reserved


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, port):
    with Daemon(
        f"[metrics]\nport = {port}\n{spots.served(tmp_path_factory.mktemp('models'))}{CAMERAS}"
    ) as it:
        yield it


@pytest.fixture(scope="module")
def printed(daemon):
    """What four commands printed while the spot walked past. The feed stays open."""
    commands = {
        "json": ["--json", "yard", "tint", "plain"],
        "text": ["yard", f"--count={len(WALK)}"],
        "events json": ["--events", "--json", "yard", "--count=5"],
        "events text": ["--events", "yard", "--count=5"],
    }
    commands["json"].append(f"--count={3 * len(WALK)}")
    outputs = {name: [] for name in commands}
    runtime = daemon.connect()
    feed = runtime.feed("yard", 128, 128, "rgb")
    with contextlib.ExitStack() as stack:
        running = {}
        for name, words in commands.items():
            command = [sys.executable, "-m", "tensord_daemon", "watch", *words]
            running[name] = stack.enter_context(
                subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(running[name].kill)
        wait_until(lambda: sum(camera.subscribers for camera in runtime.cameras()) == 6)
        start = time.monotonic()
        for number, column in enumerate(WALK):
            feed.put(spots.picture(("red", column, 3)), captured=start + number / 2)
            for name in ("json", "json", "json", "text"):  # One that fell behind would miss results.
                outputs[name].append(running[name].stdout.readline().rstrip("\n"))
        for name, process in running.items():
            outputs[name] += process.stdout.read().splitlines()
        assert [process.wait(60) for process in running.values()] == [0] * 4
    with feed:
        yield outputs


def test_watch_prints_each_result(printed):
    lines = list(map(json.loads, printed["json"]))
    yard, tint, plain = (
        [each for each in lines if each["camera"] == name] for name in ("yard", "tint", "plain")
    )
    for results in (yard, tint, plain):
        assert [each["sequence"] for each in results] == list(range(len(WALK)))
    (found,) = yard[2]["detections"]
    assert (found["label"], found["box"], found["zones"]) == ("red", [8, 40, 40, 72], ["porch"])
    assert found["classes"][0]["label"] == tint[2]["classes"][0]["label"] == "red"
    assert plain[0].keys() == {"camera", "sequence", "time"}
    text = f"yard frame 2: 99.6% red #{found['track']} (red) at (8, 40, 40, 72) in porch"
    assert re.fullmatch(rf"\d\d:\d\d:\d\d\.\d\d\d {re.escape(text)}", printed["text"][2])


def test_watch_prints_each_event(printed):
    events = list(map(json.loads, printed["events json"]))
    assert [each["kind"] for each in events] == ["online", "appeared", "entered", "crossed", "exited"]
    assert events[0].keys() == {"camera", "kind", "time"}
    assert (events[3]["name"], events[3]["direction"]) == ("gate", "right")
    track = events[3]["detection"]["track"]
    lines = [line.split(" ", 1)[1] for line in printed["events text"]]
    assert lines[::3] == ["yard: online", f"yard: red #{track} crossed gate going right"]


def test_the_status_totals_the_entries_and_the_crossings(daemon, printed):
    status = daemon.status()
    (yard,) = (camera for camera in status.cameras if camera.name == "yard")
    assert (yard.entries, yard.crossings) == ({"porch": 1}, {"gate": {"left": 0, "right": 1}})
    assert (yard.entries_by_class, yard.crossings_by_class) == (
        {"red": yard.entries},
        {"red": yard.crossings},
    )
    console = Console(file=io.StringIO(), width=200)
    console.print(view(status))
    assert re.search(r"^yard +gate +crossed going right +1 +red 1 *$", console.file.getvalue(), re.MULTILINE)


@pytest.mark.system
def test_watch_says_why_a_camera_is_silent(daemon):
    command = [sys.executable, "-m", "tensord_daemon", "watch", "idle"]
    with subprocess.Popen(command, env=daemon.env, stderr=subprocess.PIPE, text=True) as watch:
        try:
            assert watch.stderr.readline() == "tensord: camera idle: no program is feeding it\n"
        finally:
            watch.kill()


@pytest.mark.system
def test_watch_refuses_what_will_never_print(daemon, shared_daemon):
    for result, words in (
        (daemon.cli("watch", "yarb"), "no camera 'yarb'"),
        (daemon.cli("watch", "lost"), "absent"),
        (shared_daemon.cli("watch"), "[cameras.NAME]"),
    ):
        assert (result.returncode, result.stdout) == (1, "")
        assert words in result.stderr


@pytest.mark.system
def test_run_points_to_watch_for_a_camera_of_the_daemon(daemon):
    for source in ("yard", "camera:yard"):
        assert "`tensord watch yard`" in daemon.cli("run", "spots", source).stderr


@pytest.mark.system
def test_status_and_doctor_show_each_camera_and_no_password(daemon, printed):
    status, checks = daemon.cli("status"), daemon.cli("doctor", "--json")
    assert re.search(
        rf"^yard +streaming +128x128 rgb +spots +[\d.]+ +{len(WALK)} ", status.stdout, re.MULTILINE
    )
    assert re.search(r"^camera lost: .*absent", status.stdout, re.MULTILINE)
    levels = [each["level"] for each in json.loads(checks.stdout) if each["check"] == "camera"]
    assert (levels, checks.returncode) == (["ok", "ok", "problem", "warning", "ok"], 1)
    assert re.search(r"^tensord status +\d+ ", status.stdout, re.MULTILINE)
    assert "hunter2" not in status.stdout + checks.stdout


@pytest.mark.parametrize(
    ("fields", "level", "words"),
    [
        ({"notice": "it decodes in software"}, "warning", "in software"),
        ({"results": 20, "dropped": 80}, "warning", "drops 80%"),
        ({"outages": 2, "last_error": "it stalled"}, "warning", "it stalled (it has recovered"),
        ({"state": "connecting", "error": "wrong password"}, "problem", "wrong password"),
        ({"error": "the run failed"}, "problem", "the run failed"),
        ({"state": "ended"}, "note", "to its end"),
    ],
)
def test_doctor_judges_a_camera(fields, level, words):
    camera = replace(tensord.Camera(name="door", state="streaming", source="/srv/clip.mp4"), **fields)
    *_, finding = doctor.check([camera], None)
    assert finding.level == level and words in finding.text


def test_the_metrics_count_each_camera_and_prometheus_finds_no_fault(printed, port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
        text = response.read().decode()
    values = {
        (sample.name.removeprefix("tensord_camera_"), sample.labels.get("camera")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert [values["up", name] for name in ("yard", "lost", "idle")] == [1, 0, 0]
    assert (values["results_total", "yard"], values["events_total", "yard"]) == (len(WALK), 4)
    assert 'tensord_camera_entries_total{camera="yard",zone="porch"} 1.0' in text
    assert 'tensord_camera_crossings_total{camera="yard",direction="right",line="gate"} 1.0' in text
    assert 'class_entries_total{camera="yard",class="red",zone="porch"} 1.0' in text
    assert 'class_crossings_total{camera="yard",class="red",direction="right",line="gate"} 1.0' in text
    assert "hunter2" not in text
    checked = subprocess.run(
        [needs.program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stderr
