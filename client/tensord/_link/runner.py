"""An executor's side of the run protocol: one record out, its reply back, and a new worker when the old one dies."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from time import monotonic_ns
from typing import TYPE_CHECKING

import msgspec

from tensord._link.channel import BurstChannel, Channel, HungUpError, ZmqChannel
from tensord._link.connection import Connection
from tensord._link.polling import WINDOW_NS, Polling
from tensord._link.session import Handle, Session
from tensord_shm.errors import (
    BusyError,
    DeadlineExceededError,
    ProtocolError,
    RunCancelledError,
    StateLostError,
    WorkerLostError,
)
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control, runs
from tensord_shm.protocol.runs import REPLY, REQUEST
from tensord_shm.specs import Priority, Shape

if TYPE_CHECKING:
    from tensord._memory import Memory, Region
    from tensord._model import ModelHandle

NO_DEADLINE = 2**63
LONGEST_WAIT_MS = 500
"""Python misses a Ctrl-C that lands on another thread, or just before a wait, until that wait returns."""
_REPLY_BYTES = REPLY.size


class Runner:
    """Whoever holds `guard` may call anything. `cancel` is for other threads. Deadlines are monotonic ns."""

    def __init__(
        self, session: Session, model: ModelHandle, signature: int, priority: Priority, burst: bool
    ) -> None:
        self.guard = threading.Lock()
        self.cancelled = False
        self.attentive = False
        """For a run in the background: a cancel is heard at once, and the core is left to the caller."""
        self.pending = False
        """A record is out, and its reply is not in. After a timeout this outlasts the call."""
        self.claims: dict[Region, bool] = {}
        """The shared memory of that run, and whether the run writes it."""
        self.dropped = 0
        """Frames to report with the next run."""
        self._session = session
        self._model = model
        self._signature = signature
        self._priority = priority
        self._burst = burst
        self._bell = session.call(lambda _: Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)))
        self._polling = Polling()
        self._detached = False
        self._sequence = 0
        self._awaited = b""
        self._fresh_at = 0
        """The sequence number at which the model's state was last the initial one."""
        self._admitted: tuple[Shape, ...] = ()
        self._admitted_bytes = 0
        self._handle = Handle(session)
        self._connection, self._channel, self._token = session.call(self._create)

    def prepare(self, deadline: int) -> None:
        """Wait for an abandoned run, and find the worker's successor if it has died."""
        if self.pending:
            self._settle(deadline)
        if self._session.released:
            self._session.flush()
        if self._channel.hung_up(0) or self._detached or self._connection.closed:
            had_state = self._model.stateful and self._sequence > self._fresh_at
            self.attach(deadline)
            if had_state:
                raise StateLostError(
                    "the model's state was lost with its worker; it starts afresh with the next run"
                )

    def attach(self, deadline: int = NO_DEADLINE) -> None:
        """Become a new executor in the daemon, with the model in its initial state."""
        self._detached = True
        old = self._channel
        self._connection, self._channel, self._token = self._session.call(self._create, deadline / 1e9)
        self._detached = False
        self._fresh_at = self._sequence
        old.close()

    def reset_state(self, deadline: int) -> None:
        self._settle(deadline)
        self._fresh_at = self._sequence
        self.attach(deadline)

    def admit(self, shapes: tuple[Shape, ...], nbytes: int) -> None:
        """Have the daemon budget for inputs of these shapes, unless it has done so for larger ones."""

        def work(connection: Connection) -> None:
            if connection is self._connection and not self._detached:  # Otherwise `attach` will ask.
                connection.call(control.Resize(executor=self._handle.number, shapes=shapes), control.Done)

        if nbytes > self._admitted_bytes:
            self._session.call(work)
            self._admitted, self._admitted_bytes = shapes, nbytes

    def claim(self, wanted: list[tuple[Memory, bool]]) -> None:
        """Take memory for the coming run, to read or to write, unless that would race with a run in flight."""
        with self._session.claiming:
            claims: dict[Region, bool] = {}
            for memory, writes in wanted:
                region = memory._open()
                claims[region] = writes or claims.get(region, False)
                for other in memory._users - {self}:
                    theirs = other._claim_on(region)
                    if theirs is None:
                        memory._users.discard(other)
                    elif theirs or writes:
                        raise BusyError(
                            f"another executor's run in flight is {'writing' if theirs else 'reading'} this "
                            "run's memory; wait for it, or use other memory"
                        )
                memory._users.add(self)
            self.claims = claims

    def unclaim(self, wanted: list[tuple[Memory, bool]]) -> None:
        """Give the memory back, unless the run was abandoned and may still be using it."""
        if not self.pending:
            self.claims = {}
            for memory, _ in wanted:
                memory._users.discard(self)

    def exchange(self, kind: int, frames: int, body: bytes, deadline: int) -> bytes:
        """Send a record and return its reply, whose status is OK or TOO_SMALL."""
        if self.cancelled:
            raise RunCancelledError("the run was cancelled")
        self._sequence += 1
        header = REQUEST.pack(runs.VERSION, kind, frames, self.dropped, self._token, self._sequence, deadline)
        self._awaited = header[runs.IDENTITY]
        self.pending = True
        self.dropped = 0
        try:
            self._channel.send(header + body)
            if not self.attentive and self._polling.pays():
                sent = monotonic_ns()
                reply = self._await_reply(deadline, poll_until=sent + WINDOW_NS)
                self._polling.took(monotonic_ns() - sent)
            else:
                reply = self._await_reply(deadline)
        except BaseException:
            if self.pending:
                self._send_cancel()
            raise
        if reply[1] == runs.FAILED:
            raise _failure(reply[_REPLY_BYTES:]).error()
        return reply

    def settles_within(self, nanoseconds: int) -> bool:
        if self.pending:
            with contextlib.suppress(DeadlineExceededError, RunCancelledError, WorkerLostError):
                self._await_reply(monotonic_ns() + nanoseconds if nanoseconds else 0)
        return not self.pending

    def cancel(self) -> None:
        self.cancelled = True
        os.eventfd_write(self._bell.fileno(), 1)

    def close(self) -> None:
        """One whose abandoned run still holds shared memory lives on, in that memory's users, to see it end."""
        if not (self.pending and self.claims):
            self._channel.close()
            self._handle.release()
            self.claims = {}
            vars(self).pop("_model", None)

    def _settle(self, deadline: int) -> None:
        if self.pending:
            self._send_cancel()
            try:
                self._await_reply(deadline)
            except DeadlineExceededError:
                raise DeadlineExceededError(
                    "the timeout passed while an abandoned run was still going"
                ) from None
            except WorkerLostError:
                pass

    def _await_reply(self, deadline: int, *, poll_until: int = 0) -> bytes:
        receive = self._channel.receive
        while True:
            now = monotonic_ns()
            remaining = (deadline - now) // 1_000_000 + 1
            try:
                if now < poll_until:
                    os.sched_yield()  # The worker may be waiting for this very core.
                    reply = receive(0, True)
                else:
                    reply = receive(min(max(remaining, 0), LONGEST_WAIT_MS), self.attentive)
            except HungUpError:
                self.pending = False
                self._detached = True
                raise WorkerLostError(
                    "the worker died during the run; run again to use its successor. `tensord status` says why"
                ) from None
            if reply is not None:
                if len(reply) < _REPLY_BYTES or reply[0] != runs.VERSION:
                    raise ProtocolError("the worker's reply is malformed")
                if reply[runs.IDENTITY] == self._awaited:
                    self.pending = False
                    return reply
            elif self.cancelled:
                raise RunCancelledError("the run was cancelled")
            elif remaining <= 0:
                raise DeadlineExceededError("the run did not finish within its timeout")

    def _send_cancel(self) -> None:
        """The worker answers this if no run is in flight, so a reply is sure to come even if one was lost."""
        self._channel.send(REQUEST.pack(runs.VERSION, runs.CANCEL, 0, 0, self._token, self._sequence, 0))

    def _claim_on(self, region: Region) -> bool | None:
        """Whether a run in flight writes the region, or None if there is no such run. For another thread."""
        if region in self.claims and self.guard.acquire(blocking=False):
            try:
                if self.settles_within(0):
                    self.claims = {}
            finally:
                self.guard.release()
        return self.claims.get(region)

    def _create(self, connection: Connection) -> tuple[Connection, Channel, bytes]:
        session, handle = self._session, self._handle
        for reference in session.memories.valuerefs():
            if memory := reference():
                memory.restore(connection)
        self._model.restore(connection)
        if handle.known_to is connection:
            connection.send(0, control.Release(handle=handle.number))
        handle.known_to = None
        request = control.CreateExecutor(
            executor=handle.number,
            model=self._model.number,
            signature=self._signature,
            priority=self._priority,
            burst=self._burst,
        )
        attached, ends = connection.call(request, control.Attached, restoring=handle.number)
        handle.known_to = connection
        if self._admitted:
            connection.deadline = math.inf  # This is quick, and giving up now would waste the rest.
            connection.call(control.Resize(executor=handle.number, shapes=self._admitted), control.Done)
        channel = (
            BurstChannel(ends[1], ends[0], self._bell)
            if self._burst
            else ZmqChannel(session.runtime_dir / attached.endpoint, ends[0], self._bell)
        )
        return connection, channel, bytes.fromhex(attached.token)


def _failure(body: bytes) -> control.Failure:
    try:
        return msgspec.json.decode(body, type=control.Failure)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ProtocolError("the worker's reply is malformed") from None
