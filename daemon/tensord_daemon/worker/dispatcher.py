"""The worker's run path: receives run records, schedules them, and replies.

No thread hands work to another. All idle threads wait on one epoll; the one that wakes takes the lock,
reads what has arrived, runs what the scheduler picks, and sends the reply itself. There is one thread more
than lanes, so that records are read and deadlines kept while every lane is busy.
"""

import logging
import os
import select
import threading
from time import monotonic_ns
from typing import Any

import zmq

from tensord_daemon import worker_protocol
from tensord_daemon.running_table import RunningTable
from tensord_daemon.worker.executor import Executor, Route
from tensord_daemon.worker.lane import CANCELLED, EXPIRED, Lane, failed
from tensord_daemon.worker.scheduler import NEVER, Scheduler
from tensord_shm.errors import (
    BusyError,
    Error,
    InvalidStateError,
    NotFoundError,
    ProtocolError,
    RunCancelledError,
    as_error,
)
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import runs
from tensord_shm.protocol.runs import REPLY, REQUEST

log = logging.getLogger(__name__)

# pyzmq's constants are enums and its Socket wraps these calls in Python; both cost microseconds a run.
_EVENTS, _RCVMORE, _POLLIN = int(zmq.EVENTS), int(zmq.RCVMORE), int(zmq.POLLIN)
_NOBLOCK, _SNDMORE = int(zmq.NOBLOCK), int(zmq.SNDMORE | zmq.NOBLOCK)
_HEADER_BYTES = REQUEST.size
_RECORDS_PER_TURN = 256
"""A flood of records cannot keep a thread from running what it has read."""


