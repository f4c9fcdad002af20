"""Random kills under load, and badly behaved neighbours. `make chaos` runs each for five minutes."""

import contextlib
import io
import os
import random
import re
import select
import signal
import threading
import time
import traceback
from collections import Counter, deque

import numpy as np
import psutil
import pytest
from PIL import Image

import tensord
from tests.support import fake, spots
from tests.support.clips import write_clip
from tests.support.processes import open_files
from tests.support.waiting import wait_until

KILLS, CAMERA_KILLS = 200, 40
CLIP_PICTURES = 12
SECONDS = float(os.environ.get("TENSORD_CHAOS_SECONDS", 0))
SEED = int(os.environ.get("TENSORD_CHAOS_SEED", 1))

# One process forks the clients, so that replacing a killed one does not cost an import of numpy.
NURSERY = """
import os, signal, sys
from tests.daemon.test_chaos import client
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    if not os.fork():
        client(*line.split())
"""
SURVIVABLE = (tensord.WorkerLostError, tensord.DeadlineExceededError, tensord.StateLostError)


def say(text):
    os.write(1, f"{os.getpid()} {text}\n".encode())


def client(role, seed):
    """Says "ok" after some right answers, whenever it gets SIGUSR1, and anything else when something is wrong."""
    asked = []
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
    say("born")
    try:
        for _ in ROLES[role](connect(), random.Random(int(seed))):
            if asked:
                asked.clear()
                say("ok")
    except BaseException as error:
        traceback.print_exc()
        say(f"failed: {error!r}")
    os._exit(1)


def connect():
    while True:
        with contextlib.suppress(tensord.DaemonUnavailableError):
            return tensord.connect(timeout=100)
        time.sleep(0.01)


def work(runtime, generator):
    """Like every role, it yields after each right answer."""
    stateful = generator.random() < 0.25
    own = runtime.compile(fake.model(shape=(-1,), add=3, stateful=stateful), device="fake")
    first = own.create_executor(
        burst=generator.random() < 0.5, priority=generator.choice(["low", "medium", "high"])
    )
    second = runtime.open("served").create_executor()
    link = runtime.allocate_memory(4096)
    first.set_output_with_memory(0, link)
    runs = 0
    while True:
        data = np.arange(generator.randint(1, 1024), dtype=np.int32) + generator.randrange(2**30)
        try:
            first.set_input("data", data)
            first.get_input("command")[...] = fake.SLEEP, generator.choice([0, 1, 3])
            if not stateful and generator.random() < 0.1:
                try:
                    first.run(timeout=0.001)
                except tensord.DaemonUnavailableError:
                    continue
            elif generator.random() < 0.3:
                first.submit().result()
            else:
                first.run()
            runs += stateful
            assert np.array_equal(first.get_output(), data + 3 + runs)
            second.set_input_with_memory("data", link, data.shape)
            second.run()
            assert np.array_equal(second.get_output(), data + 10 + runs)
            yield
        except tensord.StateLostError:
            runs = 0
        except SURVIVABLE:
            pass
        if generator.random() < 0.02:
            second.close()
            second = runtime.open("served").create_executor()


def feed(runtime, generator):
    while True:
        try:
            camera = runtime.feed("fed", 128, 128, "rgb")
            break
        except tensord.BusyError:  # The daemon has yet to notice that the one before is dead.
            time.sleep(0.01)
    while True:
        camera.put(spots.numbered(camera.submitted))
        time.sleep(generator.random() / 50)
        yield


def subscribe(runtime, generator):
    """It keeps some results, and checks them all again after each new one."""
    names = generator.choice([["fed"], ["follower"], ["clip"], []])
    held = deque(maxlen=generator.choice([1, 3, 12]))
    for result in runtime.subscribe(*names, backlog=generator.choice([1, 4])):
        held.append(result)
        for each in held:
            number = each.sequence % CLIP_PICTURES if each.camera == "clip" else each.sequence
            expected = spots.painted(spots.numbered(number))
            assert spots.painted(each.frame.to_rgb()) == spots.found(each.detections()) == expected, each
        time.sleep(generator.choice([0, 0, 0.05]))
        yield
    raise AssertionError("the subscription ended")


