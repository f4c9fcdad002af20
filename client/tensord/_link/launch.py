"""A daemon of the application's own."""

import contextlib
import os
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

from tensord_shm.errors import DaemonUnavailableError
from tensord_shm.protocol import control, framing
from tensord_shm.standard_streams import fill_standard_descriptors

_START_SECONDS = 60
_STOP_SECONDS = 5
_SERVICE_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC")
"""An application that is a systemd service speaks for itself."""
_LONGEST_TEMP_DIR = 60
"""A socket's whole path may have 107 bytes."""
_SITECUSTOMIZE = """
import site, sys
for folder in {vendored!a}:
    site.addsitedir(folder)
order = {order!a}
sys.path.sort(key=lambda folder: order.index(folder) if folder in order else len(order))
"""


class PrivateDaemon:
    """It watches a socket whose other end only this process holds, and stops when that closes."""

    def __init__(self, config: str | os.PathLike[str] | None) -> None:
        fill_standard_descriptors()
        folder = _new_folder()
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
                env=_environment(self.runtime_dir),
                start_new_session=True,  # Ctrl-C is for the application, which may still want to finish a run.
            )
        self._lifeline = ours
        self._stop = weakref.finalize(self, _stop, process, ours, folder, os.getpid())
        try:
            _await_start(ours)
        except BaseException:
            self.close()
            raise

    def keep_across_exec(self) -> None:
        """Have it last until the program that replaces this one has ended."""
        self._lifeline.set_inheritable(True)

    def close(self) -> None:
        self._stop()


def _new_folder() -> str:
    try:
        parent = tempfile.gettempdir()
        return tempfile.mkdtemp(prefix="tensord-", dir=parent if len(parent) <= _LONGEST_TEMP_DIR else "/tmp")
    except OSError as error:
        raise DaemonUnavailableError(
            f"a private daemon needs a temporary folder, and none can be made ({error.strerror}); "
            "set TMPDIR to a folder that can be written to"
        ) from None


def _environment(folder: Path) -> dict[str, str]:
    """An application may bring its packages, tensord among them, in folders that its interpreter does not know.

    The daemon and its workers are that interpreter started afresh. Only a `sitecustomize` reaches them all, and
    lets them follow the .pth files in such folders too.
    """
    variables = {name: value for name, value in os.environ.items() if name not in _SERVICE_VARIABLES}
    inherited = list(filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)))
    known = {*site.getsitepackages(), site.getusersitepackages(), *inherited}
    order = [str(Path(entry).absolute()) for entry in sys.path]
    if vendored := [entry for entry in order if entry not in known and any(Path(entry).glob("*.dist-info"))]:
        (folder / "python").mkdir()
        (folder / "python/sitecustomize.py").write_text(_SITECUSTOMIZE.format(vendored=vendored, order=order))
        variables["PYTHONPATH"] = os.pathsep.join([str(folder / "python"), *inherited])
    return variables


def _await_start(sock: socket.socket) -> None:
    reader = framing.EnvelopeReader(framing.MAX_REPLY_BYTES)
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
