"""Who is at the other end of a connection. All connections of one process share its budget and its strikes."""

import ctypes
import itertools
import math
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from tensord_daemon.supervisor.blame import Client
from tensord_daemon.supervisor.budgets import Budgets, Charge, Ledger, Owner

_CREDENTIALS = struct.Struct("iII")
_SO_PEERGROUPS = 59
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Peer:
    connection: int
    """A number that no other connection has."""
    pid: int
    uid: int
    groups: frozenset[int]
    """As they were when it connected."""
    owner: Owner
    client: Client
    charge: Charge

    def introduce(self, name: str) -> None:
        """Note which program this is. systemd's sandbox hides other users' command lines, and then the name decides."""
        if self.client.program is None:
            try:
                command_line = Path(f"/proc/{self.pid}/cmdline").read_bytes()
            except OSError:
                command_line = b""
            self.client.program = (self.uid, name, hash(command_line))

    def depart(self) -> None:
        self.charge.refund()
        if not self.owner.ledger.used["connections"]:
            self.client.departed = time.monotonic()


class Peers:
    def __init__(self, budgets: Budgets, serves_cameras: Callable[[int], bool]) -> None:
        self._serves_cameras = serves_cameras
        self._budgets = budgets
        self._owners: WeakValueDictionary[tuple[int, int], Owner] = WeakValueDictionary()
        self._numbers = itertools.count(1)

    def arrive(self, sock: socket.socket) -> Peer:
        """Raises BudgetExceededError if there are too many connections."""
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, gid = _CREDENTIALS.unpack(credentials)
        number = next(self._numbers)
        owner = Owner(Ledger(self._budgets, overall=False), Client(number, pid, time.monotonic()))
        # The pid is 0 for a client outside our PID namespace, whose connections then each count alone.
        # So do those of a camera process, which has one for each camera.
        if pid and not self._serves_cameras(pid):
            owner = self._owners.setdefault((pid, uid), owner)
        charge = self._budgets.charge(owner, {"connections": 1})
        assert owner.client is not None
        owner.client.departed = math.inf
        return Peer(number, pid, uid, frozenset([gid, *_further_groups(sock)]), owner, owner.client, charge)


def _further_groups(sock: socket.socket) -> list[int]:
    """Python's getsockopt has room for only 256 groups. The first call here fails, and tells the size."""
    nbytes = ctypes.c_uint32(0)
    _libc.getsockopt(sock.fileno(), socket.SOL_SOCKET, _SO_PEERGROUPS, None, ctypes.byref(nbytes))
    groups = (ctypes.c_uint32 * (nbytes.value // 4))()
    failed = _libc.getsockopt(sock.fileno(), socket.SOL_SOCKET, _SO_PEERGROUPS, groups, ctypes.byref(nbytes))
    return [] if failed else list(groups)
