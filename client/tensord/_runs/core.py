"""What an executor owns, and the steps of a run."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace
from numpy.typing import NDArray
from typing_extensions import TypeVarTuple, Unpack

from tensord._calls import Call, RunCall
from tensord._claims import Claims, claim_all
from tensord._link.session import DaemonSession
from tensord._memory import Frame, Memory
from tensord._preprocess import Conversion
from tensord._runs.background import Background
from tensord._runs.buffers import OwnMemory, PortBuffer, allocate_buffers, check_room
from tensord._runs.registration import Registration
from tensord._runs.runner import Runner
from tensord._runs.state import IN_FLIGHT
from tensord._runs.tensors import ExecutorTensors
from tensord_shm.errors import (
    BusyError,
    Error,
    InvalidStateError,
    ProtocolError,
    RunCancelledError,
    StateLostError,
)
from tensord_shm.protocol import runs
from tensord_shm.specs import PortSpec, Shape

_REPLY_BYTES = runs.REPLY.size


_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")


class ExecutorCore:
    """Any thread may call `take_turn`, `run_in_turn`, `start` and `close`. The other methods are work for a turn."""

    def __init__(self, session: DaemonSession, registration: Registration, call: Call) -> None:
        compiled = registration.model.compiled
        self.registration = registration
        self.tensors = ExecutorTensors(
            *allocate_buffers(session, compiled.signatures[registration.signature], call)
        )
        self.runner = Runner(registration.attach(call))
        self.closed = False
        self._session = session
        self._background = Background()
        self._claimed: Mapping[Claims, bool] = {}
        """The application's memory that the latest run may still be using."""
        self._optional_memory: dict[int, OwnMemory] = {}
        """It outlasts a return to the default, since calls with and without the input may alternate."""
        self._stateful = compiled.stateful
        self._fresh_at = 0
        """The runner's sequence number when the model's state was last the initial one."""
        self._state_lost = False
        """And the application has yet to be told."""

    def check_open(self) -> None:
        if self.closed or self._session.why_closed:
            raise InvalidStateError(self._session.why_closed or "the executor is closed")

    def take_turn(
        self, call: Call, work: Callable[[Unpack[_Arguments]], _T], *arguments: Unpack[_Arguments]
    ) -> _T:
        self.check_open()  # In a forked child the line may never move.
        try:
            return self.runner.turns.take(call, self._unless_closed, work, arguments)
        finally:
            if self.closed:
                self._release_unless_in_use()

    def run_in_turn(self, run: RunCall, in_background: bool = False) -> None:
        """`take_turn` for `run`, spelt out as in `CallQueue.take`: the layers between would cost microseconds a run."""
        turns = self.runner.turns
        try:
            try:
                if self._session.why_closed:
                    self.check_open()
                turns.enter(run)
                if self.closed:
                    self.check_open()
                self.run(run, in_background)
            finally:
                self._end_turn(run)
        except BaseException:
            self._end_turn(run)
            raise

    def start(self, run: RunCall, report: Callable[[BaseException | None], None]) -> None:
        """Take the turn, and hand it to a thread that makes the run and then reports how it ended."""
        leaver: dict[
            RunCall, str
        ] = {}  # Who ends the turn: that thread, unless this one fails before it has begun.

        def in_background() -> None:
            if leaver.setdefault(run, "background") != "background":
                return
            failure = None
            try:
                self.run(run, in_background=True)
            except BaseException as error:
                failure = error
            self._end_turn(run)
            report(failure)

        def take_back() -> None:
            self.runner.cancel(run)
            if leaver.setdefault(run, "caller") == "caller":
                self._end_turn(run)

        self.check_open()
        try:
            try:
                self.runner.turns.enter(run)
                self.check_open()
                self.tensors.has_run = False
                self._background.start(in_background)
            except Error:
                take_back()
                raise
        except BaseException:
            take_back()  # Once more after an error, since an interrupt may have cut the first attempt short.
            raise

    def close(self) -> None:
        """It never waits, since a signal handler may have interrupted the very call that has the turn."""
        self.closed = True
        self.runner.cancel(*self.runner.turns.line)
        self._release_unless_in_use()

    def copy_input(self, index: int, array: NDArray[Any], call: Call) -> None:
        buffer = self.tensors.inputs[index]
        if buffer.given or buffer.frame or buffer.shape != array.shape:
            buffer = self._moved_input(index, array.shape, call)
        buffer.view()[...] = array
        self.tensors.set_input(index, buffer)

    def copy_optional_input(self, index: int, spec: PortSpec, array: NDArray[Any] | None, call: Call) -> None:
        """None goes back to the model's own value."""
        if array is None:
            self.tensors.set_optional_input(index, None)
            return
        spec.check_shape(array.shape)
        own = self._optional_memory.get(index)
        if own is None or own.nbytes < array.nbytes:
            own = self._optional_memory[index] = OwnMemory.allocate(self._session, array.nbytes, call)
        buffer = PortBuffer(spec, array.shape, own)
        buffer.view()[...] = array
        self.tensors.set_optional_input(index, buffer)

    def bind_input(self, index: int, shape: Shape, memory: Memory, call: Call) -> None:
        self.tensors.set_input(index, self._moved_input(index, shape, call, given=memory))

    def bind_frame(self, index: int, shape: Shape, frame: tuple[Frame, Conversion], call: Call) -> None:
        self.tensors.set_input(index, self._moved_input(index, shape, call, frame=frame))

    def change_output(self, index: int, changes: dict[str, Any]) -> None:
        self.tensors.set_output(index, replace(self.tensors.outputs[index], **changes))

    def run(self, call: Call, in_background: bool = False) -> None:
        tensors, runner = self.tensors, self.runner
        tensors.has_run = False
        if self._state_lost or not runner.is_ready():
            self._recover(call)
        if tensors.plain_entries is None:
            tensors.review()
        if entries := tensors.plain_entries:
            reply = runner.exchange(call, runs.RUN, 0, entries, in_background)
            if reply[1] != runs.OK or reply[_REPLY_BYTES:] != tensors.output_shapes:
                self._complete(reply, call, in_background)
        else:
            self._run_on_given_memory(call, in_background)
        tensors.has_run = True

    def reset_state(self, call: Call) -> None:
        """A new executor in the daemon has the initial state."""
        if self._stateful:
            self._settle(call)
            self.runner.detach()
            self.registration.resets_state = True
            self._fresh_at, self._state_lost = self.runner.sequence, False
            self._attach(call)

    def report_dropped(self, frames: int) -> None:
        self.runner.dropped = min(self.runner.dropped + frames, 2**32 - 1)

    def _unless_closed(self, work: Callable[..., _T], arguments: tuple[Any, ...]) -> _T:
        if self.closed:
            self.check_open()
        return work(*arguments)

    def _end_turn(self, run: RunCall) -> None:
        self.runner.turns.leave(run)
        if self.closed:
            self._release_unless_in_use()

    def _release_unless_in_use(self) -> None:
        """Every call that ends on a closed executor comes here, so the last of them gets the turn."""
        with contextlib.suppress(BusyError, RunCancelledError):
            self.runner.turns.take(Call(0), self._release)

    def _release(self) -> None:
        """The garbage collector would do all this too, but not while a traceback refers to the executor."""
        self.runner.retire(watched=bool(self._claimed))
        self._drop_claims()
        self.tensors.release()
        self._optional_memory = {}
        self.registration.release()
        self._background = Background()

    def _moved_input(
        self,
        index: int,
        shape: Shape,
        call: Call,
        *,
        given: Memory | None = None,
        frame: tuple[Frame, Conversion] | None = None,
    ) -> PortBuffer:
        """The input as it will be with this shape and source. The daemon has agreed, and the memory is there."""
        inputs = self.tensors.inputs
        old = inputs[index]
        spec, own = old.spec, old.own
        if shape != old.shape:
            spec.check_shape(shape)
        if given:
            check_room("input", spec, shape, given.nbytes)
        if shape != old.shape:
            shapes = tuple(shape if other is old else other.shape for other in inputs)
            nbytes = sum(other.spec.nbytes(size) for other, size in zip(inputs, shapes, strict=True))
            self.registration.admit(shapes, nbytes, call)
        needed = 0 if given else spec.nbytes(shape)
        # An abandoned run may yet convert its frame into this memory, over what the caller is about to write.
        endangered = old.frame and not frame and self.runner.state in IN_FLIGHT
        if endangered or needed > own.nbytes:
            own = own.successor(self._session, needed, call)
        return PortBuffer(spec, shape, own, given, frame)

    def _recover(self, call: Call) -> None:
        """Wait for an abandoned run, and find the worker's successor if it has died."""
        runner = self.runner
        self._settle(call)
        if not runner.is_ready():
            may_have_changed = runner.sequence != self._fresh_at or self.registration.state.is_shared
            self._state_lost |= self._stateful and may_have_changed and not self.registration.resets_state
            self._fresh_at = runner.sequence
            self._attach(call)
        if self._state_lost:
            self._state_lost = False
            raise StateLostError(
                "the model's state was lost with its worker; it starts afresh with the next run"
            )

    def _settle(self, call: Call) -> None:
        self.runner.settle(call)
        self._drop_claims()

    def _attach(self, call: Call) -> None:
        while (
            not self.runner.is_ready()
        ):  # One that was made for an earlier call may have lost its worker since.
            self.runner.detach()
            self.runner.attach(self.registration.attach(call))

    def _run_on_given_memory(self, call: Call, in_background: bool) -> None:
        tensors, runner = self.tensors, self.runner
        wanted = self._claimed = tensors.wanted_claims()
        try:
            self._session.claiming.hold(claim_all, wanted, runner, partial(runner.is_in_use_by, call))
            frames = tensors.stage_inputs()
            body = b"".join(frames) + tensors.entries()
            reply = runner.exchange(call, runs.RUN, len(frames), body, in_background)
            self._complete(reply, call, in_background)
            tensors.deliver_outputs()
        finally:
            self._drop_claims()

    def _drop_claims(self) -> None:
        """An abandoned run keeps them."""
        if self.runner.state not in IN_FLIGHT:
            for claims in self._claimed:
                claims.remove(self.runner)
            self._claimed = {}

    def _complete(self, reply: bytes, call: Call, in_background: bool) -> None:
        """Take the outputs' shapes, and fetch the outputs again if they had outgrown their memory."""
        tensors = self.tensors
        tensors.take_output_shapes(reply[_REPLY_BYTES:])
        if reply[1] != runs.TOO_SMALL:
            return
        for index, buffer in enumerate(tensors.outputs):
            if buffer.given:
                check_room("output", buffer.spec, buffer.shape, buffer.given.nbytes)
            elif buffer.nbytes > buffer.own.nbytes:
                self.change_output(index, {"own": buffer.own.successor(self._session, buffer.nbytes, call)})
        reply = self.runner.exchange(call, runs.COLLECT, 0, tensors.entries(), in_background)
        if reply[1] != runs.OK:
            raise ProtocolError("the worker asked twice for larger outputs")
