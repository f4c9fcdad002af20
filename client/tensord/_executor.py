"""The public face of a run: checks what the caller gives, and lets one thread in at a time."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures import InvalidStateError as FutureStateError
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord import _memory, _preprocess
from tensord._link.background import Background
from tensord._link.runner import NO_DEADLINE, Runner
from tensord._link.session import Session
from tensord._memory import Frame, Memory, whole_number
from tensord._owner import Owner
from tensord._ports import Binding, Key, Port, as_tensor, bind_defaults, find, ports_of
from tensord._preprocess import ChannelOrder, Filter, Fit, PerChannel
from tensord._result import Answers, Evidence
from tensord._tensors import Tensors
from tensord_shm.errors import BusyError, InvalidArgumentError, InvalidStateError
from tensord_shm.specs import Priority, Shape

if TYPE_CHECKING:
    from tensord._model import ModelHandle

DEFAULT_TIMEOUT = 60.0
_EXPIRY_NOTICE_NS = 5_000_000


def deadline_after(timeout: float | None) -> int:
    if timeout is None:
        return NO_DEADLINE
    try:
        if timeout >= 0:
            return monotonic_ns() + int(timeout * 1e9) if timeout < 1e9 else NO_DEADLINE
    except TypeError:
        pass
    raise InvalidArgumentError(
        f"timeout is a number of seconds from 0, or None for no limit, not {timeout!r}"
    )


class Executor(Owner, Answers):
    """Runs a model on shared memory. Any thread may use it, for one run at a time."""

    def __init__(
        self, session: Session, model: ModelHandle, signature: int, priority: Priority, burst: bool
    ) -> None:
        if priority not in get_args(Priority):
            raise InvalidArgumentError(f"priority is 'low', 'medium' or 'high', not {priority!r}")
        ports = model.compiled.signatures[signature]
        self.inputs: tuple[Port, ...] = ports_of(ports.inputs)
        self.outputs: tuple[Port, ...] = ports_of(ports.outputs)
        self._session = session
        self._model = model
        self._signature = signature
        self._input_names = [port.name for port in ports.inputs]
        self._output_names = [port.name for port in ports.outputs]
        bindings = bind_defaults(session, ports)
        self._runner = Runner(session, model, signature, priority, burst)
        self._tensors = Tensors(session, self._runner, *bindings)
        self._guard = self._runner.guard
        self._background: Background | None = None
        self._closed = False
        session.adopt(self)

    def get_input(self, key: Key = None) -> NDArray[Any]:
        """The input's shared memory, to write into."""
        return self._input(key).view()

    def get_output(self, key: Key = None) -> NDArray[Any]:
        """The output's shared memory. The next run overwrites it."""
        binding = self._output(key)
        if not self._tensors.has_run:
            raise InvalidStateError(
                "there is no output: the executor has not run, is running, or its last run failed"
            )
        return binding.view()

    def set_input(self, key: Key, array: ArrayLike) -> None:
        """Copy an array into the executor's own memory. A dynamic input takes the array's shape."""
        binding = self._input(key)
        tensor = as_tensor(binding.spec, array)
        with self._changing():
            self._tensors.resize(binding, tensor.shape, None)
            binding.frame = None
            binding.view()[...] = tensor

    def set_output(self, key: Key, array: NDArray[Any] | None) -> None:
        """Copy the output into this array after each run, or with None stop doing so."""
        binding = self._output(key)
        spec = binding.spec
        if array is not None and not (
            isinstance(array, np.ndarray) and array.flags.writeable and array.dtype == spec.dtype
            and (spec.dynamic or array.shape == spec.shape)
        ):  # fmt: skip
            raise InvalidArgumentError(
                f"output {spec.name!r} needs a writable {spec.dtype} array of shape {spec.shape}"
            )
        with self._changing():
            binding.destination = array

    def allocate_input_memory(self, key: Key, length: int | None = None) -> Memory:
        """Memory for an input, by default of its present size. Bind it with `set_input_with_memory`."""
        return self._allocate("input", self._input(key), length)

    def allocate_output_memory(self, key: Key, length: int | None = None) -> Memory:
        """Memory for an output, by default of its present size. Bind it with `set_output_with_memory`."""
        return self._allocate("output", self._output(key), length)

    def set_input_with_memory(self, key: Key, memory: Memory, shape: Sequence[int] | None = None) -> None:
        """Read the input from this memory from now on."""
        binding = self._input(key)
        self._check_ours(memory, Memory)
        with self._changing():
            self._tensors.resize(binding, binding.shape if shape is None else _as_shape(shape), memory)
            binding.frame = None

    def set_output_with_memory(self, key: Key, memory: Memory) -> None:
        """Write the output to this memory from now on."""
        binding = self._output(key)
        self._check_ours(memory, Memory)
        if not memory.array.flags.writeable:
            raise InvalidArgumentError(f"output {binding.spec.name!r} cannot go to read-only memory")
        if not binding.spec.dynamic:
            binding.check_room("output", binding.spec.shape, memory.nbytes)
        with self._changing():
            self._tensors.redirect(binding, memory)

    def set_input_frame(
        self,
        frame: Frame,
        key: Key = None,
        *,
        crop: Sequence[int] | None = None,
        fit: Fit = "stretch",
        filter: Filter = "bilinear",
        mean: PerChannel | None = None,
        scale: PerChannel | None = None,
        channel_order: ChannelOrder | None = None,
        pad: int = 0,
        shape: Sequence[int] | None = None,
    ) -> None:
        """Have each run fill the input from this frame, as it is then: cropped, resized, converted, normalised."""
        binding = self._input(key)
        self._check_ours(frame, Frame)
        tensor_shape = binding.shape if shape is None else _as_shape(shape)
        conversion = _preprocess.plan(
            *(frame._layout, binding.spec, tensor_shape, self._model.compiled.metadata),
            crop=crop, fit=fit, filter=filter, mean=mean, scale=scale, channel_order=channel_order, pad=pad,
        )  # fmt: skip
        with self._changing():
            self._tensors.resize(binding, tensor_shape, None, for_frame=True)
            binding.frame = (frame, conversion)

    def run(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Run once. The timeout, in seconds, covers waiting, queueing and running."""
        deadline = deadline_after(timeout)
        self._acquire()
        try:
            self._runner.attentive = False
            self._tensors.run(deadline)
        finally:
            self._release()

    def submit(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> Future[None]:
        """Start a run and return at once. Cancelling the future cancels the run."""
        deadline = deadline_after(timeout)
        self._check_open()
        future: Future[None] = Future()
        runner = self._runner
        running = True

        def work() -> None:
            nonlocal running
            error = None
            try:
                self._tensors.run(deadline)
            except BaseException as failure:
                error = failure
            running = False
            self._release()
            with contextlib.suppress(FutureStateError):
                future.set_exception(error) if error else future.set_result(None)
            if future.cancelled():
                future.set_running_or_notify_cancel()  # Wakes concurrent.futures.wait.

        def on_done(_: Future[None]) -> None:
            if future.cancelled() and running:
                runner.cancel()

        future.add_done_callback(on_done)
        background = self._background = self._background or Background()
        self._acquire()
        runner.attentive = True
        self._tensors.has_run = False
        background.put(work)
        return future

    async def run_async(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """`run` for asyncio. Cancelling the task cancels the run."""
        future = self.submit(timeout=timeout)
        try:
            await asyncio.wrap_future(future)
        finally:
            future.cancel()

    def cancel(self) -> None:
        """From another thread: the run in flight raises RunCancelledError, and is dropped if it still waits."""
        if not self._closed and self._guard.locked():
            self._runner.cancel()

    def reset_state(self) -> None:
        """Put a model with state back to how it began."""
        with self._changing():
            if self._model.stateful:
                self._runner.reset_state(deadline_after(DEFAULT_TIMEOUT))

    @property
    def has_run(self) -> bool:
        """Whether the outputs hold the result of a run."""
        return self._tensors.has_run

    @property
    def flops(self) -> int:
        """Of one run at the present input shapes, two for each multiply-add."""
        self._check_open()
        return self._model.cost(self._signature, self._tensors.input_shapes).flops

    @property
    def memory_usage(self) -> int:
        """Bytes of weights, working memory and tensors, at the present input shapes."""
        self._check_open()
        working = self._model.cost(self._signature, self._tensors.input_shapes).working_bytes
        return self._model.compiled.weight_bytes + working + self._tensors.nbytes

    def close(self) -> None:
        """Cancel any run. Arrays that were handed out stay valid."""
        if not self._closed and not self._session.forked:
            self._closed = True
            self._runner.cancel()
            self._dismantle()

    def _dismantle(self) -> None:
        """Never waits for the guard, which this thread may hold under a signal handler: its holder comes here too."""
        with self._session.claiming:
            if not self._guard.acquire(False):
                return
        try:
            self._runner.close()
            self._tensors.release()
            self._background = None
            vars(self).pop("_model", None)
        finally:
            self._guard.release()

    def _is_stuck(self) -> bool:
        """Whether the run that timed out is really still going, and was not merely dropped from the queue."""
        with self._changing():
            return not self._runner.settles_within(_EXPIRY_NOTICE_NS)

    def _acquire(self) -> None:
        if self._closed or self._session.why_closed:
            self._check_open()
        if not self._guard.acquire(False):
            # Without a run in flight, the guard is held only for a moment: by a cancelled run on its way
            # out, or by another executor that looks after an abandoned one.
            leaving = self._closed or self._runner.cancelled
            with self._session.claiming:
                acquired = self._guard.acquire(False)
            if not acquired and not (leaving and self._guard.acquire(timeout=self._session.patience)):
                raise BusyError("the executor has a run in flight; wait for it, or create another executor")
        self._runner.cancelled = False
        if self._closed:
            self._release()
            self._check_open()

    def _release(self) -> None:
        self._guard.release()
        if self._closed:
            self._dismantle()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._acquire()
        try:
            yield
        finally:
            self._tensors.review()
            self._release()

    def _allocate(self, side: str, binding: Binding, length: int | None) -> Memory:
        if length is None:
            length = max(binding.spec.nbytes(binding.shape), 1)
        elif not binding.spec.dynamic:
            binding.check_room(side, binding.spec.shape, whole_number("length", length))
        return _memory.allocate(self._session, length)

    def _evidence(self) -> Evidence:
        bindings = enumerate(self._tensors.outputs)
        outputs = [(binding.spec, self.get_output(index)) for index, binding in bindings]
        self._check_open()
        return Evidence(outputs, self._model.compiled.metadata.labels, *self._tensors.picture())

    def _input(self, key: Key) -> Binding:
        self._check_open()
        return self._tensors.inputs[find(self._input_names, key, "input")]

    def _output(self, key: Key) -> Binding:
        self._check_open()
        return self._tensors.outputs[find(self._output_names, key, "output")]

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

    def _check_open(self) -> None:
        self._session.check_open()
        if self._closed:
            raise InvalidStateError("the executor is closed")


def report_dropped(executor: Executor, frames: int) -> None:
    """For streams and `tensord run`: the next run tells the daemon's status of frames that were never sent."""
    with executor._changing():
        executor._runner.dropped = min(executor._runner.dropped + frames, 2**32 - 1)


def _as_shape(shape: Sequence[int]) -> Shape:
    if not isinstance(shape, Sequence | np.ndarray):
        raise InvalidArgumentError(f"a shape is a sequence of sizes, not {shape!r}")
    return tuple(whole_number("a size in a shape", size) for size in shape)
