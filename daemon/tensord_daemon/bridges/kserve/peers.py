"""Who is at the other end of a connection."""

import asyncio
import contextlib
import ipaddress
import socket
import struct
from pathlib import Path

_CREDENTIALS = struct.Struct("iII")
"""The kernel's `struct ucred`: pid, uid and gid."""
_ESTABLISHED = "01"


def caller_of(transport: asyncio.BaseTransport) -> str:
    """Whom the daemon blames for a request's inputs: the peer's address, or on a Unix socket its process."""
    connection = transport.get_extra_info("socket")
    if connection.family == socket.AF_UNIX:
        return f"pid {_credentials(connection)[0]}"
    return str(transport.get_extra_info("peername")[0])


def _credentials(connection: socket.socket) -> tuple[int, ...]:
    return _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )


def user_of_peer(connection: socket.socket) -> int | None:
    """None if the other end is not on this machine, or has been closed."""
    if connection.family == socket.AF_UNIX:
        return _credentials(connection)[1]
    # TCP carries no credentials, but the kernel lists each of this machine's sockets with its owner.
    wanted = _spellings(*connection.getpeername()[:2]), _spellings(*connection.getsockname()[:2])
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), Path("/proc/net", table).open() as rows:
            for row in rows:
                _, local, remote, state, _, _, _, uid, *_ = row.split()
                if local in wanted[0] and remote in wanted[1] and state == _ESTABLISHED:
                    return int(uid)
    return None


def _spellings(host: str, port: int) -> list[str]:
    """An address as /proc/net has it. An IPv4 address has two forms, since an IPv6 socket can use it too."""
    packed = ipaddress.ip_address(host).packed
    forms = [packed, bytes(10) + b"\xff\xff" + packed] if len(packed) == 4 else [packed]
    return [
        "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", form)) + f":{port:04X}"
        for form in forms
    ]
