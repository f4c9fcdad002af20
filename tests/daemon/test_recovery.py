"""Each test kills something, and is named for what must survive."""

import concurrent.futures
import contextlib
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensord
from tests.support import fake
from tests.support.processes import freeze, has_ended
from tests.support.waiting import wait_until

TWO_LANES = "[service]\nthreads = 2\n"
both_transports = pytest.mark.parametrize("burst", [False, True], ids=["zeromq", "burst"])


@both_transports
@pytest.mark.parametrize("victim", ["worker", "daemon"])
def test_the_same_objects_and_arrays_work_after_a_death(start_daemon, journal, victim, burst):
    daemon = start_daemon()
    runtime = daemon.connect(timeout=60)
    executor = runtime.compile(fake.model(shape=(-1,), add=1, journal=journal)).create_executor(burst=burst)
    executor.set_input("data", np.zeros(10_000, np.int32))
    executor.set_output_with_memory(0, runtime.allocate_memory(40_000))
    executor.run()
    data, echo = executor.get_input(), executor.get_output()
    kill = daemon.kill_worker if victim == "worker" else daemon.restart

    future = fake.prepare(executor, 1, fake.GATE).submit()
    journal.await_run(1)
    kill()
    with pytest.raises(tensord.WorkerLostError):
        future.result()
    assert not executor.has_run
    journal.open_gate()
    for value in (2, 3):  # The second time it dies while the executor is idle, which fails no run.
        data[...] = value
        executor.run()
        assert (echo == value + 1).all()
        kill()
    assert journal.runs() == [1, 2, 3]
    assert journal.lines().count("compile") == 1


def test_lost_state_is_reported_once(start_daemon):
    daemon = start_daemon()
    model = daemon.connect().compile(fake.model(stateful=True))
    used, unused = model.create_executor(), model.create_executor()
    assert [fake.run(used, 0), fake.run(used, 0)] == [1, 2]
    daemon.kill_worker()
    with pytest.raises(tensord.StateLostError):
        used.run()
    assert [fake.run(used, 0), fake.run(unused, 0)] == [1, 1]


def test_once_a_burst_has_seen_the_death_the_others_go_to_the_successor(start_daemon):
    model = start_daemon().connect().compile(fake.model())
    crashing, other = (model.create_executor(burst=True) for _ in range(2))
    with pytest.raises(tensord.WorkerLostError):
        fake.run(crashing, 1, fake.CRASH)
    assert fake.run(other, 2) == 2


def test_a_run_waits_for_a_daemon_that_is_restarting_but_not_for_ever(start_daemon):
    daemon = start_daemon()
    runtime = daemon.connect(timeout=60)
    hasty, patient = (runtime.compile(fake.model()).create_executor() for _ in range(2))
    assert daemon.stop() == 0
    future = fake.prepare(patient, 4).submit()
    wait_until(lambda: runtime._session.control.absence)
    with pytest.raises(tensord.DaemonUnavailableError, match="has not come back"):
        hasty.run(timeout=0.1)
    daemon.start()
    future.result()
    assert (patient.get_output()[0], fake.run(hasty, 5)) == (4, 5)


def test_runs_with_short_timeouts_get_through_a_long_restoration(start_daemon, journal):
    daemon = start_daemon()
    runtime = daemon.connect()
    executor = runtime.compile(fake.model(on_load="slow", journal=journal)).create_executor()
    daemon.restart()
    freeze(daemon.process.pid)
    with pytest.raises(tensord.DeadlineExceededError):  # And not "has not come back", for it has.
        executor.run(timeout=0.02)
    daemon.process.send_signal(signal.SIGCONT)

    def served():
        with contextlib.suppress(tensord.DeadlineExceededError):
            return fake.run(executor, 1, timeout=0.02)

    wait_until(served)
    assert journal.lines().count("load") == 2


def test_workers_die_with_the_supervisor_even_when_hung(start_daemon, journal):
    daemon = start_daemon()
    executor = daemon.connect().compile(fake.model(journal=journal)).create_executor()
    worker = daemon.worker()
    future = fake.prepare(executor, 1, fake.HANG).submit()
    journal.await_run(1)
    daemon.restart()
    assert isinstance(future.exception(), tensord.WorkerLostError)
    wait_until(lambda: has_ended(worker))
    assert len(list(daemon.runtime_dir.glob("run-*"))) <= 1