def listen(runtime, _):
    appeared = set()
    for event in runtime.events():
        if event.detection:
            picture = np.asarray(Image.open(io.BytesIO(event.jpeg)))
            assert spots.painted(picture) == spots.found([event.detection]), event
            if event.kind == "appeared":
                assert event.detection.track not in appeared
                appeared.add(event.detection.track)
            yield
    raise AssertionError("the subscription ended")


ROLES = {role.__name__: role for role in (work, feed, subscribe, listen)}


class Clients:
    def __init__(self, nursery, generator):
        self.nursery = nursery
        self.generator = generator
        self.pids = []
        self.roles = {}
        self.heard = b""

    def add(self, role="work"):
        print(role, self.generator.randrange(2**32), file=self.nursery.stdin, flush=True)
        while (message := self.listen())[1] != "born":
            pass
        self.pids.append(message[0])
        self.roles[message[0]] = role

    def kill(self, pid):
        self.pids.remove(pid)
        os.kill(pid, signal.SIGKILL)

    def kill_all(self):
        for pid in list(self.pids):
            with contextlib.suppress(ProcessLookupError):
                self.kill(pid)

    def await_progress(self, pids):
        waiting = set(pids)
        for pid in waiting:
            with contextlib.suppress(ProcessLookupError):  # Then it has said why.
                os.kill(pid, signal.SIGUSR1)
        while waiting:
            waiting.discard(self.listen()[0])

    def listen(self):
        while b"\n" not in self.heard:
            assert select.select([self.nursery.stdout], [], [], 90)[0], "a client hangs"
            self.heard += os.read(self.nursery.stdout.fileno(), 4096)
        line, self.heard = self.heard.split(b"\n", 1)
        pid, text = line.decode().split(" ", 1)
        assert text in ("born", "ok"), text
        return int(pid), text


def held(process):
    """Its descriptors and shared mappings, counted by kind."""
    names = [each.path for each in process.memory_maps(grouped=False) if "memfd:tensord" in each.path]
    names += [f"descriptor of {name}" for name, _ in open_files(process.pid)]
    return Counter(re.sub(r"\d+", "", name) for name in names)


def footprint(daemon):
    """What the supervisor and the worker hold, and their megabytes."""
    processes = {"supervisor": psutil.Process(daemon.process.pid), "worker": daemon.worker()}
    counts = Counter(
        {(role, name): count for role, process in processes.items() for name, count in held(process).items()}
    )
    # Anonymous memory only: whether a library's pages count as a process's own depends on who else maps them.
    memories = [process.memory_info() for process in processes.values()]
    return counts, np.array([(memory.rss - memory.shared) / 1e6 for memory in memories])


@pytest.mark.system
@pytest.mark.timeout(600 + SECONDS)
def test_random_kills_bring_no_wrong_result_no_hang_and_no_leak(start_daemon, tmp_path):
    (tmp_path / "served").write_bytes(fake.model(shape=(-1,), add=7))
    daemon = start_daemon(
        f'[service]\nthreads = 2\n[models.served]\nmodel_path = "{tmp_path}/served"\ndevice = "fake"'
    )
    wait_until(lambda: daemon.status().models[0].state == "ready")
    budgets = wait_until(lambda: (now := daemon.status().budgets)["connections"].used == 1 and now)
    counts, megabytes = footprint(daemon)
    generator = random.Random(SEED)
    end = time.monotonic() + SECONDS
    kills = []

    with daemon.python(NURSERY) as nursery:
        clients = Clients(nursery, generator)
        try:
            for _ in range(4):
                clients.add()
            while len(kills) < KILLS or time.monotonic() < end:
                kills += generator.choices(["client", "worker", "supervisor"], [14, 4, 2])
                if generator.random() < 0.7:  # Otherwise this kill lands in the recovery from the last.
                    clients.await_progress(clients.pids)
                time.sleep(generator.random() / 50)
                if kills[-1] == "worker":
                    daemon.kill_worker()
                elif kills[-1] == "supervisor":
                    daemon.restart()
                else:
                    clients.kill(generator.choice(clients.pids))
                    clients.add()
            for _ in range(30):  # So that the last supervisor and worker have had their chance to leak.
                clients.await_progress(clients.pids)
                clients.kill(clients.pids[0])
                clients.add()
        finally:
            clients.kill_all()

    print({victim: kills.count(victim) for victim in set(kills)})
    wait_until(lambda: daemon.status().budgets == budgets)
    with contextlib.suppress(AssertionError):
        wait_until(lambda: footprint(daemon)[0] <= counts, timeout=10)
    assert footprint(daemon)[0] - counts == Counter()
    print("megabytes gained:", gained := footprint(daemon)[1] - megabytes)
    assert (gained < 10).all()
    assert "Traceback" not in daemon.log()


