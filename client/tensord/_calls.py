"""One call by the application, and how the calls of several threads take turns.

A KeyboardInterrupt can be raised between any two instructions of the main thread. A lock that is taken in one
instruction and given back in another can therefore stay taken for ever, and so can a `threading.Condition`. The
client uses neither. A call stands in a line instead, and leaving a line is safe to repeat, so `CallQueue.take` leaves
it once more if anything at all was raised.
"""

import contextlib
from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import get_ident
from time import monotonic_ns
from typing import TypeVar

from typing_extensions import TypeVarTuple, Unpack

from tensord_shm.errors import InvalidArgumentError, RunCancelledError

NEVER = 2**63
"""As a deadline. Times are nanoseconds of the monotonic clock, as on the wire."""
GLANCE_SECONDS = 0.02
"""How long a waiting call sleeps before it looks again whether it should give up."""
LONGEST_SLEEP_MS = 500
"""Python misses a Ctrl-C that lands on another thread, or just before a sleep, until that sleep returns."""

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")


class Call:
    """When a call began, when it must end, and whether it was cancelled. All its waits go by these."""

    is_run = False
    cancelled = False
    has_turn = False
    thread = 0
    """Set only where a line asks for it."""
    bell: "SimpleQueue[None] | None" = None
    """Wakes it while it waits in a line."""

    def __init__(self, timeout: float | None = None) -> None:
        self.started = now = monotonic_ns()
        try:
            if timeout is None or timeout >= 1e9:
                self.deadline = NEVER
                return
            if timeout >= 0:
                self.deadline = now + int(timeout * 1e9)
                return
        except TypeError:
            pass
        raise InvalidArgumentError(
            f"timeout is a number of seconds from 0, or None for no limit, not {timeout!r}"
        )

    def check_cancelled(self) -> None:
        if self.cancelled:
            raise RunCancelledError("the run was cancelled")


class RunCall(Call):
    """A call that runs a model."""

    is_run = True


class CallQueue:
    """Lets one call in at a time, in the order in which they came."""

    def __init__(self) -> None:
        self.line: list[Call] = []
        """The first has the turn. Each change of a list is atomic."""

    def take(
        self, call: Call, work: Callable[[Unpack[_Arguments]], _T], *arguments: Unpack[_Arguments]
    ) -> _T:
        """Do the work in the call's turn."""
        try:
            try:
                self.enter(call)
                return work(*arguments)
            finally:
                self.leave(call)
        except BaseException:
            self.leave(call)  # The exception may have come from the middle of the first attempt.
            raise

    def enter(self, call: Call) -> None:
        """Wait for the turn. The call has to `leave` even if this raises."""
        line = self.line
        line.append(call)
        while (first := line[0]) is not call and self._waits_for(first, call):
            if call.bell is None:
                call.bell = SimpleQueue()  # And look once more, since `first` may have left without ringing.
            else:
                sleep_on(call.bell, GLANCE_SECONDS)
        call.has_turn = True

    def leave(self, call: Call) -> None:
        line = self.line
        if call in line:
            line.remove(call)
        if line and (first := line[:1]) and (bell := first[0].bell):  # The line can empty at any moment.
            bell.put(None)

    def _waits_for(self, first: Call, call: Call) -> bool:
        """Whether `call` goes on waiting behind `first`. It may raise to turn the call away."""
        return True


class Mutex(CallQueue):
    """For work that never waits. A signal handler that interrupts such work on its own thread is let in."""

    def hold(self, work: Callable[[Unpack[_Arguments]], _T], *arguments: Unpack[_Arguments]) -> _T:
        call = Call()
        call.thread = get_ident()
        return self.take(call, work, *arguments)

    def _waits_for(self, first: Call, call: Call) -> bool:
        return first.thread != call.thread


class Monitor(Mutex):
    """A mutex whose holders can wait for each other's changes."""

    def __init__(self) -> None:
        super().__init__()
        self._sleepers: set[SimpleQueue[None]] = set()

    def change(self, work: Callable[[Unpack[_Arguments]], _T], *arguments: Unpack[_Arguments]) -> _T:
        """`hold`, and have all who wait look again."""

        def wake_and_work() -> _T:
            # They cannot look before the work is done, and waking them first means that no interrupt skips it.
            for bell in list(self._sleepers):
                bell.put(None)
            return work(*arguments)

        return self.hold(wake_and_work)

    def wait_for(self, look: Callable[[], _T | None], deadline: int = NEVER) -> _T | None:
        """The first thing other than None that `look` finds, in a turn of its own. None after the deadline."""
        bell: SimpleQueue[None] = SimpleQueue()
        try:
            self._sleepers.add(bell)
            while (found := self.hold(look)) is None and (left := deadline - monotonic_ns()) > 0:
                sleep_on(bell, min(left / 1e9, LONGEST_SLEEP_MS / 1e3))
            return found
        finally:
            self._sleepers.discard(bell)


def sleep_on(bell: "SimpleQueue[None]", seconds: float) -> None:
    with contextlib.suppress(Empty):
        bell.get(timeout=seconds)