@pytest.mark.system
def test_a_hung_worker_is_killed_while_the_status_and_other_hardware_answer(start_daemon, journal):
    daemon = start_daemon('[service]\nrun_timeout = 2\n[devices.stick]\ndriver = "fake"\ntarget = "usb"')
    runtime = daemon.connect()
    bystander = runtime.compile(fake.model()).create_executor()
    executor = runtime.compile(fake.model(journal=journal), device="stick").create_executor()
    future = fake.prepare(executor, 1, fake.HANG).submit()
    journal.await_run(1)
    assert fake.run(bystander, 2) == 2
    assert len(daemon.status().models) == 2
    assert isinstance(future.exception(), tensord.WorkerLostError)
    assert fake.run(executor, 3) == 3
    deaths = {worker.name: worker.last_death for worker in daemon.status().workers}
    assert deaths == {"cpu": "", "stick": "was killed because a run took longer than run_timeout (2 s)"}


def test_a_frozen_worker_is_replaced_although_no_run_is_in_progress(start_daemon):
    daemon = start_daemon("[service]\nrun_timeout = 0.5")
    frozen = daemon.worker()
    frozen.send_signal(signal.SIGSTOP)
    wait_until(lambda: not frozen.is_running())
    assert daemon.worker().pid != frozen.pid


@pytest.mark.parametrize(("on_load", "words"), [("crash", "died of signal 6"), ("hang", "load_timeout")])
def test_a_model_that_kills_its_runtime_hurts_only_its_sender(start_daemon, on_load, words):
    daemon = start_daemon()
    runtime = daemon.connect()
    executor = runtime.compile(fake.model()).create_executor()
    worker = daemon.worker()
    if on_load == "hang":
        daemon.reload("[service]\nload_timeout = 1")
    with pytest.raises(tensord.InvalidModelError, match=words):
        daemon.connect().compile(fake.model(on_load=on_load), device="fake")
    assert (fake.run(executor, 1), daemon.worker()) == (1, worker)
    wait_until(lambda: psutil.Process(daemon.process.pid).children() == [worker])


@pytest.mark.system
def test_a_slow_warm_up_is_not_a_hung_run(start_daemon):
    daemon = start_daemon("[service]\nrun_timeout = 0.5")  # Twice this is all that an idle worker may stall.
    daemon.connect().compile(fake.model(delay_ms=1500))
    assert daemon.status().workers[0].restarts == 0


def test_an_isolated_model_crashes_alone_and_takes_its_lane_from_the_budget(start_daemon, tmp_path, journal):
    (tmp_path / "risky").write_bytes(fake.model(add=1))
    daemon = start_daemon(
        f'[service]\nthreads = 3\n[models.risky]\nmodel_path = "{tmp_path}/risky"\nisolate = true'
    )
    runtime = daemon.connect()
    risky = runtime.open("risky").create_executor()
    assert {worker.name: worker.lanes for worker in daemon.status().workers} == {"cpu": 2, "cpu:risky": 1}
    future = fake.prepare(
        runtime.compile(fake.model(journal=journal)).create_executor(), 1, fake.GATE
    ).submit()
    journal.await_run(1)
    with pytest.raises(tensord.WorkerLostError):
        fake.run(risky, 1, fake.CRASH)
    journal.open_gate()
    assert (future.result(), fake.run(risky, 1)) == (None, 2)
    risky.close()
    daemon.reload("[service]\nthreads = 3")
    wait_until(lambda: [(worker.name, worker.lanes) for worker in daemon.status().workers] == [("cpu", 3)])


def test_a_device_is_picked_up_when_it_comes_and_when_it_comes_back(start_daemon, tmp_path):
    plug = tmp_path / "plug"
    (tmp_path / "model").write_bytes(fake.model())
    daemon = start_daemon(f"""
        [devices.stick]
        driver = "fake"
        target = "usb"
        options.present = "{plug}"
        [models.echo]
        model_path = "{tmp_path}/model"
        device = "stick"
    """)
    runtime = daemon.connect()
    with pytest.raises(tensord.DeviceUnavailableError, match="not plugged in"):
        runtime.open("echo")
    plug.touch()
    wait_until(lambda: daemon.status().models[0].state == "ready")
    executor = runtime.open("echo").create_executor()
    plug.unlink()
    # The worker's last reply races its end.
    with pytest.raises((tensord.DeviceUnavailableError, tensord.WorkerLostError)):
        executor.run()
    wait_until(lambda: daemon.status().models[0].state == "failed")
    with pytest.raises(tensord.DeviceUnavailableError, match="not plugged in"):
        executor.run()
    plug.touch()
    assert fake.run(executor, 1) == 1


