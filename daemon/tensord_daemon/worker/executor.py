"""An executor as the worker sees it."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from tensord_daemon import worker_protocol
from tensord_daemon.running_table import executor_number
from tensord_daemon.transport.burst import Burst
from tensord_daemon.worker.activity import RunTally
from tensord_daemon.worker.buffers import RunBuffers, client_buffers, find_mapping
from tensord_daemon.worker.mapping import Mapping
from tensord_daemon.worker.pools import InstancePool
from tensord_daemon.worker.run_request import FrameJob, RunRequest
from tensord_daemon.worker.scheduler import PRIORITIES, Account
from tensord_shm.errors import ProtocolError
from tensord_shm.protocol import runs

if TYPE_CHECKING:
    from numpy.typing import NDArray

_KEPT_BUFFERS = 64
"""Sets of buffers that stay bound. An executor that rotates through more pays for a bind on every run."""


class WorkerExecutor:
    """Guarded by the dispatcher's lock."""

    def __init__(
        self,
        command: worker_protocol.Attach,
        account: Account,
        pool: InstancePool,
        memories: dict[int, Mapping],
    ) -> None:
        self.token = command.token
        self.number = executor_number(command.token)
        self.client = command.client
        self.account = account
        self.level = PRIORITIES.index(command.priority)
        self.allowed_input_bytes = command.input_bytes
        self.max_uncollected_bytes = command.max_uncollected_bytes
        self.pool = pool
        self.burst: Burst | None = None
        self.tally = RunTally()
        self.known_buffers: dict[bytes, RunBuffers] = {}
        """By the port entries that name them."""
        self.uncollected: list[NDArray[Any]] | None = None
        """The outputs of the latest run, if they did not fit their memory."""
        self.run: RunRequest | None = None
        """The one in flight."""
        self._memories = memories
        """All of its connection's, by handle."""
        self._idle_waiters: list[threading.Event] = []

    def add_buffers(self, ports: bytes) -> RunBuffers:
        signature, model = self.pool.signature, self.pool.model
        buffers = client_buffers(ports, signature, self._memories, self.allowed_input_bytes)
        if model.pin_memory:
            for mapping in buffers.mappings:
                mapping.pin()
        may_merge = model.group.batch_size > 1 and not buffers.optional_inputs
        if may_merge and len({region.shape[0] for region in buffers.inputs}) == 1:
            buffers.batch_key = (self.pool.index, *(region.shape[1:] for region in buffers.inputs))
        if len(self.known_buffers) >= _KEPT_BUFFERS:
            self.pool.retire([self.known_buffers.pop(next(iter(self.known_buffers)))])
        self.known_buffers[ports] = buffers
        return buffers

    def drop_buffers(self, mapping: Mapping | None = None) -> list[RunBuffers]:
        """Forget those that lie in this memory, or else all, and return them."""
        known = self.known_buffers
        dropped = [ports for ports in known if mapping is None or mapping in known[ports].mappings]
        return [known.pop(ports) for ports in dropped]

    def add_frames(self, run: RunRequest, entries: bytes) -> None:
        buffers, jobs = run.buffers, []
        for port, handle, record in runs.FRAME.iter_unpack(entries):
            if port >= len(buffers.inputs) or not buffers.mappings[port].writable:
                raise ProtocolError(f"a frame is meant for input {port}, which is missing or read-only")
            source = find_mapping(self._memories, handle)
            if self.pool.model.pin_memory:
                source.pin()
            if source.dma_buf and source not in run.dma_bufs:
                run.dma_bufs += (source,)
            jobs.append(FrameJob(record, source, port))
        run.frames = tuple(jobs)

    def end_run(self, run: RunRequest, started: int, finished: int) -> None:
        """Count the run's outcome, and write its reply."""
        self.run, outcome = None, run.outcome
        self.uncollected = outcome.uncollected
        tally = self.tally
        tally.copies += outcome.copies
        tally.busy += finished - started
        if outcome.dropped:
            tally.dropped += 1
        elif outcome.status == runs.FAILED:
            tally.failed += 1
        elif run.collects is None:
            tally.runs += 1
            tally.recent.append((run.queued, started, finished))
        while self._idle_waiters:
            self._idle_waiters.pop().set()
        header = runs.REPLY.pack(
            runs.VERSION, outcome.status, self.token, run.sequence, run.queued, started, finished
        )
        run.reply = header + outcome.tail

    def when_idle(self) -> threading.Event:
        """Set once the run that is now in flight, if any, has ended."""
        event = threading.Event()
        if self.run:
            self._idle_waiters.append(event)
        else:
            event.set()
        return event
