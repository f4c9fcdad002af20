"""Processors with fast and slow cores, from made-up ratings."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensord_daemon.machine_limits import fast_and_slow_cores
from tensord_daemon.worker import cores
from tests.support import fake
from tests.support.daemon import FAKE_SITE
from tests.support.processes import cores_of_threads

RK3588 = [414] * 4 + [1024, 1024, 1002, 1002]
QCS6490 = [446] * 4 + [889] * 3 + [1024]


def rate(folder, capacities):
    for core, capacity in capacities:
        (folder / f"cpu{core}").mkdir()
        (folder / f"cpu{core}/cpu_capacity").write_text(f"{capacity}\n")


@pytest.mark.parametrize(
    ("capacities", "allowed", "slow"),
    [
        (RK3588, range(8), {0, 1, 2, 3}),
        (QCS6490, range(8), {0, 1, 2, 3}),
        (RK3588, range(3, 6), {3}),
        (RK3588, range(4), set()),
        ([], range(4), set()),
    ],
)
def test_cores_are_slow_only_beside_faster_ones_that_may_be_used(tmp_path, capacities, allowed, slow):
    rate(tmp_path, enumerate(capacities))
    assert fast_and_slow_cores(set(allowed), tmp_path) == (set(allowed) - slow, slow)


def test_single_threads_fill_the_fast_cores_first_and_several_stay_on_one_kind(monkeypatch):
    fast, slow, placed = {4, 5}, {0, 1, 2, 3}, []
    monkeypatch.setattr(cores, "_bind_to", placed.append)
    board = cores.Cores(fast, slow)
    for together in ([1, 1, 1], [2, 1, 2], [4, 1], [6], [1]):
        with contextlib.ExitStack() as running:
            for threads in together:
                running.enter_context(board.running(threads))
    assert placed == [fast, fast, slow, fast, slow, fast, slow, fast, fast | slow, fast]


def test_threads_that_a_runtime_starts_inherit_the_models_cores(monkeypatch):
    everywhere = os.sched_getaffinity(0)
    home = {max(everywhere)}
    monkeypatch.setattr(cores.Cores, "home_of", lambda self, threads: home)
    monkeypatch.setattr(cores, "unequal_cores", lambda: cores.Cores(home, everywhere - home))
    for threads, expected in [(2, home), (1, everywhere)]:
        with cores.at_home(threads), ThreadPoolExecutor(1) as helpers:
            assert helpers.submit(os.sched_getaffinity, 0).result() == expected
        assert os.sched_getaffinity(0) == everywhere


def test_a_workers_first_run_takes_the_fast_core_and_one_beside_it_a_slow_one(
    start_daemon, journal, tmp_path
):
    *slow, fast = sorted(os.sched_getaffinity(0))
    if not slow:
        pytest.skip("needs two cores")
    rate(tmp_path, [(fast, 1024), *((core, 400) for core in slow)])
    (tmp_path / "sitecustomize.py").write_text(
        f"from tensord_daemon import machine_limits as m; m._CPUS = m.Path({str(tmp_path)!r})"
    )
    daemon = start_daemon("[service]\nthreads = 2", env={"PYTHONPATH": f"{tmp_path}:{FAKE_SITE}"})
    model = daemon.connect().compile(fake.model(journal=journal), device="fake")

    executors = [fake.prepare(model.create_executor(), value, fake.GATE) for value in (1, 2)]
    worker = daemon.worker()
    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        stack.callback(journal.open_gate)
        for value, kind in [(1, {fast}), (2, set(slow))]:
            pool.submit(executors[value - 1].run)
            journal.await_run(value)
            assert cores_of_threads(worker).count(kind) == 1
