"""Which user is at the other end of a connection."""

import contextlib
import ipaddress
import socket
import struct
from pathlib import Path

_CREDENTIALS = struct.Struct("iII")
"""The kernel's `struct ucred`: pid, uid and gid."""
_ESTABLISHED = "01"


def user_of_peer(connection: socket.socket) -> int | None:
    """None if the other end is not on this machine, or has been closed."""
    if connection.family == socket.AF_UNIX:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(credentials)[1])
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
