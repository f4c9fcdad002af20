"""The worker's run path: turns run records into runs, schedules them, and replies.

No thread hands work to another. All idle threads wait on one poller; the one that wakes takes the lock,
reads what has arrived, executes what the scheduler picks, and sends the reply itself. There is one thread more
than there can be runs, so that records are read and deadlines kept while every lane is busy.
"""

import logging
import os
import socket
import threading
from time import monotonic_ns

from tensord_daemon import worker_protocol
from tensord_daemon.running_table import RunningTable
from tensord_daemon.transport.burst import Burst
from tensord_daemon.transport.poller import Poller
from tensord_daemon.transport.router import Router, RouterConnection
from tensord_daemon.transport.zmtp import Part
from tensord_daemon.worker.cores import unequal_cores
from tensord_daemon.worker.executor import WorkerExecutor
from tensord_daemon.worker.lane import Lane
from tensord_daemon.worker.outcome import CANCELLED, EXPIRED, Outcome, failed
from tensord_daemon.worker.overtaking import RightOfWay
from tensord_daemon.worker.run_request import Peer, RunRequest
from tensord_daemon.worker.scheduler import NEVER, Scheduler
from tensord_shm.errors import (
    BudgetExceededError,
    BusyError,
    InvalidStateError,
    NotFoundError,
    ProtocolError,
    RunCancelledError,
    as_error,
)
from tensord_shm.linux import SOMAXCONN
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import runs
from tensord_shm.protocol.runs import REPLY, REQUEST
from tensord_shm.text import size

log = logging.getLogger(__name__)

_HEADER_BYTES = REQUEST.size
_NO_TOKEN = bytes(runs.TOKEN_BYTES)
_MAX_MESSAGE_BYTES = 2 * runs.MAX_RECORD_BYTES
"""So that a record which is somewhat too long is told why it is refused."""
_MAX_UNFINISHED_BYTES = 4 << 20
_FOREVER = -1.0

Batch = list[RunRequest]
"""Runs that are executed as one. Mostly it is a single run."""


