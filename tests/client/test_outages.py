"""While the daemon is absent or hung, each call gives up by its own clock, and a run hears `cancel`."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensord
from tests.support import fake
from tests.support.processes import freeze
from tests.support.waiting import wait_until

THREADS = 12
PATIENCE = 1.0


def failure_of(call):
    with pytest.raises(tensord.Error) as caught:
        call()
    return caught.value


@pytest.mark.parametrize("outage", ["absent", "hung"])
@pytest.mark.system
def test_calls_wait_side_by_side_and_all_works_again_afterwards(start_daemon, outage):
    daemon = start_daemon()
    runtime, patient_runtime = daemon.connect(timeout=PATIENCE), daemon.connect(timeout=3600)
    model = runtime.compile(fake.model(add=1))
    executors = [model.create_executor() for _ in range(THREADS)]
    patient, closed = (patient_runtime.compile(fake.model(add=1)).create_executor() for _ in range(2))
    if outage == "absent":
        daemon.stop()
    else:
        worker = daemon.worker()
        freeze(daemon.process.pid)
        worker.kill()  # So that runs need the daemon.
    wait_until(lambda: not patient._core.runner.is_ready())

    calls = [each.run for each in executors]
    calls += [lambda: model([1] * 4, [0, 0]), lambda: runtime.allocate_memory(8)] * THREADS
    with ThreadPoolExecutor(len(calls)) as pool:
        start = time.monotonic()
        failures = list(pool.map(failure_of, calls))
        assert PATIENCE <= time.monotonic() - start < THREADS * PATIENCE / 2
        assert {type(failure) for failure in failures} == {tensord.DaemonUnavailableError}

        ahead = pool.submit(patient_runtime.devices)
        assert isinstance(
            failure_of(lambda: patient.run(timeout=0.05)),
            tensord.DaemonUnavailableError | tensord.DeadlineExceededError,
        )
        for executor, end in ((patient, patient.cancel), (closed, closed.close)):
            future = executor.submit(timeout=None)
            with pytest.raises(tensord.BusyError):
                executor.run()
            end()
            assert isinstance(future.exception(60), tensord.RunCancelledError)

        daemon.start() if outage == "absent" else daemon.process.send_signal(signal.SIGCONT)
        assert ahead.result(60)
    assert fake.run(patient, 1) == 2
    assert [fake.run(each, 2) for each in executors] == [3] * THREADS


@pytest.mark.system
def test_a_client_that_was_stopped_does_not_blame_the_daemon(shared_daemon, journal):
    code = """
import sys, tensord
from tests.support import fake
print(tensord.connect(timeout=1.5).compile(fake.model(delay_ms=1200, journal=sys.argv[1])).device)
"""
    client = shared_daemon.python(code, journal.path)
    wait_until(journal.lines)
    freeze(client.pid)
    time.sleep(1.6)
    client.send_signal(signal.SIGCONT)
    assert client.communicate(timeout=60)[0] == "fake\n"
