"""An executor's side of the run protocol: one record out, and its reply back.

It knows nothing of models or memory, so it can outlive its executor to see an abandoned run end.
"""

import contextlib
from time import monotonic_ns

import msgspec

from tensord._calls import LONGEST_SLEEP_MS, Call, CallQueue
from tensord._runs.channel import HungUpError
from tensord._runs.polling import WINDOW_NS, Polling
from tensord._runs.registration import Attachment
from tensord._runs.state import IN_FLIGHT, TRANSITIONS, State
from tensord_shm.errors import (
    BusyError,
    DeadlineExceededError,
    ProtocolError,
    RunCancelledError,
    WorkerLostError,
)
from tensord_shm.protocol import control, runs
from tensord_shm.protocol.runs import REPLY, REQUEST

_REPLY_BYTES = REPLY.size
_LONGEST_WAIT_FOR_A_TURN = 10 * 10**9


class _ExecutorTurns(CallQueue):
    """A call is refused behind a run. It waits behind anything else, and behind a run that is on its way out."""

    def _waits_for(self, first: Call, call: Call) -> bool:
        call.check_cancelled()
        behind_a_run = first.is_run and first.has_turn and not first.cancelled
        if behind_a_run or monotonic_ns() >= min(call.deadline, call.started + _LONGEST_WAIT_FOR_A_TURN):
            raise BusyError("the executor has a run in flight; wait for it, or create another executor")
        return True


class Runner:
    """Any thread may call `cancel` and `is_in_use_by`. The rest is for the call that has the turn."""

    def __init__(self, attachment: Attachment) -> None:
        self.turns = _ExecutorTurns()
        self.state: State = "detached"
        self.sequence = 0
        """Of the latest record."""
        self.dropped = 0
        """Frames to report with the next record."""
        self._sender: Call | None = None
        """The call that sent the latest record."""
        self._awaited = b""
        self._polling = Polling()
        self._retired = False
        self.attach(attachment)

    def attach(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._channel = attachment.channel
        self.state = TRANSITIONS[self.state]["attach"]

    def detach(self) -> None:
        """Close the channel, so that nothing is sent twice, and free the executor in the daemon."""
        self.state = TRANSITIONS[self.state]["detach"]
        self._attachment.close()

    def is_ready(self) -> bool:
        """Whether a record can go out now, to a worker that is alive."""
        return (
            self.state == "idle" and not self._attachment.connection.closed and not self._channel.hung_up(0)
        )

    def exchange(self, call: Call, kind: int, frames: int, body: bytes, in_background: bool) -> bytes:
        """Send a record and return its reply, whose status is OK or TOO_SMALL.

        In the background a cancel is heard at once, and there is no polling, which leaves the core to the caller.
        """
        if call.cancelled:
            call.check_cancelled()
        self.sequence += 1
        header = REQUEST.pack(
            runs.VERSION, kind, frames, self.dropped, self._attachment.token, self.sequence, call.deadline
        )
        self._awaited = header[runs.IDENTITY]
        self._sender = call
        self.dropped = 0
        try:
            self.state = TRANSITIONS[self.state]["send"]
            self._channel.send(header + body)
            if not in_background and self._polling.pays():
                sent = monotonic_ns()
                early = self._channel.poll_until(min(sent + WINDOW_NS, call.deadline))
                reply = early if early and self._take(early) else self._await_reply(call, False)
                self._polling.took(monotonic_ns() - sent)
            else:
                reply = self._await_reply(call, in_background)
        except BaseException:
            self._give_up()
            raise
        if reply[1] == runs.FAILED:
            raise _failure(reply[_REPLY_BYTES:]).error()
        return reply

    def settle(self, call: Call) -> None:
        """Wait until an abandoned run is over."""
        if not self._give_up():
            return
        try:
            self.state = TRANSITIONS[self.state]["take_up"]
            self._await_reply(call, True)
        except DeadlineExceededError:
            raise DeadlineExceededError("the timeout passed while an abandoned run was still going") from None
        except WorkerLostError:
            pass
        finally:
            self._give_up()

    def settles_within(self, seconds: float) -> bool:
        with contextlib.suppress(DeadlineExceededError):
            self.settle(Call(seconds))
        return self.state not in IN_FLIGHT

    def retire(self, *, watched: bool) -> None:
        """The executor is closed. If others watch its abandoned run, it stays attached to tell them of the end."""
        self._retired = True
        if not self._give_up() or not watched:
            self.detach()

    def cancel(self, *calls: Call) -> None:
        for call in calls:
            call.cancelled = True
        self._channel.ring()

    def is_in_use_by(self, run: Call) -> bool:
        """Whether this run, or the worker on its behalf, may still touch the run's memory."""
        if run in self.turns.line:
            return True
        if self._sender is run and self.state in IN_FLIGHT:
            with contextlib.suppress(BusyError, RunCancelledError):
                self.turns.take(Call(0), self._catch_up)
        return self._sender is run and self.state in IN_FLIGHT

    def _catch_up(self) -> None:
        if self.settles_within(0) and self._retired:
            self.detach()

    def _give_up(self) -> bool:
        """Abandon the record that is out, if there is one, and ask the worker to drop it.

        The worker answers a cancel if no run is in flight. So a reply is sure to come, even if an interrupt has
        kept the record from being sent, or has thrown the first reply away.
        """
        if self.state == "running":
            self.state = TRANSITIONS[self.state]["give_up"]
        if self.state != "abandoned":
            return False
        token = self._attachment.token
        self._channel.send(REQUEST.pack(runs.VERSION, runs.CANCEL, 0, 0, token, self.sequence, 0))
        return True

    def _await_reply(self, call: Call, attentive: bool) -> bytes:
        while True:
            remaining = (call.deadline - monotonic_ns()) // 1_000_000 + 1
            try:
                reply = self._channel.receive(min(max(remaining, 0), LONGEST_SLEEP_MS), attentive)
            except HungUpError:
                self.detach()
                raise WorkerLostError(
                    "the worker died during the run; run again to use its successor. `tensord status` says why"
                ) from None
            if reply is None:
                call.check_cancelled()
                if remaining <= 0:
                    raise DeadlineExceededError("the run did not finish within its timeout")
            elif self._take(reply):
                return reply

    def _take(self, reply: bytes) -> bool:
        """Whether it answers the record that is out, and not an earlier one. If so, that run is over."""
        if len(reply) < _REPLY_BYTES or reply[0] != runs.VERSION:
            raise ProtocolError("the worker's reply is malformed")
        if reply[runs.IDENTITY] != self._awaited:
            return False
        self.state = TRANSITIONS[self.state]["reply"]
        return True


def _failure(body: bytes) -> control.Failure:
    try:
        return msgspec.json.decode(body, type=control.Failure)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ProtocolError("the worker's reply is malformed") from None
