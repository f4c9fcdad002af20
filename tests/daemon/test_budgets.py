import gc
import mmap
import os
import re

import numpy as np
import psutil
import pytest

import tensord
from tests.support import fake
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until
from tests.support.wire import WireClient, sealed

MIB = 1 << 20


@pytest.fixture(scope="module")
def daemon():
    limits = """
        [service]
        threads = 1
        [limits]
        shared_memory = "12MiB"
        [limits.client]
        shared_memory = "8MiB"
        model_memory = "8MiB"
        buffers = 8
        models = 2
        executors = 3
        connections = 4
    """
    with Daemon(limits) as started:
        yield started


@pytest.fixture
def runtime(daemon):
    with tensord.connect(daemon.runtime_dir) as connected:
        yield connected
    # All that stays is the connection that asks.
    wait_until(lambda: sum(usage.used for usage in daemon.status().budgets.values()) == 1)


def test_memory_over_budget_is_refused_with_what_is_needed_and_free(runtime):
    held = runtime.allocate_memory(6 * MIB)
    with pytest.raises(
        tensord.BudgetExceededError, match=rf"needed {3 * MIB} bytes.*free {2 * MIB} bytes.*limits.client"
    ):
        runtime.allocate_memory(3 * MIB)
    held.close()
    assert runtime.allocate_memory(8 * MIB).nbytes == 8 * MIB


def test_a_process_has_one_budget_for_all_its_connections_and_the_daemon_one_for_all(daemon, runtime):
    with runtime.allocate_memory(8 * MIB), tensord.connect(daemon.runtime_dir) as second:
        with pytest.raises(tensord.BudgetExceededError, match="this process's"):
            second.allocate_memory(1)
        code = f"""
import tensord
runtime = tensord.connect()
held = runtime.allocate_memory({4 * MIB})
try: runtime.allocate_memory(1)
except tensord.BudgetExceededError as error: print(error)
"""
        assert daemon.python(code).communicate()[0].startswith("the daemon's budget for shared_memory")


@pytest.mark.parametrize(
    ("resource", "limit"), [("buffers", 8), ("models", 2), ("executors", 3), ("connections", 3)]
)
def test_counted_things_stop_at_their_limit_and_come_back(daemon, runtime, resource, limit):
    model = runtime.compile(fake.model()) if resource == "executors" else None
    make = {
        "buffers": lambda: runtime.allocate_memory(1),
        "models": lambda: runtime.compile(fake.model()),
        "executors": lambda: model.create_executor(),
        "connections": lambda: tensord.connect(daemon.runtime_dir),
    }[resource]
    wait_until(lambda: runtime.status().budgets["connections"].used == 1)
    held = [make() for _ in range(limit)]
    with pytest.raises(tensord.BudgetExceededError, match=f"{resource}.*needed 1, free 0"):
        make()
    held.pop().close()
    wait_until(lambda: resource != "connections" or runtime.status().budgets[resource].used == 3)
    for each in (make(), *held):
        each.close()


@pytest.mark.parametrize(
    "source",
    [fake.model(weight_bytes=9 * MIB), fake.model(shape=(600_000,)), fake.model() + b" " * 9 * MIB],
    ids=["weights", "working memory", "file"],
)
def test_a_model_that_is_too_large_is_refused(runtime, source):
    with pytest.raises(tensord.BudgetExceededError, match="model_memory"):
        runtime.compile(source)


def test_each_executor_of_a_model_with_state_pays_for_its_instance(runtime):
    model = runtime.compile(fake.model(shape=(200_000,), stateful=True))
    with model.create_executor(), model.create_executor(), pytest.raises(tensord.BudgetExceededError):
        model.create_executor()


def test_a_resize_is_admitted_before_anything_is_allocated(daemon, runtime):
    executor = runtime.compile(fake.model(shape=(-1,), dtype="int8")).create_executor()
    before = daemon.used("shared_memory")
    with pytest.raises(tensord.BudgetExceededError, match="model_memory"):
        executor.set_input("data", np.zeros(MIB, np.int8))
    assert daemon.used("shared_memory") == before
    assert (fake.run(executor, 3), executor.get_output().shape) == (3, (1,))


