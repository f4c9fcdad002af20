"""Socket activation, readiness and the watchdog. These are small protocols, and need no library of systemd's."""

import contextlib
import os
import socket

from tensord_shm.errors import ConfigError

_FIRST_LISTEN_FD = 3


class ServiceManager:
    """Takes systemd's variables out of the environment, so that no child sees them. Without them it does nothing."""

    def __init__(self) -> None:
        pid = str(os.getpid())
        self.listener: socket.socket | None = None
        count = os.environ.pop("LISTEN_FDS", "0")
        os.environ.pop("LISTEN_FDNAMES", None)
        if os.environ.pop("LISTEN_PID", "") == pid and count != "0":
            self.listener = _listener(count)
        microseconds = os.environ.pop("WATCHDOG_USEC", "0")
        self.watchdog_seconds = int(microseconds) / 1e6 if os.environ.pop("WATCHDOG_PID", pid) == pid else 0
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address

    def notify(self, state: str) -> None:
        if self._address:
            # A manager that is too busy to listen must not stop the service.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
                sock.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)


def _listener(count: str) -> socket.socket:
    """Only a Unix socket carries descriptors and credentials, and only its file's mode keeps strangers out."""
    with contextlib.suppress(OSError):
        sock = socket.socket(fileno=_FIRST_LISTEN_FD)
        sock.set_inheritable(False)
        listening = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if count == "1" and listening and (sock.family, sock.type) == (socket.AF_UNIX, socket.SOCK_STREAM):
            return sock
        sock.close()
    raise ConfigError("tensord.socket must have Accept=no and exactly one ListenStream, which is a path")
