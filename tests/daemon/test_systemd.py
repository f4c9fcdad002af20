"""Activation, readiness and the watchdog, with the test in systemd's place."""

import os
import socket
import subprocess
import sys

import pytest

from tensord_daemon.supervisor.systemd import ServiceManager
from tests.support import fake
from tests.support.daemon import Daemon
from tests.support.processes import open_files

# Runs a command as systemd would, with the socket that is its standard input.
ACTIVATE = ["sh", "-c", 'export LISTEN_PID=$$ WATCHDOG_PID=$$; exec "$@" 3<&0 </dev/null', "sh"]


def test_an_activated_daemon_serves_reports_and_leaves_the_socket_to_its_manager():
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        manager.bind("")  # An abstract address, which the variable spells with "@".
        manager.settimeout(60)
        variables = {"NOTIFY_SOCKET": f"@{manager.getsockname()[1:].decode()}", "LISTEN_FDS": "1"}

        class Activated(Daemon):
            def start(self):
                self.runtime_dir.mkdir()
                listener.bind(str(self.runtime_dir / "control.sock"))
                listener.listen()
                with (self.folder / "log").open("ab") as log:
                    self.process = subprocess.Popen(self.command, env=self.env, stdin=listener, stderr=log)

        with Activated(env=variables | {"WATCHDOG_USEC": "300000"}, prefix=ACTIVATE) as daemon:
            runtime = daemon.connect(timeout=60)  # Before the daemon is up.
            assert [manager.recv(100) for _ in range(4)] == [b"READY=1", *[b"WATCHDOG=1"] * 3]
            assert fake.run(runtime.compile(fake.model(add=1)).create_executor(), 4) == 5

            worker = daemon.worker()
            assert not [
                name for name in worker.environ() if name.startswith(("LISTEN_", "NOTIFY_", "WATCHDOG_"))
            ]
            held = {name for name, _ in open_files(worker.pid)}
            assert f"socket:[{os.fstat(listener.fileno()).st_ino}]" not in held

            assert daemon.stop() == 0
            assert (daemon.runtime_dir / "control.sock").is_socket()


def test_a_daemon_started_by_hand_does_not_take_the_socket_that_systemd_holds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "control.sock"))
        listener.listen()
        command = [sys.executable, "-m", "tensord_daemon", "serve", f"--runtime-dir={folder}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "tensord.socket" in result.stderr) == (os.EX_CONFIG, True)
    assert [path.name for path in folder.iterdir()] == ["control.sock"]


def test_variables_meant_for_another_process_are_ignored(monkeypatch):
    for name, value in {"LISTEN_PID": 1, "LISTEN_FDS": 1, "WATCHDOG_PID": 1, "WATCHDOG_USEC": 10**6}.items():
        monkeypatch.setenv(name, str(value))
    manager = ServiceManager()
    assert (manager.listener, manager.watchdog_seconds) == (None, 0)


def test_a_manager_that_is_deaf_or_gone_stops_nothing(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as deaf:
        deaf.bind("")
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{deaf.getsockname()[1:].decode()}")
        manager = ServiceManager()
        for _ in range(2000):  # More than its queue holds.
            manager.notify("WATCHDOG=1")
        assert deaf.recv(100) == b"WATCHDOG=1"
    manager.notify("STOPPING=1")


@pytest.mark.parametrize(
    ("family", "address", "count"), [(socket.AF_INET, ("127.0.0.1", 0), "1"), (socket.AF_UNIX, "", "2")]
)
def test_a_wrong_socket_unit_is_a_configuration_error(tmp_path, family, address, count):
    with socket.socket(family) as listener:
        listener.bind(address)
        listener.listen()
        command = [*ACTIVATE, sys.executable, "-m", "tensord_daemon", "serve", f"--runtime-dir={tmp_path}"]
        env = os.environ | {"LISTEN_FDS": count}
        result = subprocess.run(command, stdin=listener, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == os.EX_CONFIG
    assert "exactly one ListenStream" in result.stderr
