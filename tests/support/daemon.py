"""Real daemons for tests.

`runtime` is a connection to one daemon that many tests share, which is quick. A test that kills, configures
or counts things calls `start_daemon(config)` for its own.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import tensord
from tensord_shm import memory
from tests.support.fake import Journal
from tests.support.waiting import wait_until

FAKE_SITE = Path(__file__).parent / "fake_site"


class Daemon:
    """`tensord serve` in a folder of its own, which also holds its configuration, cache, state and log."""

    def __init__(self, config="", *, env=None, prefix=()):
        self.folder = Path(tempfile.mkdtemp(prefix="tensord-test-", dir="/tmp"))  # Short, for socket paths.
        self.runtime_dir = self.folder / "run"
        self.config_path = self.folder / "tensord.toml"
        self.config_path.write_text(config)
        self.env = os.environ | {
            "TENSORD_RUNTIME_DIR": str(self.runtime_dir),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "XDG_STATE_HOME": str(self.folder / "state"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(FAKE_SITE), os.environ.get("PYTHONPATH")])),
            **(env or {}),
        }
        """For the daemon, and for clients and commands that should find it."""
        self.command = [
            *prefix,
            sys.executable,
            "-m",
            "tensord_daemon",
            "serve",
            "--config",
            self.config_path,
        ]
        self.process = None
        self._runtimes = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        for runtime in self._runtimes:
            runtime.close()
        self.stop()
        print(self.log(), file=sys.stderr)
        shutil.rmtree(self.folder)

    def start(self, *, wait=True):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stdin=subprocess.DEVNULL, stderr=log)
        if wait:
            wait_until(self._answers)

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        self.process.send_signal(signal.SIGCONT)
        return self.process.wait(60)

    def restart(self, signal_number=signal.SIGKILL):
        self.stop(signal_number)
        self.start()

    def reload(self, config=None):
        """Returns once the daemon has read the configuration. Models load in the background."""

        def reloads():
            return self.log().count("reloaded the configuration") + self.log().count(
                "old configuration stays"
            )

        if config is not None:
            self.config_path.write_text(config)
        before = reloads()
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: reloads() > before)

    def connect(self, **keywords):
        """A runtime that is closed with the daemon."""
        self._runtimes.append(tensord.connect(self.runtime_dir, **keywords))
        return self._runtimes[-1]

    def status(self):
        with tensord.connect(self.runtime_dir) as runtime:
            return runtime.status()

    def worker(self, name="cpu"):
        """The worker's present process."""

        def alive():
            for worker in self.status().workers:
                if worker.name == name and worker.pid:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process = psutil.Process(worker.pid)
                        return process.status() != psutil.STATUS_ZOMBIE and process
            return None

        return wait_until(alive)

    def kill_worker(self, name="cpu"):
        """Returns once it is gone."""
        worker = self.worker(name)
        worker.kill()
        wait_until(lambda: not worker.is_running())

    @property
    def has_disk(self):
        """False where /tmp is a tmpfs. Large models' files then stay in RAM."""
        return not memory.is_in_ram(memory.Descriptor(os.open(self.config_path, os.O_RDONLY)))

    def used(self, resource):
        return self.status().budgets[resource].used

    def cli(self, *words, **keywords):
        """Run `tensord WORDS...` against this daemon."""
        command = [sys.executable, "-m", "tensord_daemon", *map(str, words)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=100, **keywords)

    def python(self, code, *arguments, **keywords):
        """Start a client process, with pipes for its standard input and output."""
        command = [sys.executable, "-c", code, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(
            command, env=self.env, text=True, cwd=FAKE_SITE.parents[2], **pipes, **keywords
        )

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _answers(self):
        assert self.process.poll() is None, self.log()
        with contextlib.suppress(tensord.DaemonUnavailableError), tensord.connect(self.runtime_dir):
            return True
        return False


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    """No test may find the machine's own daemon, or fill the user's cache."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORD_RUNTIME_DIR", "/nonexistent/tensord")
        patch.setenv("CACHE_DIRECTORY", "")
        patch.setenv("STATE_DIRECTORY", "")
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        yield


@pytest.fixture(scope="session")
def shared_daemon():
    with Daemon("[service]\nthreads = 2") as daemon:
        yield daemon


@pytest.fixture
def runtime(shared_daemon):
    with tensord.connect(shared_daemon.runtime_dir) as connected:
        yield connected


@pytest.fixture
def start_daemon():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **keywords: stack.enter_context(Daemon(*arguments, **keywords))


@pytest.fixture
def journal(tmp_path):
    """Its gates are opened afterwards, so that no run is left blocking a shared daemon."""
    made = Journal(tmp_path / "journal")
    yield made
    for gate in range(4):
        made.open_gate(gate)
