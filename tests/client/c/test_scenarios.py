"""Runs the programs of scenarios/ against real daemons: plainly, and as system tests under the sanitizers."""

import itertools
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import c_library, fake, spots
from tests.support.daemon import Daemon
from tests.support.processes import freeze, has_ended
from tests.support.waiting import wait_until

SOURCES = sorted(Path(__file__).with_name("scenarios").glob("*.c"))
ADDRESS, THREAD = "address,undefined", "thread"
WITHOUT_RUNS = ("models.c", "misuse.c")
"""Their scenarios are the same for a burst."""
SLOW = ("models.c", "recovery.c", "cameras.c")
"""Left to the system tests."""
CAMERAS = """
[cameras.door]
source = "program"
model = "spots"

[cameras.yard]
source = "program"
model = "spots"
zones = { porch = [[0, 0], [0.6, 0], [0.6, 1], [0, 1]] }
lines = { gate = [[0.5, 0], [0.5, 1]] }
then = { model = "tints" }

[cameras.private]
source = "program"
group = 54321
"""


def cases(macro, builds):
    return [
        pytest.param(name, channel, sanitize, marks=[pytest.mark.system] if sanitize else [])
        for source in SOURCES
        for name in re.findall(rf"^{macro}\((\w+)\)", source.read_text(), re.MULTILINE)
        for channel, sanitize in builds
        if channel == "zeromq" or source.name not in WITHOUT_RUNS
        if sanitize or source.name not in SLOW
    ]


class Director:
    """Does what a scenario asks for. Arguments come as text."""

    def __init__(self, daemon, journal):
        self.daemon = daemon
        self.journal = journal
        self.open_gate = journal.open_gate
        self.kill_worker = daemon.kill_worker
        self.restart = daemon.restart
        self.start = daemon.start

    def stop(self):
        self.daemon.stop()

    def freeze(self):
        freeze(self.daemon.process.pid)

    def freeze_and_kill_worker(self):
        worker = self.daemon.worker()
        self.freeze()
        worker.kill()
        wait_until(lambda: has_ended(worker))

    def thaw(self):
        self.daemon.process.send_signal(signal.SIGCONT)

    def kill_cameras(self):
        process = psutil.Process(self.daemon.status().cameras[0].pid)
        process.kill()
        wait_until(lambda: not process.is_running())

    def rename_camera(self, old, new):
        self.daemon.reload(self.daemon.config_path.read_text().replace(f"cameras.{old}", f"cameras.{new}"))

    def change_served_model(self):
        (self.journal.path.parent / "served.fake").write_bytes(fake.model(shape=(5,)))

    def await_run(self, value):
        self.journal.await_run(int(value))

    def expect_runs(self, *values):
        assert self.journal.runs() == list(map(int, values))

    def await_dropped(self, count):
        wait_until(lambda: int(count) in (client.activity.dropped for client in self._clients("scenarios")))

    def await_memory_below(self, name, nbytes):
        wait_until(lambda: 0 < self._clients(name)[0].shared_memory_bytes < int(nbytes))

    def await_departure(self, name):
        wait_until(lambda: not self._clients(name))

    def await_sleeping_threads(self, pid):
        threads = [psutil.Process(thread.id) for thread in psutil.Process(int(pid)).threads()]
        wait_until(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads))

    def _clients(self, name):
        return [client for client in self.daemon.status().clients if client.name == name]


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    made = {}

    def program(sanitize):
        if sanitize not in made:
            build = c_library.build(tmp_path_factory, sanitize=sanitize)
            path = tmp_path_factory.mktemp("scenarios") / "scenarios"
            made[sanitize] = build.compile(path, *SOURCES, flags=["-D_GNU_SOURCE", "-rdynamic"])
        return made[sanitize]

    return program


def play(program, name, channel, sanitize, director):
    # ThreadSanitizer cannot place its shadow memory under every address randomisation.
    command = ["setarch", "-R"] * (sanitize == THREAD) + [program, name, channel, director.journal.path]
    env = director.daemon.env | {"TSAN_OPTIONS": f"suppressions={Path(__file__).with_name('tsan.supp')}"}
    with subprocess.Popen(
        command, env=env, cwd=program.parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            for line in process.stdout:
                action, *arguments = line.split()
                getattr(director, action)(*arguments)
                print(file=process.stdin, flush=True)
            assert process.wait() == 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("name", "channel", "sanitize"),
    [
        ("a_late_reply_never_answers_a_later_run", "burst", ""),
        *cases("SCENARIO", [("zeromq", ""), *itertools.product(("zeromq", "burst"), (ADDRESS, THREAD))]),
    ],
)
def test_scenario(name, channel, sanitize, programs, shared_daemon, journal):
    play(programs(sanitize), name, channel, sanitize, Director(shared_daemon, journal))


@pytest.mark.parametrize(
    ("name", "channel", "sanitize"),
    cases("CRASH_SCENARIO", [("zeromq", ADDRESS), ("burst", ADDRESS), ("zeromq", THREAD)]),
)
def test_crash(name, channel, sanitize, programs, start_daemon, journal):
    served = journal.path.parent / "served.fake"
    served.write_bytes(fake.model(add=100))
    daemon = start_daemon(f'[models.served]\nmodel_path = "{served}"\ndevice = "fake"')
    play(programs(sanitize), name, channel, sanitize, Director(daemon, journal))


@pytest.fixture(scope="module")
def camera_daemon(tmp_path_factory):
    with Daemon(spots.served(tmp_path_factory.mktemp("models")) + CAMERAS) as daemon:
        yield daemon


@pytest.mark.parametrize(
    ("name", "channel", "sanitize"), cases("CAMERA_SCENARIO", [("burst", ADDRESS), ("burst", THREAD)])
)
def test_cameras(name, channel, sanitize, programs, camera_daemon, journal):
    wait_until(lambda: all(each.state == "connecting" for each in camera_daemon.status().cameras))
    play(programs(sanitize), name, channel, sanitize, Director(camera_daemon, journal))
