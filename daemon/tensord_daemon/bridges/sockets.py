"""Unix sockets that only the bridge's user and group can open."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from tensord import ConfigError


@contextlib.contextmanager
def binding_to(path: Path) -> Iterator[None]:
    """Clear the way for a socket that the block binds. Only a dead socket is ever removed."""
    path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
    if os.path.lexists(path):
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise ConfigError(f"{path} exists and is not a socket; move it, or choose another path")
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionRefusedError):
            probe.settimeout(1)
            probe.connect(str(path))
            raise ConfigError(f"another program listens at {path}; stop it, or choose another path")
        path.unlink()
    previous = os.umask(0o117)
    try:
        yield
    finally:
        os.umask(previous)