def test_opening_and_closing_returns_every_descriptor_and_mapping(daemon, runtime):
    model = runtime.compile(fake.model())
    processes = [psutil.Process(), psutil.Process(daemon.process.pid), daemon.worker()]

    def cycle(step):
        with model.create_executor(burst=step % 2) as executor, executor.allocate_input_memory(0) as memory:
            executor.set_input_with_memory(0, memory)
            executor._core.runner._channel.send(b"?")  # The error that answers it must hold on to nothing.
            assert fake.run(executor, step) == step
        forgotten = model.create_executor()  # The garbage collector closes this one.
        assert fake.run(forgotten, step) == step

    def held():
        runtime.status()
        return [
            (
                process.num_fds(),
                sum("memfd:tensord" in each.path for each in process.memory_maps(grouped=False)),
            )
            for process in processes
        ]

    cycle(0)
    gc.collect()
    baseline = held()
    gc.disable()  # Nothing may wait for a collection of cycles.
    try:
        for step in range(200):
            cycle(step)
        wait_until(lambda: (np.array(held()) <= baseline).all())
    finally:
        gc.enable()


@pytest.mark.parametrize("keep", ["mapping", "descriptor"])
def test_memory_counts_until_the_last_process_lets_go_of_it(daemon, runtime, keep):
    with WireClient(daemon.runtime_dir) as client:
        client.ask("Allocate", memory=1, nbytes=6 * MIB)
        kept = mmap.mmap(client.fds[0], 1) if keep == "mapping" else os.fdopen(os.dup(client.fds[0]))
        client.ask("Release", handle=1)
    with kept:
        wait_until(lambda: len(runtime.status().clients) == 1)
        with pytest.raises(tensord.BudgetExceededError, match="this process's"):
            runtime.allocate_memory(3 * MIB)
    wait_until(lambda: daemon.used("shared_memory") == 0)


def test_a_model_counts_for_its_client_while_an_executor_keeps_it(daemon, runtime):
    with WireClient(daemon.runtime_dir) as client:
        client.attach(fake.model(weight_bytes=5 * MIB)).close()
        client.ask("Release", handle=2)
        with pytest.raises(tensord.BudgetExceededError, match="this process's budget for model_memory"):
            runtime.compile(fake.model(weight_bytes=4 * MIB))


def test_a_model_over_its_clients_budget_never_reaches_a_worker(runtime, journal):
    with pytest.raises(tensord.BudgetExceededError):
        runtime.compile(fake.model(weight_bytes=9 * MIB, journal=journal), device="fake")
    assert journal.lines() == ["compile"]


def test_exported_blobs_count_until_they_are_closed(daemon, runtime):
    source = fake.model() + b" " * 5 * MIB
    with WireClient(daemon.runtime_dir) as client:
        client.attach(source).close()
        assert [client.ask("Export", model=2)["type"] for _ in range(2)] == ["Done", "Failure"]
        os.close(client.fds.pop())
        wait_until(lambda: client.ask("Export", model=2)["type"] == "Done")


def test_the_shared_copy_of_a_model_is_the_daemons_own(daemon, runtime):
    source = fake.model(add=17)
    with WireClient(daemon.runtime_dir) as first, WireClient(daemon.runtime_dir) as second:
        for name, client in (("secret", first), ("mine", second)):
            client.fds.append(sealed(source))
            parts = [{"name": name, "offset": 0, "nbytes": len(source)}]
            assert client.ask("Compile", client.fds[:], model=1, parts=parts)["parts"] == parts
        sent, shared, _, also_shared = (os.fstat(fd).st_ino for fd in (*first.fds, *second.fds))
        assert sent != shared == also_shared
        assert [os.read(client.fds[1], 1000) for client in (first, second)] == [source] * 2


def test_clients_cannot_take_the_descriptors_that_recovery_needs(start_daemon):
    daemon = start_daemon(prefix=["prlimit", "--nofile=400:400"])
    runtime = daemon.connect()
    executor = runtime.compile(fake.model(), device="fake").create_executor()
    worker = daemon.worker()
    code = """
import sys, tensord
runtime, kept = tensord.connect(), []
for take in (lambda: runtime.allocate_memory(1), tensord.connect):
    try:
        while True:
            kept.append(take())
    except tensord.BudgetExceededError as error:
        print(error, flush=True)
sys.stdin.read()
"""
    with daemon.python(code) as first:
        assert all(re.match("this process's.*ulimit", first.stdout.readline()) for _ in range(2))
        with daemon.python(code) as second:
            assert all("ulimit" in second.stdout.readline() for _ in range(2))
            worker.kill()
            wait_until(lambda: not worker.is_running())
            assert fake.run(executor, 5) == 5
            assert runtime.compile(fake.model(add=1), device="fake")
