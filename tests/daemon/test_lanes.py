"""Scheduling and the options of ModelConfig, through a real worker. Gates, not timing, fix the order."""

import os
import resource
from pathlib import Path

import numpy as np
import pytest

import tensord
from tensord_daemon.machine_limits import thread_budget
from tests.support import fake, needs
from tests.support.daemon import Daemon
from tests.support.processes import cores_of_threads
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def one_lane():
    with Daemon("[service]\nthreads = 1\nbatch_delay_ms = 0") as daemon:
        yield daemon


def occupy(model, journal, value=1, priority="medium"):
    future = fake.prepare(model.create_executor(priority=priority), value, fake.GATE).submit()
    journal.await_run(value)
    return future


def test_lanes_run_in_parallel(runtime, journal):
    model = runtime.compile(fake.model(journal=journal))
    futures = [occupy(model, journal, value) for value in (1, 2)]
    journal.open_gate()
    assert [future.result() for future in futures] == [None, None]


@pytest.mark.parametrize("option", [{"num_workers": 1}, {"threads": 2}], ids=str)
def test_an_option_can_keep_a_model_to_one_run_at_a_time(runtime, journal, option):
    model = runtime.compile(fake.model(journal=journal), **option)
    second = model.create_executor()
    occupy(model, journal)
    with pytest.raises(tensord.DeadlineExceededError):
        fake.run(second, 2, timeout=0.2)
    assert journal.runs() == [1]


def test_higher_priorities_go_first(one_lane, journal):
    runtime = one_lane.connect()
    model = runtime.compile(fake.model(journal=journal))
    executors = {
        value: model.create_executor(priority=name, burst=True)
        for value, name in {4: "low", 3: "medium", 2: "high"}.items()
    }
    one_lane.reload("[service]\nthreads = 1\nbatch_delay_ms = 0\npriority_floor = 0")
    occupy(model, journal, priority="high")
    futures = [fake.prepare(executor, value).submit() for value, executor in executors.items()]
    wait_until(lambda: runtime.status().workers[0].queued == 3)
    journal.open_gate()
    for future in futures:
        future.result()
    assert journal.runs() == [1, 2, 3, 4]


def test_a_high_run_does_not_wait_for_lower_ones_which_leave_its_core_meanwhile(
    shared_daemon, runtime, journal
):
    def counts_of_cores():
        return sorted(map(len, cores_of_threads(shared_daemon.worker())))

    model = runtime.compile(fake.model(journal=journal))
    urgent, ordinary = model.create_executor(priority="high"), model.create_executor()
    lower = [occupy(model, journal, 1, "low"), occupy(model, journal, 2)]
    waiting = fake.prepare(ordinary, 3).submit()
    assert fake.run(urgent, 4) == 4
    held = fake.prepare(urgent, 5, fake.GATE, 1).submit()
    journal.await_run(5)
    cores = len(os.sched_getaffinity(0))
    assert counts_of_cores()[:2] == [max(cores - 1, 1)] * 2
    journal.open_gate(1)
    held.result()
    wait_until(lambda: counts_of_cores()[0] == cores)
    assert journal.runs() == [1, 2, 4, 5]
    journal.open_gate()
    assert [future.result() for future in (*lower, waiting)] == [None] * 3


@pytest.mark.parametrize("burst", [False, True], ids=["zeromq", "burst"])
def test_runs_that_expire_or_are_cancelled_behind_a_long_one_never_execute(one_lane, journal, burst):
    runtime = one_lane.connect()
    model = runtime.compile(fake.model(journal=journal))
    late, unwanted = (model.create_executor(burst=burst) for _ in range(2))
    blocker = occupy(model, journal)
    with pytest.raises(tensord.DeadlineExceededError):
        fake.run(late, 2, timeout=0.05)
    future = fake.prepare(unwanted, 3).submit()
    wait_until(lambda: (now := runtime.status()).workers[0].queued == 1 == now.clients[-1].activity.dropped)
    assert future.cancel()
    wait_until(lambda: runtime.status().clients[-1].activity.dropped == 2)
    journal.open_gate()
    blocker.result()
    assert (fake.run(late, 4), fake.run(unwanted, 5), journal.runs()) == (4, 5, [1, 4, 5])


def test_waiting_runs_of_several_clients_merge_and_each_gets_its_own_rows(one_lane, journal):
    source = fake.model(shape=(-1, 2), add=100, commands=False, journal=journal)
    executors = [one_lane.connect().compile(source, batch_size=3).create_executor() for _ in range(4)]
    runtime = one_lane.connect()
    occupy(runtime.compile(fake.model(journal=journal)), journal, 1000)  # No sample of the trial has that.
    inputs = [np.full((rows, 2), value, np.int32) for value, rows in ((10, 1), (20, 2), (30, 4), (40, 8))]
    futures = []
    for executor, data in zip(executors, inputs, strict=True):
        executor.set_input(0, data)
        futures.append(executor.submit())
        wait_until(lambda: runtime.status().workers[0].queued == len(futures))
    journal.open_gate()
    for executor, data, future in zip(executors, inputs, futures, strict=True):
        future.result()
        np.testing.assert_array_equal(executor.get_output(), data + 100)
    assert journal.lines()[-2:] == ["run 10 of 7", "run 40 of 8"]


