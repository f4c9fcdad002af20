"""Trials take turns, stay within the budget, and decide nothing when they are killed."""

import asyncio
import concurrent.futures
import random
from collections import Counter

import psutil
import pytest

import tensord
from tensord_daemon.supervisor.turns import PLACES, FairTurns
from tests.support import fake
from tests.support.processes import open_files
from tests.support.waiting import wait_until

MIB = 1 << 20


class Queue:
    """Requests for turns, each of which keeps its place until it is ended."""

    def __init__(self):
        self.turns = FairTurns()
        self.tasks = {}
        self.running = {}

    async def ask(self, owner):
        async def hold():
            async with self.turns.take(owner):
                self.running[task] = owner
                await asyncio.Event().wait()

        task = asyncio.create_task(hold())
        self.tasks[task] = owner
        await self.settle()
        return task

    async def end(self, task):
        task.cancel()
        del self.tasks[task]
        self.running.pop(task, None)
        await self.settle()

    async def settle(self):
        for _ in range(3):
            await asyncio.sleep(0)


def test_a_place_goes_to_whoever_has_none_and_then_round():
    async def scenario():
        queue = Queue()
        for owner in "aaaaabbbcdde":
            await queue.ask(owner)
        for _ in range(6):
            yield "".join(queue.running.values())
            await queue.end(next(iter(queue.running)))

    async def collect():
        return [state async for state in scenario()]

    assert asyncio.run(collect()) == ["aabc", "abcd", "bcda", "cdab", "dabe", "abed"]


@pytest.mark.parametrize("seed", range(5))
def test_whatever_comes_and_goes_an_owner_without_a_place_waits_only_when_all_are_taken(seed):
    async def scenario():
        generator, queue = random.Random(seed), Queue()
        for _ in range(300):
            if queue.tasks and generator.random() < 0.48:
                await queue.end(generator.choice(list(queue.tasks)))
            else:
                await queue.ask(generator.choice("aaaabbcde"))
            places = Counter(queue.running.values())
            assert places.total() <= PLACES and max(places.values(), default=0) <= PLACES // 2
            assert places.total() == PLACES or set(queue.tasks.values()) == set(places)

    asyncio.run(scenario())


def serving(folder, models):
    for name, source in models.items():
        (folder / name).write_bytes(source)
    return "".join(f'[models.{name}]\nmodel_path = "{folder / name}"\ndevice = "fake"\n' for name in models)


def model_files_held(daemon, name="memfd:tensord-model"):
    """How many different ones the supervisor has open."""
    return len({file.st_ino for path, file in open_files(daemon.process.pid) if name in path})


def test_the_configurations_slow_trials_hold_up_nobody_and_their_files_wait_unread(
    start_daemon, tmp_path, journal
):
    known = {"known": fake.model(add=99)}
    daemon = start_daemon(serving(tmp_path, known))
    runtime = daemon.connect()
    runtime.open("known")
    slow = {f"slow{number}": fake.model(add=number, on_load="gate", journal=journal) for number in range(8)}
    daemon.reload(serving(tmp_path, slow | {"cached": known["known"]}) + "num_workers = 1")
    assert fake.run(runtime.open("cached").create_executor(), 1) == 100
    wait_until(lambda: len(journal.lines()) == 2)
    wait_until(lambda: model_files_held(daemon) <= 4)  # Two are being tried, and one is loaded twice.
    assert fake.run(runtime.compile(fake.model(add=50), device="fake").create_executor(), 1) == 51
    assert journal.lines() == ["compile"] * 2


@pytest.mark.system
def test_the_slow_trials_of_one_process_hold_up_no_other_even_for_a_model_that_both_want(
    start_daemon, journal
):
    daemon = start_daemon()
    code = """
import sys, threading, tensord
from tests.support import fake
def start(source):
    threading.Thread(target=tensord.connect().compile, args=[source], kwargs={"device": "fake"}, daemon=True).start()
for number in range(5):
    start(fake.model(add=number, on_load="gate", journal=sys.argv[1]))
sys.stdin.readline()
start(fake.model(add=50))
sys.stdin.read()
"""
    with daemon.python(code, journal.path) as hog:
        wait_until(lambda: len(journal.lines()) == 2)
        before = wait_until(lambda: daemon.used("connections") == 6 and daemon.used("model_memory"))
        print(file=hog.stdin, flush=True)
        wait_until(lambda: daemon.used("connections") == 7 and daemon.used("model_memory") > before)
        assert (
            fake.run(daemon.connect().compile(fake.model(add=50), device="fake").create_executor(), 1) == 51
        )
        assert daemon.connect().devices()
        assert journal.lines() == ["compile"] * 2


@pytest.mark.system
def test_a_trial_that_is_killed_from_outside_is_repeated_and_decides_nothing(start_daemon, journal):
    daemon = start_daemon()
    runtime, worker = daemon.connect(), daemon.worker()
    source = fake.model(on_load="gate", journal=journal)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = pool.submit(runtime.compile, source)
        for attempt in (1, 2):
            wait_until(lambda attempt=attempt: len(journal.lines()) == attempt)
            (trial,) = set(psutil.Process(daemon.process.pid).children()) - {worker}
            trial.kill()
        with pytest.raises(tensord.WorkerLostError, match="from outside"):
            compiling.result()
    assert not list((daemon.folder / "cache").rglob("compiled/*"))
    journal.open_gate()
    assert runtime.compile(source).device == "fake"


def test_a_trial_is_ended_when_it_takes_far_more_than_the_budget(start_daemon):
    daemon = start_daemon('[limits.client]\nmodel_memory = "1MiB"')
    with pytest.raises(tensord.BudgetExceededError, match=r"model_memory.*took over 129"):
        daemon.connect().compile(fake.model(on_load="swell"))
    assert daemon.used("model_memory") == 0


def test_a_served_file_over_the_budget_is_not_read(start_daemon, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(512 * MIB)
    daemon = start_daemon(f'[limits]\nmodel_memory = "64MiB"\n[models.huge]\nmodel_path = "{tmp_path}/huge"')
    with pytest.raises(tensord.BudgetExceededError, match="model_memory"):
        daemon.connect().open("huge")
    assert psutil.Process(daemon.process.pid).io_counters().write_chars < 64 * MIB


def test_a_model_that_fails_leaves_no_file_behind(start_daemon, tmp_path):
    daemon = start_daemon(
        serving(tmp_path, {"crashing": fake.model(on_load="crash"), "foreign": fake.model(magic=b"CODE")})
    )
    runtime = daemon.connect()
    with pytest.raises(tensord.InvalidModelError, match="signal 6"):
        runtime.open("crashing")
    with pytest.raises(tensord.UnsupportedModelError, match="does not read this format"):
        runtime.open("foreign")
    with pytest.raises(tensord.UnsupportedModelError):
        runtime.compile(fake.model(on_load="refuse"), device="fake")
    wait_until(lambda: model_files_held(daemon, "memfd:tensord-") == 0)
