"""The runtime directory, which one daemon owns at a time, and the control socket in it."""

import asyncio
import fcntl
import os
import secrets
import socket
import stat
from pathlib import Path

from tensord_shm.errors import ConfigError, PermissionDeniedError
from tensord_shm.linux import SOMAXCONN
from tensord_shm.memory import Descriptor
from tensord_shm.protocol.control import SOCKET_NAME

SOCKET_MODE = 0o660
_MAX_SOCKET_PATH = 107
_ENDPOINT = "run-{}.sock"


class RuntimeDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        if len(os.fsencode(self.new_endpoint())) > _MAX_SOCKET_PATH:
            raise ConfigError(
                f"the runtime directory {path} is too long a path for Unix sockets; use a shorter one"
            )
        try:
            path.mkdir(mode=0o750, parents=True, exist_ok=True)
            self._lock = self._open("daemon.lock")
            self.workers_lock = self._open("workers.lock")
            """Workers inherit it, so it stays locked until the last of them is gone."""
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another tensord is serving {path}; stop it, or give this one its own --runtime-dir"
            ) from None
        except PermissionError:
            raise PermissionDeniedError(
                f"cannot write to {path}; choose another with --runtime-dir"
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot use {path} as the runtime directory: {error.strerror}") from None

    async def outlive_old_workers(self) -> None:
        """A predecessor's workers could still be writing to the memory that clients will bring back."""
        await asyncio.to_thread(fcntl.flock, self.workers_lock, fcntl.LOCK_EX)
        for stale in self.path.glob(_ENDPOINT.format("*")):
            stale.unlink()

    def listen(self) -> socket.socket:
        path = self.path / SOCKET_NAME
        if os.path.lexists(path):
            if not stat.S_ISSOCK(path.lstat().st_mode):
                raise ConfigError(f"{path} exists and is not a socket; move it, or use another --runtime-dir")
            path.unlink()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(path))
        path.chmod(SOCKET_MODE)
        listener.listen(SOMAXCONN)
        return listener

    def new_endpoint(self) -> Path:
        return self.path / _ENDPOINT.format(secrets.token_hex(4))

    def _open(self, name: str) -> Descriptor:
        return Descriptor(os.open(self.path / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