def camera_process(daemon):
    def alive():
        with contextlib.suppress(psutil.NoSuchProcess):
            return (pid := daemon.status().cameras[0].pid) and psutil.Process(pid)
        return None

    return wait_until(alive)


@pytest.mark.system
@pytest.mark.timeout(600 + SECONDS)
def test_random_kills_never_pair_a_cameras_result_with_another_frame(start_daemon, tmp_path):
    write_clip(tmp_path / "clip.mp4", map(spots.numbered, range(CLIP_PICTURES)))
    daemon = start_daemon(
        f"""{spots.served(tmp_path)}
        [cameras]
        fed = {{ source = "program", model = "spots" }}
        follower = {{ source = "camera:fed", model = "spots", rate = 20 }}
        clip = {{ source = "{tmp_path}/clip.mp4", model = "spots", loop = true }}
        """
    )
    generator = random.Random(SEED)
    end = time.monotonic() + SECONDS
    kills = []

    with daemon.python(NURSERY) as nursery:
        clients = Clients(nursery, generator)
        try:
            for role in ("feed", "listen", "subscribe", "subscribe", "subscribe"):
                clients.add(role)
            while len(kills) < CAMERA_KILLS or time.monotonic() < end:
                kills += generator.choices(
                    ["client", "pause", "worker", "cameras", "supervisor"], [10, 4, 3, 2, 1]
                )
                if generator.random() < 0.7:
                    clients.await_progress(clients.pids)
                time.sleep(generator.random() / 50)
                if kills[-1] == "worker":
                    daemon.kill_worker()
                elif kills[-1] == "cameras":
                    with contextlib.suppress(psutil.NoSuchProcess):
                        camera_process(daemon).kill()
                elif kills[-1] == "supervisor":
                    daemon.restart()
                elif kills[-1] == "pause":  # The others go on, and its frames are the same when it wakes.
                    paused = generator.choice([pid for pid in clients.pids if clients.roles[pid] != "feed"])
                    os.kill(paused, signal.SIGSTOP)
                    for _ in range(5):
                        clients.await_progress(set(clients.pids) - {paused})
                    os.kill(paused, signal.SIGCONT)
                else:
                    clients.kill(victim := generator.choice(clients.pids))
                    clients.add(clients.roles[victim])
            clients.await_progress(clients.pids)
        finally:
            clients.kill_all()

    print(Counter(kills))
    wait_until(lambda: daemon.used("subscriptions") == 0)
    # The clip still plays, in a ring of at most eight frames. Each has a few mappings and descriptors.
    wait_until(lambda: max(held(camera_process(daemon)).values()) <= 4 * 8)
    assert "Traceback" not in daemon.log()


LOST, REFUSED = "WorkerLostError", "ModelSetAsideError"
NEIGHBOURS = {
    "crash": {LOST, REFUSED},
    "hang_with_the_gil": {LOST, REFUSED},
    "hang_and_walk_away": {LOST, REFUSED, "DeadlineExceededError", "DaemonUnavailableError"},
    "send_a_bad_model": {"InvalidModelError", "BudgetExceededError"},
    "leak": {LOST, "BudgetExceededError"},
    "leak_connections_to_the_worker": {"ok"},
    "interrupt": {LOST, "ok"},
}
"""The methods of neighbours.Neighbour, and what each may come to."""
ROUNDS = 25