class Dispatcher:
    def __init__(self, command: worker_protocol.Serve, running_table: RunningTable) -> None:
        self.lock = threading.Lock()
        """Guards the sockets, the scheduler and the executors."""
        self.executors: dict[bytes, WorkerExecutor] = {}
        self._leaving: dict[bytes, WorkerExecutor] = {}
        """Removed executors whose last run may still be in flight. If a cancel for that run were refused, its
        client would take the answer to mean that the run has let go of its memory."""
        self._scheduler: Scheduler[RunRequest] = Scheduler(command.max_lanes, 0, 0)
        self._merges_runs = True
        self._cores = unequal_cores()
        self._runs_share_hardware = not command.one_run_at_a_time
        self._right_of_way = RightOfWay()
        self._lanes: list[Lane] = []
        self._started: Batch | None = None
        """A run that could start as soon as it was read, for the reading thread to execute."""
        self._alarm = NEVER
        """When some idle thread will wake by itself."""

        self._poller = Poller()
        self._router = Router(
            socket.create_server(command.endpoint, family=socket.AF_UNIX, backlog=SOMAXCONN),
            self._poller,
            self._on_message,
            max_message_bytes=_MAX_MESSAGE_BYTES,
            max_held_bytes=_MAX_UNFINISHED_BYTES,
        )
        for index in range(running_table.rows):
            threading.Thread(
                target=self._serve, args=(running_table, index), name=f"lane-{index}", daemon=True
            ).start()

    # The control path. Its callers hold the lock.

    @property
    def queued(self) -> int:
        return self._scheduler.waiting

    def configure(self, command: worker_protocol.Configure) -> None:
        self._scheduler.configure(command.lanes, command.priority_floor, int(command.batch_delay_ms * 1e6))
        self._merges_runs = command.merge_runs
        self._scheduler.allows_overtaking = self._runs_share_hardware and command.merge_runs
        self._poller.wake_one()

    def add(self, executor: WorkerExecutor, burst_socket: Descriptor | None) -> None:
        if burst_socket:
            executor.burst = Burst(burst_socket, self._poller, self._on_record)
        self.executors[executor.token] = executor

    def remove(self, executor: WorkerExecutor) -> None:
        """It takes no more runs. Call `forget` when its last has ended."""
        del self.executors[executor.token]
        self._leaving[executor.token] = executor
        if executor.run:
            self._cancel(executor.run)
        if executor.burst:
            executor.burst.stop_reading()
            executor.burst = None

    def forget(self, executor: WorkerExecutor) -> None:
        del self._leaving[executor.token]

    # The run path: the loop of each thread.

    def _serve(self, running_table: RunningTable, index: int) -> None:
        running_table.enter_lane(index)
        lane = Lane(running_table.row(index))
        self._lanes.append(lane)
        wait, read, lock, scheduler = self._poller.wait, self._poller.read, self.lock, self._scheduler
        timeout = _FOREVER
        while True:
            events = wait(timeout, 16)
            lock.acquire()  # Here and in `_execute`, `with` would cost three times as much.
            try:
                if timeout >= 0.0:
                    self._alarm = NEVER
                read(events)
                batch, self._started, timeout = self._started, None, _FOREVER
                if scheduler.waiting:
                    batch, timeout = self._look_after_waiting_runs(batch)
            finally:
                lock.release()
            while batch:
                batch, timeout = self._execute(lane, batch)

    def _execute(self, lane: Lane, batch: Batch) -> tuple[Batch | None, float]:
        """Execute and reply. Returns what to execute next, and how long to sleep if that is nothing."""
        scheduler = self._scheduler
        lane.current = first = batch[0]
        if first.overtakes:
            self._clear_core_for(lane)
        started = monotonic_ns()
        if self._cores:
            with self._cores.running(first.group.width, overtakes=first.overtakes):
                lane.execute(batch)
        else:
            lane.execute(batch)
        finished = monotonic_ns()
        if lane.waited:  # Waiting for an accelerator counts as time in the queue.
            started, lane.waited = started + lane.waited, 0
        self.lock.acquire()
        try:
            lane.current = None
            if self._right_of_way.overtakers:
                self._right_of_way.end(lane.thread)
            scheduler.finish(batch, finished - started)
            for run in batch:
                executor = self.executors.get(run.token) or self._still_running(run.token)
                if run.outcome.uncollected:
                    run.outcome = self._unless_over_budget(executor, run.outcome)
                executor.end_run(run, started, finished)
            following, timeout = (
                self._look_after_waiting_runs(None) if scheduler.waiting else (None, _FOREVER)
            )
        finally:
            self.lock.release()
        # The client that a reply wakes may take this thread's core, so replies are sent without the lock.
        for run in batch:
            run.peer.send(run.reply)
        if first.overtakes and not following:
            os.sched_yield()  # The client may be waiting for this very core.
            with self.lock:
                self._right_of_way.send_back()
        if lane.device_lost:  # Only a new process can be trusted to open the device again.
            log.error("the device was lost: %s", lane.device_lost)
            os._exit(worker_protocol.DEVICE_LOST_EXIT_CODE)
        return following, timeout

    def _clear_core_for(self, lane: Lane) -> None:
        """A run with several threads is left alone: any that it started meanwhile would keep the fewer cores."""
        with self.lock:
            running = [(each.thread, run) for each in self._lanes if (run := each.current)]
            lower = [thread for thread, run in running if run.level and run.group.width == 1]
            self._right_of_way.begin(lane.thread, lower)

    def _unless_over_budget(self, executor: WorkerExecutor, outcome: Outcome) -> Outcome:
        """Outputs wait for their client to make room, but only as many as its budget could ever make room for."""
        others = (each for each in self.executors.values() if each is not executor)
        waiting = [
            outcome.uncollected,
            *(each.uncollected for each in others if each.account is executor.account),
        ]
        nbytes = sum(array.nbytes for arrays in waiting for array in arrays or ())
        if nbytes <= executor.max_uncollected_bytes:
            return outcome
        return failed(
            BudgetExceededError(
                f"this process's budget for shared_memory is too small: the outputs that wait for it come to "
                f"{size(nbytes)}, of {size(executor.max_uncollected_bytes)}. Close the executors whose outputs "
                "did not fit, or raise limits.client.shared_memory in the configuration"
            )
        )

    def _look_after_waiting_runs(self, batch: Batch | None) -> tuple[Batch | None, float]:
        """Answer those whose deadline has passed, and see that some thread is awake when one can start or is due.

        Returns what this thread executes, which is `batch` if it has one, and how long it sleeps otherwise.
        """
        scheduler, now = self._scheduler, monotonic_ns()
        for run in scheduler.expire(now):
            self._drop(run, EXPIRED)
        batch = batch or scheduler.start(now)
        if not scheduler.waiting:
            return batch, _FOREVER
        due = scheduler.next_event(now)
        if batch:
            if due < self._alarm or scheduler.can_start(now):
                self._poller.wake_one()
        elif due < self._alarm:
            self._alarm = due
            return None, min(max(due - now, 0) / 1e9, 3600.0)
        return batch, _FOREVER

    # The run path: what the sockets have received.

    def _on_message(self, parts: list[Part], connection: RouterConnection) -> None:
        self._on_record(bytes(parts[0]) if len(parts) == 1 else b"", connection)

    def _on_record(self, record: bytes, peer: Peer) -> bool:
        """Returns whether the record is a run that has started at once."""
        token, sequence = _NO_TOKEN, 0
        try:
            if len(record) < _HEADER_BYTES:
                raise ProtocolError(f"a run record is one message part of at least {_HEADER_BYTES} bytes")
            version, kind, frames, dropped, token, sequence, deadline = REQUEST.unpack_from(record)
            if version != runs.VERSION:
                raise ProtocolError(
                    f"the run record has version {version}; this daemon speaks {runs.VERSION}"
                )
            executor = self.executors.get(token) or self._still_running(token)
            if kind == runs.CANCEL:
                if not executor.run:
                    raise RunCancelledError("no run is in flight")
                if sequence == executor.run.sequence:
                    self._cancel(executor.run)
                return False
            if executor.run:
                raise BusyError("the executor already has a run in flight")
            if kind == runs.RUN:
                executor.uncollected = None
            elif kind != runs.COLLECT:
                raise ProtocolError(f"there is no kind of run record with the number {kind}")
            elif executor.uncollected is None:
                raise InvalidStateError("no outputs are waiting to be collected")
            split = _HEADER_BYTES + frames * runs.FRAME.size
            if not split <= len(record) <= runs.MAX_RECORD_BYTES:
                raise ProtocolError(f"the run record is cut short, or over {runs.MAX_RECORD_BYTES} bytes")
            ports = record[split:]
            buffers = executor.known_buffers.get(ports) or executor.add_buffers(ports)
            run = RunRequest(
                executor.token,
                executor.number,
                peer,
                sequence,
                buffers,
                executor.pool,
                buffers.dma_bufs,
                account=executor.account,
                level=executor.level,
                group=executor.pool.model.group,
                queued=monotonic_ns(),
                deadline=deadline,
            )
            if frames:
                executor.add_frames(run, record[_HEADER_BYTES:split])
        except Exception as fault:
            # The error must not be put in a variable here. Its traceback would make a cycle with this frame,
            # which would keep the peer's socket open until the next garbage collection.
            now = monotonic_ns()
            header = REPLY.pack(runs.VERSION, runs.FAILED, token, sequence, now, now, now)
            peer.send(header + failed(as_error(fault)).tail)
            return False

        if kind == runs.COLLECT:
            run.collects = executor.uncollected
        elif buffers.batch_key and self._merges_runs:
            run.batch_key = buffers.batch_key
        executor.run = run
        if dropped:
            executor.tally.dropped += dropped
        if not self._started and run.queued < deadline and self._scheduler.start_alone(run):
            self._started = [run]
            return True
        self._scheduler.submit(run)
        return False

    def _still_running(self, token: bytes) -> WorkerExecutor:
        executor = self._leaving.get(token)
        if executor is None or not executor.run:
            raise NotFoundError("no executor has this token")
        return executor

    def _cancel(self, run: RunRequest) -> None:
        run.cancelled = True
        if self._scheduler.cancel(run):
            self._drop(run, CANCELLED)

    def _drop(self, run: RunRequest, outcome: Outcome) -> None:
        """End a run that never started."""
        now = monotonic_ns()
        run.outcome = outcome
        executor = self.executors.get(run.token) or self._still_running(run.token)
        executor.end_run(run, now, now)
        run.peer.send(run.reply)