def test_a_lone_run_of_a_batching_model_is_served(runtime):
    model = runtime.compile(fake.model(shape=(-1,), add=1, commands=False), batch_size=8)
    assert model([1])[0].tolist() == [2]


@pytest.mark.parametrize("option", [{"batch_size": 2}, {"num_workers": 3}], ids=str)
def test_an_option_that_cannot_be_honoured_warns(runtime, option):
    with pytest.warns(RuntimeWarning, match=next(iter(option))):
        runtime.compile(fake.model(), **option)


def test_pin_memory_locks_the_buffers_up_to_the_systems_limit(start_daemon):
    limit = min(1 << 20, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] % 2**64)
    prefix = [needs.program("prlimit"), f"--memlock={limit}"]
    if os.geteuid() == 0:
        prefix += [needs.program("setpriv"), "--bounding-set=-ipc_lock"]
    daemon = start_daemon(prefix=prefix)
    runtime = daemon.connect()

    def locked():
        return int(Path(f"/proc/{daemon.worker().pid}/status").read_text().partition("VmLck:")[2].split()[0])

    executor = runtime.compile(fake.model(), pin_memory=True).create_executor()
    assert (fake.run(executor, 1), locked() > 0) == (1, True)
    executor.set_input_with_memory(0, runtime.allocate_memory(2 * limit))
    with pytest.raises(tensord.BudgetExceededError, match="LimitMEMLOCK"):
        executor.run()


def test_max_autotune_takes_the_fastest_device_that_agrees_and_remembers_it(start_daemon, journal):
    daemon = start_daemon("""
        [devices.wrong]
        driver = "fake"
        options = {delay_ms = -60, error = 1000}
        [devices.quick]
        driver = "fake"
        options = {delay_ms = -55}
    """)
    source = fake.model(dtype="float32", delay_ms=60, journal=journal)
    assert daemon.connect().compile(source, compile_mode="max_autotune").device == "quick"
    compilations = journal.lines().count("compile")
    daemon.restart()
    assert daemon.connect().compile(source, compile_mode="max_autotune").device == "quick"
    assert journal.lines().count("compile") == compilations


def test_an_exclusive_device_is_opened_once_and_runs_one_thing_at_a_time(start_daemon, journal):
    daemon = start_daemon(
        f'[devices.stick]\ndriver = "fake"\ntarget = "usb"\noptions.journal = "{journal.path}"'
    )
    runtime = daemon.connect()
    assert next(device for device in runtime.devices() if device.name == "stick").available
    first, second = (runtime.compile(fake.model(add=add, journal=journal), device="stick") for add in (1, 2))
    waiting = second.create_executor()
    occupy(first, journal)
    with pytest.raises(tensord.DeadlineExceededError):
        fake.run(waiting, 2, timeout=0.2)
    journal.open_gate()
    assert (fake.run(waiting, 3), journal.runs()) == (5, [1, 3])
    assert [line for line in journal.lines() if line.startswith("open")] == [
        f"open {daemon.worker('stick').pid}"
    ]


def test_an_accelerators_next_frame_is_converted_while_it_runs(start_daemon, journal):
    runtime = start_daemon('[devices.stick]\ndriver = "fake"\ntarget = "usb"').connect()
    model = runtime.compile(fake.model(shape=(1, 8, 8, 3), dtype="uint8", journal=journal), device="stick")
    following, frame = model.create_executor(), runtime.allocate_frame(16, 16, "rgb")
    frame.array[...] = 200
    following.set_input_frame(frame)
    occupy(model, journal)
    future = following.submit()
    wait_until(lambda: (following.get_input() == 200).all())
    assert journal.runs() == [1]
    journal.open_gate()
    future.result()
    assert journal.runs() == [1, 200]


def test_the_thread_budget_follows_the_affinity(start_daemon):
    core = min(os.sched_getaffinity(0))
    daemon = start_daemon(prefix=[needs.program("taskset"), "-c", str(core)])
    assert (daemon.worker().cpu_affinity(), daemon.status().workers[0].lanes) == ([core], 1)


def test_the_thread_budget_follows_a_cpu_quota(tmp_path):
    (tmp_path / "slice/service").mkdir(parents=True)
    (tmp_path / "self").write_text("0::/slice/service\n")
    (tmp_path / "slice/service/cpu.max").write_text("max 100000\n")
    assert thread_budget(tmp_path, tmp_path / "self") == len(os.sched_getaffinity(0))
    (tmp_path / "slice/cpu.max").write_text("50000 100000\n")
    assert thread_budget(tmp_path, tmp_path / "self") == 1