class Dispatcher:
    def __init__(self, command: worker_protocol.Serve, running_table: RunningTable) -> None:
        self.lock = threading.Lock()
        """Guards the sockets, the scheduler and the executors."""
        self.executors: dict[bytes, Executor] = {}
        self._scheduler: Scheduler[Executor] = Scheduler(command.max_lanes, 0, 0)
        self._leaving: dict[bytes, Executor] = {}
        """To answer their cancels as unknown would tell the client that the run has let go of its memory."""
        self._bursts: dict[int, Executor] = {}
        self._next: list[Executor] | None = None
        """Started while it was being read, for the reading thread to run."""
        self._alarm = NEVER
        """When some idle thread will wake by itself."""

        router: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        router.setsockopt(zmq.LINGER, 0)
        router.setsockopt(zmq.MAXMSGSIZE, 2 * runs.MAX_RECORD_BYTES)
        router.setsockopt(zmq.RCVHWM, 16)
        router.setsockopt(zmq.SNDHWM, 64)
        router.setsockopt(zmq.BACKLOG, 1024)
        router.bind(f"ipc://{command.endpoint}")
        self._router = router
        bare: Any = super(zmq.Socket, router)
        self._get, self._recv, self._send = bare.get, bare.recv, bare.send
        self._router_fd = router.fileno()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._epoll = select.epoll()
        for fd in (self._router_fd, self._bell):
            self._epoll.register(fd, select.EPOLLIN | select.EPOLLET)
        for row in range(command.max_lanes + 1):
            threading.Thread(
                target=self._serve, args=(Lane(running_table.row(row)),), name=f"lane-{row}", daemon=True
            ).start()
        self._ring()

    # The control path. Its callers hold the lock.

    @property
    def queued(self) -> int:
        return self._scheduler.waiting

    def tune(self, command: worker_protocol.Configure) -> None:
        self._scheduler.configure(command.lanes, command.priority_floor, int(command.batch_delay_ms * 1e6))
        self._ring()

    def add(self, executor: Executor) -> None:
        self.executors[executor.token] = executor
        if executor.socket:
            os.set_blocking(executor.socket.fileno(), False)
            self._bursts[executor.socket.fileno()] = executor
            self._epoll.register(executor.socket, select.EPOLLIN | select.EPOLLET)

    def remove(self, executor: Executor) -> None:
        del self.executors[executor.token]
        self._leaving[executor.token] = executor
        self._cancel(executor)
        if executor.socket:
            del self._bursts[executor.socket.fileno()]
            self._epoll.unregister(executor.socket)
            executor.socket = None  # A run in progress keeps it open for its reply.
        self._ring()  # A reply may have swallowed the ROUTER's edge.

    def forget(self, executor: Executor) -> None:
        """The last run of a executor that was removed has ended."""
        del self._leaving[executor.token]

    def _ring(self) -> None:
        """Wake one idle thread. The count is never read: each write is an edge."""
        os.eventfd_write(self._bell, 1)

    # The run path.

    def _serve(self, lane: Lane) -> None:
        poll, lock, scheduler = self._epoll.poll, self.lock, self._scheduler
        timeout = -1.0
        while True:
            events = poll(timeout, 16)
            with lock:
                if timeout >= 0:
                    self._alarm = NEVER
                self._read(events)
                batch = self._turn()
                timeout = self._hand_over(batch) if scheduler.waiting else -1.0
            while batch:
                batch, timeout = self._execute(lane, batch)

    def _execute(self, lane: Lane, batch: list[Executor]) -> tuple[list[Executor] | None, float]:
        """Run, reply, and return what to run next and how long to sleep if that is nothing."""
        scheduler = self._scheduler
        started = monotonic_ns()
        outcomes = [lane.run(batch[0])] if len(batch) == 1 else lane.run_merged(batch)
        finished = monotonic_ns()
        if lane.waited:  # That was time in the queue.
            started, lane.waited = started + lane.waited, 0
        direct = []
        with self.lock:
            scheduler.finish(batch, finished - started)
            for index, executor in enumerate(batch):
                route, reply = executor.conclude(outcomes[index], started, finished)
                if isinstance(route, bytes):
                    self._send(route, _SNDMORE)
                    self._send(reply, _NOBLOCK)
                else:
                    direct.append((route, reply))
            if lane.device_lost:
                self._give_up(lane.device_lost, direct)
            if len(direct) < len(batch):
                self._read_router()
            following = self._turn()
            timeout = self._hand_over(following) if scheduler.waiting else -1.0
        # A reply can cost this thread its core, so one that needs no lock goes last.
        for route, reply in direct:
            self._transmit(route, reply)
        return following, timeout

    def _read(self, events: list[tuple[int, int]]) -> None:
        for fd, _ in events:
            if executor := self._bursts.get(fd):
                self._read_burst(executor)
            else:
                self._read_router(signalled=fd == self._router_fd)

    def _turn(self) -> list[Executor] | None:
        """Take what this thread should run."""
        scheduler = self._scheduler
        if scheduler.waiting:
            now = monotonic_ns()
            for executor in scheduler.expire(now):
                self._ring()  # For the ROUTER's edge.
                self._transmit(*executor.conclude(EXPIRED, now, now))
            if not self._next:
                return scheduler.start(now)
        batch, self._next = self._next, None
        return batch

    def _hand_over(self, batch: list[Executor] | None) -> float:
        """See that the runs still waiting are looked after. Returns how long this thread may sleep."""
        now = monotonic_ns()
        due = self._scheduler.next_event(now)
        if batch:
            if due < self._alarm or self._scheduler.can_start(now):
                self._ring()
        elif due < self._alarm:
            self._alarm = due
            return min(max(due - now, 0) / 1e9, 3600.0)
        return -1.0

    def _read_router(self, *, signalled: bool = False) -> None:
        # The descriptor signals only changes, and any call on the socket can swallow one. So whoever has
        # used the socket reads until it says that there is nothing more.
        get, recv = self._get, self._recv
        for _ in range(_RECORDS_PER_TURN):
            if not (signalled or get(_EVENTS) & _POLLIN):
                return
            signalled = False
            try:
                route = recv(_NOBLOCK)
            except zmq.Again:
                continue
            record = recv(_NOBLOCK)
            while get(_RCVMORE):
                recv(_NOBLOCK)
                record = b""
            self._accept(record, route)
        self._ring()

    def _read_burst(self, executor: Executor) -> None:
        burst = executor.socket
        assert burst is not None
        for _ in range(_RECORDS_PER_TURN):
            try:
                record = os.read(burst.fileno(), runs.MAX_RECORD_BYTES + 1)
            except OSError:
                return
            if not record:
                return
            self._accept(record, burst)
            if self._next and self._next[0] is executor:
                return  # Only a cancel can follow a run, and it is too late for that.
        self._epoll.modify(burst, select.EPOLLIN | select.EPOLLET)  # Comes back for the rest.

    def _accept(self, record: bytes, route: Route) -> None:
        token, sequence = bytes(runs.TOKEN_BYTES), 0
        try:
            if len(record) < _HEADER_BYTES:
                raise ProtocolError(f"a run record is one message part of at least {_HEADER_BYTES} bytes")
            version, kind, frames, dropped, token, sequence, deadline = REQUEST.unpack_from(record)
            if version != runs.VERSION:
                raise ProtocolError(
                    f"the run record has version {version}; this daemon speaks {runs.VERSION}"
                )
            executor = self.executors.get(token)
            if executor is None:
                executor = self._leaving.get(token)
                if executor is None or not executor.in_flight:
                    raise NotFoundError("no executor has this token")
            if kind == runs.CANCEL:
                if not executor.in_flight:
                    raise RunCancelledError("no run is in flight")
                if sequence == executor.sequence:
                    self._cancel(executor)
                return
            if executor.in_flight:
                raise BusyError("the executor already has a run in flight")
            if kind == runs.RUN:
                executor.held = None
            elif kind != runs.COLLECT:
                raise ProtocolError(f"there is no kind of run record with the number {kind}")
            elif executor.held is None:
                raise InvalidStateError("no outputs are waiting to be collected")
            split = _HEADER_BYTES + frames * runs.FRAME.size
            if not split <= len(record) <= runs.MAX_RECORD_BYTES:
                raise ProtocolError(f"the run record is cut short, or over {runs.MAX_RECORD_BYTES} bytes")
            ports = record[split:]
            plan = executor.plans.get(ports) or executor.add_plan(ports)
            executor.frames = executor.read_frames(record[_HEADER_BYTES:split], plan) if frames else None
        except Exception as fault:
            # In a variable of this frame, the error would make a cycle that keeps a burst's socket open.
            now = monotonic_ns()
            header = REPLY.pack(runs.VERSION, runs.FAILED, token, sequence, now, now, now)
            self._transmit(route, header + failed(as_error(fault)).tail)
            return

        pool = executor.run_pool = executor.pool
        executor.in_flight = True
        executor.cancelled = False
        executor.route = route
        executor.sequence = sequence
        executor.collecting = kind == runs.COLLECT
        executor.plan = plan
        executor.group = pool.model.group
        executor.batch_key = None if kind else plan.batch_key
        executor.deadline = deadline
        executor.queued = now = monotonic_ns()
        executor.tally.dropped += dropped
        if not self._next and now < deadline and self._scheduler.start_alone(executor):
            self._next = [executor]
        else:
            self._scheduler.submit(executor)

    def _cancel(self, executor: Executor) -> None:
        executor.cancelled = True
        if executor.in_flight and self._scheduler.cancel(executor):
            now = monotonic_ns()
            self._transmit(*executor.conclude(CANCELLED, now, now))

    def _transmit(self, route: Route, reply: bytes) -> None:
        """Never blocks: a client that is gone, or does not read, loses its replies."""
        if isinstance(route, bytes):
            self._send(route, _SNDMORE)
            self._send(reply, _NOBLOCK)
        else:
            try:  # noqa: SIM105
                os.write(route.fileno(), reply)
            except OSError:
                pass

    def _give_up(self, error: Error, replies: list[tuple[Descriptor, bytes]]) -> None:
        """Only a new process can be trusted to open the device again."""
        log.error("the device was lost: %s", error)
        for route, reply in replies:
            self._transmit(route, reply)
        self._router.close(linger=200)
        zmq.Context.instance().term()
        os._exit(worker_protocol.DEVICE_LOST_EXIT_CODE)
