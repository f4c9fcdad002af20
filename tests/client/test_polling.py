"""A run polls for its reply only while that pays, and nothing spins otherwise."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensord._runs.polling import WINDOW_NS, Polling
from tests.support import fake


def polled(waits):
    """For each run, whether it polled."""
    polling, choices = Polling(), []
    for wait in waits:
        choices.append(polling.pays())
        if choices[-1]:
            polling.took(wait)
    return choices


def test_polling_goes_on_while_replies_are_quick_and_comes_back_after_any_stall():
    assert all(polled([WINDOW_NS] * 100))
    assert polled([60 * 10**9] + [1000] * 1030) == [True] + [False] * 1024 + [True] * 6


@given(st.lists(st.tuples(st.integers(0, 10**7), st.integers(1, 200)), max_size=20))
def test_polling_in_vain_costs_at_most_16_microseconds_a_run(stretches):
    waits = [wait for wait, runs in stretches for _ in range(runs)]
    in_vain = sum(poll and wait > WINDOW_NS for poll, wait in zip(polled(waits), waits, strict=True))
    assert (in_vain - 1) * WINDOW_NS <= 16_000 * len(waits)


@pytest.mark.parametrize("burst", [False, True])
def test_client_and_worker_sleep_through_a_long_wait(start_daemon, burst):
    daemon = start_daemon()
    model = daemon.connect().compile(fake.model(), device="fake")
    resting, waiting = (model.create_executor(burst=burst) for _ in range(2))
    assert fake.run(resting, 1) == 1
    worker = daemon.worker()

    def cpu_seconds():
        return time.thread_time() + sum(worker.cpu_times()[:2])

    before = cpu_seconds()
    assert fake.run(waiting, 2, fake.SLEEP, 500) == 2
    assert cpu_seconds() - before < 0.1
