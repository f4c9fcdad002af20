"""One end of a socket pair that carries the records of a single executor, each as one packet."""

import os
from collections.abc import Callable

from tensord_daemon.transport.poller import Poller
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import runs

_TURN = range(256)
"""The records that are read in one go, so that a flood cannot keep a thread from running what it has read."""


class Burst:
    """Its socket closes with the last reference, so that a run in progress can still be answered."""

    def __init__(self, end: Descriptor, poller: Poller, on_record: Callable[[bytes, "Burst"], bool]) -> None:
        """`on_record` returns whether the record's run has started. Needs the lock of the poller's sockets."""
        self._end = end
        self._fd = end.fileno()
        self._poller = poller
        self._on_record = on_record
        poller.watch(self._fd, self._read)

    def stop_reading(self) -> None:
        self._poller.unwatch(self._fd)

    def send(self, reply: bytes) -> None:
        """Needs no lock and never blocks. A client that has left, or does not read, loses the reply."""
        try:  # noqa: SIM105
            os.write(self._fd, reply)
        except OSError:
            pass

    def _read(self, flags: int) -> None:
        for _ in _TURN:
            try:
                record = os.read(self._fd, runs.MAX_RECORD_BYTES + 1)
            except OSError:
                return
            # All that may follow a run is its cancel, which comes too late for one that has started.
            # So the system call that would find the socket empty can be saved.
            if not record or self._on_record(record, self):
                return
        self._poller.revisit(self._fd)
