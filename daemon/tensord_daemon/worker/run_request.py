"""What the worker keeps of one run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec

from tensord_daemon.transport.burst import Burst
from tensord_daemon.transport.router import RouterConnection
from tensord_daemon.worker.buffers import RunBuffers
from tensord_daemon.worker.mapping import Mapping
from tensord_daemon.worker.outcome import CANCELLED, Outcome
from tensord_daemon.worker.pools import InstancePool
from tensord_daemon.worker.scheduler import Ticket

if TYPE_CHECKING:
    from numpy.typing import NDArray

Peer = RouterConnection | Burst
"""Where a record came from, and its reply goes."""


class FrameJob(msgspec.Struct):
    """A frame to convert into an input before the run."""

    record: bytes
    source: Mapping
    port: int


class RunRequest(Ticket):
    """From the arrival of its record until its reply. The lane that executes it reads it without a lock."""

    token: bytes
    executor_number: int
    peer: Peer
    sequence: int
    buffers: RunBuffers
    pool: InstancePool
    """A reload can give the executor another pool while this run is in flight."""
    dma_bufs: tuple[Mapping, ...]
    """Among its buffers and its frames."""
    frames: tuple[FrameJob, ...] = ()
    collects: list[NDArray[Any]] | None = None
    """The outputs of the run before, if this one only delivers them."""
    cancelled: bool = False
    outcome: Outcome = CANCELLED
    """The lane that executes the run sets it."""
    reply: bytes = b""
