"""The public face of a run: checks what the caller gives, and hands it to the executor's core."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from concurrent.futures import InvalidStateError as FutureStateError
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord import _memory, _preprocess
from tensord._calls import Call, RunCall
from tensord._link.model_handle import ModelHandle
from tensord._link.session import DaemonSession
from tensord._memory import Frame, Memory, whole_number
from tensord._owner import Closeable
from tensord._ports import Key, Port, as_tensor, find, ports_of
from tensord._preprocess import Filter, PerChannel
from tensord._result import Answers, RunOutputs
from tensord._runs.buffers import PortBuffer, check_room
from tensord._runs.core import ExecutorCore
from tensord._runs.registration import ModelState, Registration
from tensord_shm.errors import InvalidArgumentError, InvalidStateError
from tensord_shm.specs import DYNAMIC, ChannelOrder, Cost, Fit, Priority, Shape, image_sides

DEFAULT_TIMEOUT = 60.0
_EXPIRY_NOTICE_SECONDS = 0.005
"""How long the worker may take to say that it has dropped a run whose deadline has passed."""


class Executor(Closeable, Answers):
    """Runs a model on shared memory. Any thread may use it, for one run at a time."""

    def __init__(
        self,
        session: DaemonSession,
        model: ModelHandle,
        signature: int,
        priority: Priority,
        burst: bool,
        call: Call,
        caller: str = "",
        state: ModelState | None = None,
    ) -> None:
        if priority not in get_args(Priority):
            raise InvalidArgumentError(f"priority is 'low', 'medium' or 'high', not {priority!r}")
        ports = model.compiled.signatures[signature]
        self.inputs: tuple[Port, ...] = ports_of(ports.inputs)
        self.outputs: tuple[Port, ...] = ports_of(ports.outputs)
        self.optional_inputs: tuple[Port, ...] = ports_of(ports.optional_inputs, len(ports.inputs))
        """Inputs with a default. Their indices follow those of `inputs`."""
        self._optional_specs = ports.optional_inputs
        self._optional_places = {
            key: place for place, port in enumerate(self.optional_inputs) for key in (port.name, port.index)
        }
        self._session = session
        self._meaning = model.meanings[signature]
        self._input_names = [port.name for port in ports.inputs]
        self._output_names = [port.name for port in ports.outputs]
        registration = Registration(session, model, signature, state or ModelState(), priority, burst, caller)
        self._core = ExecutorCore(session, registration, call)
        session.adopt(self)

    def get_input(self, key: Key = None) -> NDArray[Any]:
        """The input's shared memory, to write into."""
        return self._input(key)[1].view()

    def get_output(self, key: Key = None) -> NDArray[Any]:
        """The output's shared memory. The next run overwrites it."""
        _, buffer = self._output(key)
        if not self._core.tensors.has_run:
            raise InvalidStateError(
                "there is no output: the executor has not run, is running, or its last run failed"
            )
        return buffer.view()

    def set_input(self, key: Key, array: ArrayLike | None) -> None:
        """Copy an array into the executor's own memory. A dynamic input takes the array's shape.

        An optional input keeps the value until it is set again, and None gives it back its default.
        """
        self._set_input(key, array, Call())

    def set_output(self, key: Key, array: NDArray[Any] | None) -> None:
        """Copy the output into this array after each run, or with None stop doing so."""
        index, buffer = self._output(key)
        spec = buffer.spec
        if array is not None and not (
            isinstance(array, np.ndarray) and array.flags.writeable and array.dtype == spec.dtype
            and (spec.dynamic or array.shape == spec.shape)
        ):  # fmt: skip
            raise InvalidArgumentError(
                f"output {spec.name!r} needs a writable {spec.dtype} array of shape {spec.shape}"
            )
        self._core.take_turn(Call(), self._core.change_output, index, {"destination": array})

    def allocate_input_memory(self, key: Key, length: int | None = None) -> Memory:
        """Memory for an input, by default of its present size. Bind it with `set_input_with_memory`."""
        return self._allocate("input", self._input(key)[1], length)

    def allocate_output_memory(self, key: Key, length: int | None = None) -> Memory:
        """Memory for an output, by default of its present size. Bind it with `set_output_with_memory`."""
        return self._allocate("output", self._output(key)[1], length)

    def set_input_with_memory(self, key: Key, memory: Memory, shape: Sequence[int] | None = None) -> None:
        """Read the input from this memory from now on."""
        index, buffer = self._input(key)
        self._check_ours(memory, Memory)
        tensor_shape = buffer.shape if shape is None else _as_shape(shape)
        call = Call()
        self._core.take_turn(call, self._core.bind_input, index, tensor_shape, memory, call)

    def set_output_with_memory(self, key: Key, memory: Memory) -> None:
        """Write the output to this memory from now on."""
        index, buffer = self._output(key)
        spec = buffer.spec
        self._check_ours(memory, Memory)
        if not memory.array.flags.writeable:
            raise InvalidArgumentError(f"output {spec.name!r} cannot go to read-only memory")
        if not spec.dynamic:
            check_room("output", spec, spec.shape, memory.nbytes)
        self._core.take_turn(Call(), self._core.change_output, index, {"given": memory})

    def set_input_frame(
        self,
        frame: Frame,
        key: Key = None,
        *,
        crop: Sequence[int] | None = None,
        fit: Fit | None = None,
        filter: Filter = "bilinear",
        mean: PerChannel | None = None,
        scale: PerChannel | None = None,
        channel_order: ChannelOrder | None = None,
        pad: int | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        """Have each run fill the input from this frame, as it is then: cropped, resized, converted, normalised."""
        metadata, size_input = self._model.compiled.metadata, self._meaning.head.size_input
        index, buffer = self._input(1 - size_input if key is None and size_input is not None else key)
        self._check_ours(frame, Frame)
        tensor_shape = _frame_shape(buffer, metadata.input_shape) if shape is None else _as_shape(shape)
        conversion = _preprocess.plan(
            *(frame._layout, buffer.spec, tensor_shape, metadata),
            crop=crop, fit=fit, filter=filter, mean=mean, scale=scale, channel_order=channel_order, pad=pad,
        )  # fmt: skip
        call = Call()
        self._core.take_turn(call, self._core.bind_frame, index, tensor_shape, (frame, conversion), call)
        if size_input is not None:
            self.set_input(size_input, np.array([image_sides(tensor_shape)], self.inputs[size_input].dtype))

    def run(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Run once. The timeout, in seconds, covers waiting, queueing and running."""
        self._core.run_in_turn(RunCall(timeout))

    def submit(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> Future[None]:
        """Start a run and return at once. Cancelling the future cancels the run."""
        run, runner = RunCall(timeout), self._core.runner
        future: Future[None] = Future()

        def report(error: BaseException | None) -> None:
            with contextlib.suppress(FutureStateError):
                future.set_exception(error) if error else future.set_result(None)
            if future.cancelled():
                future.set_running_or_notify_cancel()  # Wakes concurrent.futures.wait.

        future.add_done_callback(lambda done: runner.cancel(run) if done.cancelled() else None)
        try:
            self._core.start(run, report)
            return future
        except BaseException:
            runner.cancel(run)  # Nobody will get the future.
            raise

    async def run_async(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """`run` for asyncio. Cancelling the task cancels the run."""
        import asyncio  # Only for those who use it: with OpenSSL it takes several megabytes.

        future = self.submit(timeout=timeout)
        try:
            await asyncio.wrap_future(future)
        finally:
            future.cancel()

    def cancel(self) -> None:
        """From another thread: the run in flight raises RunCancelledError, and is dropped if it still waits."""
        runner = self._core.runner
        if not self._session.forked:
            runner.cancel(*(call for call in runner.turns.line[:] if call.is_run))

    def reset_state(self) -> None:
        """Put a model with state back to how it began, also for the executors that share this one's."""
        call = Call(DEFAULT_TIMEOUT)
        self._core.take_turn(call, self._core.reset_state, call)

    @property
    def has_run(self) -> bool:
        """Whether the outputs hold the result of a run."""
        return self._core.tensors.has_run

    @property
    def flops(self) -> int:
        """Of one run at the present input shapes, two for each multiply-add."""
        return self._cost().flops

    @property
    def memory_usage(self) -> int:
        """Bytes of weights, working memory and tensors, at the present input shapes."""
        return self._cost().working_bytes + self._model.compiled.weight_bytes + self._core.tensors.nbytes

    def close(self) -> None:
        """Cancel any run. Arrays that were handed out stay valid."""
        if not self._session.forked:
            self._core.close()

    @property
    def _model(self) -> ModelHandle:
        return self._core.registration.model

    def _cost(self) -> Cost:
        shapes = self._core.tensors.input_shapes
        self._core.check_open()
        return self._model.cost(self._core.registration.signature, shapes)

    def _optional_place(self, key: Key) -> int | None:
        return self._optional_places.get(key) if isinstance(key, str | int) else None

    def _set_input(self, key: Key, array: ArrayLike | None, call: Call) -> None:
        if self._optional_places and (place := self._optional_place(key)) is not None:
            spec = self._optional_specs[place]
            value = None if array is None else as_tensor(spec, array)
            self._core.take_turn(call, self._core.copy_optional_input, place, spec, value, call)
            return
        index, buffer = self._input(key)
        self._core.take_turn(call, self._core.copy_input, index, as_tensor(buffer.spec, array), call)

    def _run_on_copies(self, arrays: Mapping[int, ArrayLike], started: int) -> list[NDArray[Any]]:
        """For `CompiledModel.__call__`. The patience with an absent daemon counts from when that `started`."""
        change, run = Call(), RunCall(DEFAULT_TIMEOUT)
        change.started = run.started = started
        for place in list(self._core.tensors.optional_inputs):
            if len(self.inputs) + place not in arrays:
                self._set_input(len(self.inputs) + place, None, change)
        for index, array in arrays.items():
            self._set_input(index, array, change)
        self._core.run_in_turn(run)
        return [np.array(self.get_output(index)) for index in range(len(self.outputs))]

    def _is_stuck(self) -> bool:
        """Whether the run that timed out is really still going, and was not merely dropped from the queue."""
        return not self._core.take_turn(Call(), self._core.runner.settles_within, _EXPIRY_NOTICE_SECONDS)

    def _allocate(self, side: str, buffer: PortBuffer, length: int | None) -> Memory:
        if length is None:
            length = max(buffer.nbytes, 1)
        elif not buffer.spec.dynamic:
            check_room(side, buffer.spec, buffer.spec.shape, whole_number("length", length))
        return _memory.allocate(self._session, length)

    def _evidence(self) -> RunOutputs:
        tensors = self._core.tensors
        outputs = [self.get_output(index) for index in range(len(tensors.outputs))]
        picture = tensors.picture()
        self._core.check_open()
        return RunOutputs(outputs, self._meaning, *picture)

    def _input(self, key: Key) -> tuple[int, PortBuffer]:
        buffers = (
            self._core.tensors.inputs
        )  # Taken before the check, since another thread's `close` drops them.
        self._core.check_open()
        if self._optional_places and self._optional_place(key) is not None:
            raise InvalidArgumentError(f"input {key!r} has a default, and only set_input replaces that")
        index = find(self._input_names, key, "input")
        return index, buffers[index]

    def _output(self, key: Key) -> tuple[int, PortBuffer]:
        buffers = self._core.tensors.outputs
        self._core.check_open()
        index = find(self._output_names, key, "output")
        return index, buffers[index]

    def _check_ours(self, value: Memory | Frame, kind: type) -> None:
        if not isinstance(value, kind):
            maker = f"runtime.allocate_{kind.__name__.lower()}(...)"
            raise InvalidArgumentError(
                f"expected a tensord.{kind.__name__}, not {type(value).__name__}; copy it into {maker}.array"
            )
        memory = value._open() if isinstance(value, Frame) else value
        memory._open()
        if memory._session is not self._session:
            raise InvalidArgumentError(f"this {kind.__name__} belongs to another Runtime")


def share_state(executor: Executor, model: ModelHandle) -> ModelState:
    """For `state_of`: the executor's state, for another executor of this model."""
    if not isinstance(executor, Executor):
        raise InvalidArgumentError(f"state_of takes an Executor, not {type(executor).__name__}")
    executor._core.check_open()
    if executor._model is not model:
        raise InvalidArgumentError("state_of takes an executor that was created from this same model")
    state = executor._core.registration.state
    state.is_shared = True
    return state


def run_in_background(executor: Executor, timeout: float | None) -> None:
    """For a stream's own thread. Like `submit` it never polls, which leaves the core and the GIL to the application."""
    executor._core.run_in_turn(RunCall(timeout), in_background=True)


def report_dropped(executor: Executor, frames: int) -> None:
    """For streams and `tensord run`: the next run tells the daemon's status of frames that were never sent."""
    executor._core.take_turn(Call(), executor._core.report_dropped, frames)


def _frame_shape(buffer: PortBuffer, customary: Shape | None) -> Shape:
    """An input that nobody has resized takes the shape that the model was made for."""
    untouched = buffer.spec.dynamic and buffer.shape == buffer.spec.default_shape
    if not (untouched and customary):
        return buffer.shape
    if DYNAMIC not in customary:
        return customary
    if len(buffer.shape) == len(customary) and 1 in image_sides(buffer.shape):
        raise InvalidArgumentError(
            f"input {buffer.spec.name!r} takes pictures of any size, as {customary}; choose one with the keyword "
            f"shape, or with shapes in compile or in the model's configuration"
        )
    return buffer.shape


def _as_shape(shape: Sequence[int]) -> Shape:
    if not isinstance(shape, Sequence | np.ndarray):
        raise InvalidArgumentError(f"a shape is a sequence of sizes, not {shape!r}")
    return tuple(whole_number("a size in a shape", size) for size in shape)