class SteadyClient(threading.Thread):
    """Uses the model that the neighbours abuse. Only a run in flight may fail, and only with its worker."""

    def __init__(self, runtime, *, burst):
        super().__init__(daemon=True)
        self.runtime, self.burst = runtime, burst
        self.right_answers = 0
        self.failure = None
        self.stopping = False

    def run(self):
        generator = random.Random(SEED)
        try:
            while not self.stopping:
                with (
                    self.runtime.open("served") as model,
                    model.create_executor(burst=self.burst) as executor,
                ):
                    for _ in range(50):
                        self.run_once(executor, generator)
        except BaseException:
            self.failure = traceback.format_exc()

    def run_once(self, executor, generator):
        data = np.arange(generator.randint(1, 1024), dtype=np.int32) + generator.randrange(2**30)
        executor.set_input("data", data)
        executor.get_input("command")[...] = fake.SLEEP, 5
        with contextlib.suppress(tensord.WorkerLostError):
            executor.run(timeout=90)
            assert np.array_equal(executor.get_output(), data + 7)
            self.right_answers += 1

    def await_progress(self):
        before = self.right_answers
        wait_until(lambda: self.failure or self.right_answers > before)
        assert not self.failure, self.failure


@pytest.mark.system
@pytest.mark.timeout(600 + SECONDS)
def test_badly_behaved_neighbours_cost_a_steady_client_nothing_but_runs_in_flight(start_daemon, tmp_path):
    (tmp_path / "served").write_bytes(fake.model(shape=(-1,), add=7))
    daemon = start_daemon(
        f"""
        [service]
        threads = 2
        run_timeout = 2
        [limits.client]
        shared_memory = "16MiB"
        model_memory = "16MiB"
        executors = 16
        [models.served]
        model_path = "{tmp_path}/served"
        device = "fake"
        """,
        prefix=["prlimit", "--nofile=768:768"],
    )
    wait_until(lambda: daemon.status().models[0].state == "ready")
    budgets = wait_until(lambda: (now := daemon.status().budgets)["connections"].used == 1 and now)
    generator = random.Random(SEED)
    end = time.monotonic() + SECONDS
    outcomes = Counter()

    with contextlib.ExitStack() as stack:
        steady = [
            SteadyClient(stack.enter_context(daemon.connect(timeout=100)), burst=burst)
            for burst in (False, True)
        ]
        neighbours = {}
        for name in NEIGHBOURS:
            code = "from tests.daemon.neighbours import main; main()"
            neighbours[name] = stack.enter_context(daemon.python(code, name, SEED))
            stack.callback(neighbours[name].kill)
        assert all(neighbour.stdout.readline() == "ready\n" for neighbour in neighbours.values())
        for each in steady:
            each.start()

        def misbehave(names):
            for name in names:
                print(file=neighbours[name].stdin, flush=True)
            for name in names:
                outcome = neighbours[name].stdout.readline().strip()
                assert outcome in NEIGHBOURS[name], name
                outcomes[name, outcome] += 1
            for each in steady:
                each.await_progress()

        rounds = 0
        while rounds < ROUNDS or time.monotonic() < end:
            rounds += 1
            if rounds % (4 * ROUNDS) == 0:
                daemon.reload()  # Which lets those who were set aside begin again.
            misbehave(generator.sample(list(NEIGHBOURS), generator.randint(1, 3)))
        for name in ("crash", "hang_with_the_gil"):  # However busy the others are, these are found out.
            wait_until(lambda name=name: misbehave([name]) or outcomes[name, REFUSED])
        for each in steady:
            each.stopping = True
            each.join()
            assert not each.failure, each.failure

    print(dict(outcomes), [each.right_answers for each in steady])
    wait_until(lambda: daemon.status().budgets == budgets)
    assert f"working for the process {os.getpid()}." not in daemon.log()
    assert "Traceback" not in daemon.log()
