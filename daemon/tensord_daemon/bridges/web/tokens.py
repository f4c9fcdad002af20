"""The token, and the addresses that carry it to the page's user and to nobody else."""

import contextlib
import fcntl
import ipaddress
import os
import secrets
import socket
import struct
import tempfile
import urllib.parse
from pathlib import Path

from tensord import ConfigError
from tensord_daemon.bridges.access import ListenAddress, read_token

_SIOCGIFADDR = 0x8915
_INTERFACE_REQUEST = struct.Struct("16s4x4s16x")
"""Linux's struct ifreq: an interface's name, and the address within a struct sockaddr_in."""


def new_token() -> bytes:
    return secrets.token_hex(24).encode()


def kept_token(folder: Path) -> bytes:
    """Made at the first start, so that open pages and bookmarks outlive a restart."""
    path = folder / "token"
    try:
        path.lstat()
    except OSError:
        write_private(path, new_token() + b"\n")
    return read_token(path)


def write_private(path: Path, content: bytes) -> None:
    """Only this user can ever read the file, and nobody finds half of it, even after a power cut."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.touch(0o600)
            with draft.open("wb", buffering=0) as file:
                file.write(content)
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise ConfigError(
            f"cannot write {path}: {error.strerror}; choose another folder with --state-dir"
        ) from None


def page_addresses(bound: ListenAddress, token: bytes) -> list[str]:
    """The token is in the fragment, which a browser sends to no server, proxy or linked site."""
    fragment = "#token=" + urllib.parse.quote(token, safe="")
    if bound.family == socket.AF_UNIX:
        return [f"http://YOUR-PROXY/{fragment}"]
    host, port = bound.where[:2]
    hosts = [host]
    if ipaddress.ip_address(host).is_unspecified:
        hosts = _ipv4_addresses() if bound.family == socket.AF_INET else ["::1"]
        hosts.append(socket.gethostname())
    return [f"http://{f'[{each}]' if ':' in each else each}:{port}/{fragment}" for each in hosts]


def _ipv4_addresses() -> list[str]:
    found = []
    with socket.socket() as any_socket:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # The interface has none.
                reply = fcntl.ioctl(any_socket, _SIOCGIFADDR, _INTERFACE_REQUEST.pack(os.fsencode(name), b""))
                found.append(socket.inet_ntoa(_INTERFACE_REQUEST.unpack(reply)[1]))
    return found