def test_a_fallback_shows_even_if_the_trial_had_the_hardware(start_daemon, tmp_path):
    (plug := tmp_path / "plug").touch()
    daemon = start_daemon(
        f'[devices.stick]\ndriver = "fake"\ntarget = "usb"\ncpu_fallback = true\noptions.present = "{plug}"'
    )
    executor = daemon.connect().compile(fake.model(), device="stick").create_executor()
    for change, on_fallback in ((plug.unlink, True), (plug.touch, False)):
        change()
        daemon.kill_worker("stick")
        assert (fake.run(executor, 1), daemon.status().models[0].on_fallback) == (1, on_fallback)


@pytest.mark.parametrize("forks", [False, True], ids=["alone", "survived by a child"])
def test_a_killed_clients_resources_are_freed_once_its_run_ends(start_daemon, journal, forks):
    daemon = start_daemon(TWO_LANES)
    neighbour = daemon.connect().compile(fake.model(add=1)).create_executor()
    baseline = daemon.status().budgets
    code = f"""
import ctypes, os, sys, tensord
from tests.support import fake
runtime = tensord.connect()
memory = runtime.allocate_memory(1 << 20)
executor = runtime.compile(fake.model(journal=sys.argv[1])).create_executor()
if {forks} and not ctypes.PyDLL(None).fork():  # Behind Python's back, so the connection stays open.
    os.read(0, 1)
    os._exit(0)
fake.run(executor, 1, fake.GATE)
"""
    with daemon.python(code, journal.path) as client:
        journal.await_run(1)
        client.kill()
        wait_until(lambda: len(daemon.status().clients) == 2)
        assert (daemon.used("executors"), fake.run(neighbour, 1)) == (2, 2)
        journal.open_gate()
        wait_until(lambda: daemon.used("executors") == daemon.used("models") == 1)
        if forks:  # The child has inherited the memory, so it is not gone yet.
            assert daemon.used("shared_memory") > 1 << 20
    wait_until(lambda: daemon.status().budgets == baseline)


def test_a_client_that_dies_during_a_trial_takes_the_trial_with_it(start_daemon, journal):
    daemon = start_daemon()
    code = "import sys, tensord; tensord.connect().compile(sys.argv[1].encode())"
    with daemon.python(code, fake.model(on_load="hang", journal=journal).decode()) as client:
        wait_until(journal.lines)
        client.kill()
    wait_until(lambda: psutil.Process(daemon.process.pid).children() == [daemon.worker()])


def test_a_stopped_client_keeps_what_it_has(start_daemon):
    daemon = start_daemon("[service]\nrun_timeout = 0.5")
    code = """
import os, signal, tensord
from tests.support import fake
executor = tensord.connect().compile(fake.model()).create_executor()
os.kill(os.getpid(), signal.SIGSTOP)
print(fake.run(executor, 5))
"""
    client = daemon.python(code)
    wait_until(lambda: psutil.Process(client.pid).status() == psutil.STATUS_STOPPED)
    stopped = daemon.status().uptime_seconds
    wait_until(lambda: daemon.status().uptime_seconds > stopped + 1.5)
    assert daemon.used("executors") == 1
    client.send_signal(signal.SIGCONT)
    assert client.communicate()[0] == "5\n"


def test_a_crowd_comes_back_together_after_a_restart(start_daemon):
    daemon = start_daemon()
    executors = [daemon.connect(timeout=60).compile(fake.model()).create_executor() for _ in range(20)]
    daemon.restart()
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        assert list(pool.map(fake.run, executors, range(20))) == list(range(20))


def test_the_kernel_would_take_a_worker_before_the_supervisor(shared_daemon):
    scores = [
        int(Path(f"/proc/{each.pid}/oom_score_adj").read_text())
        for each in (shared_daemon.process, shared_daemon.worker())
    ]
    assert scores[0] < scores[1]


def test_a_second_daemon_on_the_directory_leaves_the_first_alone(shared_daemon):
    second = shared_daemon.cli("serve")
    assert (second.returncode, "another tensord is serving" in second.stderr) == (78, True)
    assert shared_daemon.status().pid == shared_daemon.process.pid


def test_a_file_in_the_sockets_place_is_not_replaced(start_daemon):
    daemon = start_daemon()
    daemon.stop()
    (daemon.runtime_dir / "control.sock").write_text("precious")
    assert "is not a socket" in daemon.cli("serve").stderr
    assert (daemon.runtime_dir / "control.sock").read_text() == "precious"
