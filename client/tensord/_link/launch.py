"""A daemon of the application's own."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

from tensord_shm.errors import DaemonUnavailableError
from tensord_shm.protocol import control, framing

_START_SECONDS = 60
_STOP_SECONDS = 5
_SERVICE_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC")
"""An application that is a systemd service speaks for itself."""
_LONGEST_TEMP_DIR = 60
"""A socket's whole path may have 107 bytes."""


class PrivateDaemon:
    """It watches a socket whose other end only this process holds, and stops when that closes."""

    def __init__(self, config: str | os.PathLike[str] | None) -> None:
        parent = tempfile.gettempdir()
        folder = tempfile.mkdtemp(
            prefix="tensord-", dir=parent if len(parent) <= _LONGEST_TEMP_DIR else "/tmp"
        )
        self.runtime_dir = Path(folder)
        ours, theirs = socket.socketpair()
        command = [
            sys.executable,
            "-m",
            "tensord_daemon",
            "serve",
            f"--runtime-dir={folder}",
            "--log-level=warning",
        ]
        if config is not None:
            command.append(f"--config={Path(config).absolute()}")
        with theirs:
            process = subprocess.Popen(
                [*command, f"--launcher={theirs.fileno()}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env={name: value for name, value in os.environ.items() if name not in _SERVICE_VARIABLES},
                start_new_session=True,  # Ctrl-C is for the application, which may still want to finish a run.
            )
        self._stop = weakref.finalize(self, _stop, process, ours, folder, os.getpid())
        try:
            _await_start(ours)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._stop()


def _await_start(sock: socket.socket) -> None:
    reader = framing.Reader(framing.MAX_REPLY_BYTES)
    sock.settimeout(_START_SECONDS)
    try:
        while (envelope := reader.pop()) is None:
            reader.receive(sock)
    except OSError:
        raise DaemonUnavailableError(
            "the private daemon did not start; its standard error says why"
        ) from None
    if isinstance(reply := envelope.open(control.REPLIES), control.Failure):
        raise reply.error()


def _stop(process: "subprocess.Popen[bytes]", sock: socket.socket, folder: str, owner: int) -> None:
    if os.getpid() != owner:  # A forked child only lets go.
        sock.close()
        return
    with sock, contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    shutil.rmtree(folder, ignore_errors=True)
