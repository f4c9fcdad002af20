"""Who is at the other end of a connection. All connections of one process share its budget and its strikes."""

import itertools
import math
import socket
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from tensord_daemon.supervisor.blame import Client
from tensord_daemon.supervisor.budgets import Budgets, Charge, Ledger, Owner

_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class Peer:
    connection: int
    """A number that no other connection has."""
    pid: int
    uid: int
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
    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self._owners: WeakValueDictionary[tuple[int, int], Owner] = WeakValueDictionary()
        self._numbers = itertools.count(1)

    def arrive(self, sock: socket.socket) -> Peer:
        """Raises BudgetExceededError if there are too many connections."""
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(credentials)
        number = next(self._numbers)
        owner = Owner(Ledger(self._budgets, overall=False), Client(number, pid, time.monotonic()))
        # The pid is 0 for a client outside our PID namespace, whose connections then each count alone.
        if pid:
            owner = self._owners.setdefault((pid, uid), owner)
        charge = self._budgets.charge(owner, {"connections": 1})
        assert owner.client is not None
        owner.client.departed = math.inf
        return Peer(number, pid, uid, owner, owner.client, charge)
