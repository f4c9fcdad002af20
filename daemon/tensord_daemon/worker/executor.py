"""An executor as the worker sees it. It has at most one run, so it is also that run's ticket."""

import threading
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensord_daemon import worker_protocol
from tensord_daemon.worker.activity import Tally
from tensord_daemon.worker.buffers import RunBuffers, find_mapping, make_plan
from tensord_daemon.worker.instances import Outcome, Pool
from tensord_daemon.worker.mapping import Mapping
from tensord_daemon.worker.scheduler import PRIORITIES, Account, Ticket
from tensord_shm.errors import ProtocolError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import runs

Route = bytes | Descriptor
"""Where a reply goes: a ZeroMQ routing id, or a burst's socket."""

_PLANS = 64
"""Sets of buffers that stay bound. An executor that rotates through more pays for a bind on every run."""


class FrameJob(NamedTuple):
    record: bytes
    source: Mapping
    target: NDArray[Any]


class Executor(Ticket):
    """Guarded by the dispatcher's lock. While a run is in progress, its lane reads that run's fields."""

    __slots__ = (
        "cancelled", "client", "collecting", "frames", "held", "in_flight", "input_bytes", "memories", "plan",
        "plans", "pool", "route", "run_pool", "sequence", "socket", "tally", "token", "waiters",
    )  # fmt: skip

    def __init__(
        self,
        command: worker_protocol.Attach,
        account: Account,
        pool: Pool,
        memories: dict[int, Mapping],
        burst: Descriptor | None,
    ) -> None:
        super().__init__(account, PRIORITIES.index(command.priority), pool.model.group)
        self.token = command.token
        self.client = command.client
        self.memories = memories
        """All of its connection's, by handle."""
        self.socket = burst
        self.input_bytes = command.input_bytes
        self.pool = pool
        self.tally = Tally()
        self.plans: dict[bytes, RunBuffers] = {}
        self.held: list[NDArray[Any]] | None = None

        self.in_flight = False
        self.cancelled = False
        self.waiters: list[threading.Event] = []
        self.route: Route = b""
        self.sequence = 0
        self.collecting = False
        self.run_pool = pool
        """A reload can change `pool` under a run."""
        self.plan: RunBuffers | None = None
        self.frames: list[FrameJob] | None = None

    def add_plan(self, ports: bytes) -> RunBuffers:
        signature, model = self.pool.signature, self.pool.model
        plan = make_plan(ports, signature, self.memories, self.input_bytes)
        if model.pin_memory:
            for mapping in plan.mappings:
                mapping.pin()
        if model.group.batch_size > 1 and len({array.shape[0] for array in plan.inputs}) == 1:
            plan.batch_key = (self.pool.index, *(array.shape[1:] for array in plan.inputs))
        if len(self.plans) >= _PLANS:
            self.pool.forget([self.plans.pop(next(iter(self.plans)))])
        self.plans[ports] = plan
        return plan

    def read_frames(self, entries: bytes, plan: RunBuffers) -> list[FrameJob]:
        jobs = []
        for port, handle, record in runs.FRAME.iter_unpack(entries):
            if port >= len(plan.inputs) or not plan.mappings[port].writable:
                raise ProtocolError(f"a frame is meant for input {port}, which is missing or read-only")
            source = find_mapping(self.memories, handle)
            if self.pool.model.pin_memory:
                source.pin()
            jobs.append(FrameJob(record, source, plan.inputs[port]))
        return jobs

    def conclude(self, outcome: Outcome, started: int, finished: int) -> tuple[Route, bytes]:
        """End the run. Returns its reply."""
        self.held = outcome.held
        tally = self.tally
        tally.copies += outcome.copies
        tally.busy += finished - started
        if outcome.dropped:
            tally.dropped += 1
        elif outcome.status == runs.FAILED:
            tally.failed += 1
        elif not self.collecting:
            tally.runs += 1
            tally.recent.append((self.queued, started, finished))
        route, self.route = self.route, b""
        self.in_flight = False
        self.plan = self.frames = None
        while self.waiters:
            self.waiters.pop().set()
        header = runs.REPLY.pack(
            runs.VERSION, outcome.status, self.token, self.sequence, self.queued, started, finished
        )
        return route, header + outcome.tail

    def when_idle(self) -> threading.Event:
        """Set once the run that is now in flight, if any, has ended."""
        event = threading.Event()
        if self.in_flight:
            self.waiters.append(event)
        else:
            event.set()
        return event
