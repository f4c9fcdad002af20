"""A driver's instance as the worker uses it: bound to buffers once, and never leaving an output undefined."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tensord_daemon.worker.buffers import RunBuffers, default_buffers, private_buffers
from tensord_daemon.worker.outcome import Outcome, deliver
from tensord_daemon.worker.state.sharing import SharedState
from tensord_drivers import Binding, Instance, Program
from tensord_drivers.interface import NO_ARRAYS, AddressInstance
from tensord_shm.protocol import runs
from tensord_shm.specs import Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

log = logging.getLogger(__name__)

_MERGED_SHAPES = 16
"""How many sets of buffers for merged runs an instance keeps."""
_REMEMBERED_SHAPES = 1024
_CHORE_POLL_SECONDS = 0.01


@dataclass(slots=True)
class _Bound:
    binding: Binding
    in_place: Sequence[NDArray[Any]] | None = None
    """The latest results, if none of them had to be copied."""
    outcome: Outcome | None = None
    """Of those results. It holds again whenever the driver returns the same sequence."""


class ManagedInstance:
    """One thread at a time runs it. Meanwhile any other may call the methods that change it."""

    def __init__(
        self,
        program: Program,
        signature: int,
        *,
        shared: bool,
        accelerator_lock: threading.RLock | None = None,
        state: SharedState | None = None,
    ) -> None:
        """`shared` says that several callers will use it. Every call of the driver holds any `accelerator_lock`.

        With a `state`, the driver's instance is that state's, and other executors may be using it too.
        """
        self.signature = program.signatures[signature]
        self.largest_input_bytes = 0
        """Of the runs so far. A runtime keeps the working memory of its largest run."""
        self._state = state
        self._instantiate = partial(state.instance if state else program.instantiate, signature)
        self._clears_outputs = not program.defines_outputs
        self._shared = shared
        self._accelerator_lock = accelerator_lock
        self._lock = state.lock if state else accelerator_lock or threading.RLock()
        self._input_copies = sum(not spec.zero_copy for spec in self.signature.inputs)
        self._bindings: dict[RunBuffers, _Bound] = {}
        self._merged_buffers: dict[tuple[Shape, ...], RunBuffers] = {}
        self._met_shapes: set[tuple[Shape, ...]] = set()
        self._chores: deque[Callable[[], None]] = deque()
        """Changes that wait for the lock."""
        with self._lock:
            self._instance: Instance | None = self._instantiate()
            """None from a reset of its state until the next run."""
            if state:
                state.join(self._let_go)

    # The run path.

    def run(self, buffers: RunBuffers) -> Outcome:
        if self._clears_outputs:
            with self.results(buffers) as results:
                return self._deliver(results, buffers)
        with self._lock:
            if self._chores:
                self._do_chores()
            bound = self._bindings.get(buffers) or self._bind(buffers)
            results = bound.binding.run()
            if results is bound.in_place and bound.outcome is not None:
                return bound.outcome
            outcome = self._deliver(results, buffers)
            bound.in_place, bound.outcome = (None, None) if outcome.copies else (results, outcome)
            return outcome

    @contextlib.contextmanager
    def results(self, buffers: RunBuffers) -> Iterator[Sequence[NDArray[Any]]]:
        """Run, and lend the results where the driver left them.

        Unless the driver promises to define its outputs, whatever it leaves unwritten is made to be zero: the
        buffers are cleared before the run, and arrays of its own afterwards, for whoever runs next. An
        instance that is not shared may keep its state in those arrays, so there they are left alone.
        """
        with self._lock:
            self._do_chores()
            bound = self._bindings.get(buffers) or self._bind(buffers)
            if self._clears_outputs:
                for buffer in buffers.outputs:
                    buffer.array.fill(0)
            results = bound.binding.run()
            if results is NO_ARRAYS:
                ports = zip(self.signature.outputs, buffers.outputs, strict=True)
                results = [region.tensor(spec, spec.shape).array for spec, region in ports]
            try:
                yield results
            finally:
                if self._clears_outputs and self._shared:
                    for array in drivers_own_arrays(results, buffers):
                        if array.flags.writeable:
                            array.fill(0)

    def meets(self, shapes: tuple[Shape, ...]) -> bool:
        """Note that a run has these input shapes. Returns whether they are new to the driver's instance."""
        is_new = shapes not in self._met_shapes
        if is_new and len(self._met_shapes) >= _REMEMBERED_SHAPES:
            self._met_shapes.clear()
        self._met_shapes.add(shapes)
        return is_new

    def merged_buffers(self, shapes: tuple[Shape, ...], output_bytes: Sequence[int]) -> RunBuffers:
        """Memory for the rows of several runs. `output_bytes` is used only for shapes that are new."""
        with self._lock:
            if shapes not in self._merged_buffers:
                if len(self._merged_buffers) >= _MERGED_SHAPES:
                    self._unbind([self._merged_buffers.pop(next(iter(self._merged_buffers)))])
                self._merged_buffers[shapes] = private_buffers(self.signature, shapes, output_bytes)
            return self._merged_buffers[shapes]

    def _deliver(self, results: Sequence[NDArray[Any]], buffers: RunBuffers) -> Outcome:
        outcome = deliver(results, buffers, self.signature)
        outcome.copies += self._input_copies
        return outcome

    def _bind(self, buffers: RunBuffers) -> _Bound:
        if buffers.input_bytes > self.largest_input_bytes:
            # The runtime will need more working memory, and earlier bindings could hold on to the old.
            self._unbind(list(self._bindings))
            self.largest_input_bytes = buffers.input_bytes
        instance = self._instance = self._instance or self._instantiate()
        bound = self._bind_addresses(instance, buffers) or _bind_arrays(instance, buffers)
        self._bindings[buffers] = bound
        return bound

    def _bind_addresses(self, instance: Instance, buffers: RunBuffers) -> _Bound | None:
        """If the driver can bind addresses, the outcome of its runs is known beforehand."""
        if not isinstance(instance, AddressInstance):
            return None
        binding = instance.bind_addresses(
            [region.address for region in buffers.inputs], [region.address for region in buffers.outputs]
        )
        if binding is None:
            return None
        shapes = runs.encode_shapes(spec.shape for spec in self.signature.outputs)
        return _Bound(binding, NO_ARRAYS, Outcome(runs.OK, shapes, self._input_copies))

    # The control path.

    def warm_up(self) -> None:
        """Run once on zeros, so that no client's run pays for lazy set-up. Some models refuse zeros."""
        buffers = default_buffers(self.signature)
        self.meets(tuple(region.shape for region in buffers.inputs))
        with self._lock:
            with contextlib.suppress(Exception):
                self.run(buffers)
            self._unbind([buffers])

    def retire(self, all_buffers: Collection[RunBuffers]) -> None:
        """These will not run again. Never blocks: their bindings are closed by the next run, or by `settle`."""
        if bound := [buffers for buffers in all_buffers if buffers in self._bindings]:
            self._chores.append(partial(self._unbind, bound))

    def renew(self) -> None:
        """Give back the working memory, by putting a new instance in this one's place. Only without state."""
        with self._accelerator_lock or contextlib.nullcontext():
            fresh = self._instantiate()
        self._chores.append(partial(self._replace, fresh))
        self.settle()

    def settle(self) -> None:
        """Wait until what was retired is closed."""
        # A busy lane takes an instance's own lock again before a waiting thread has woken. So that lane does
        # the chores as well, and this thread looks now and then whether any are left.
        timeout = -1 if self._accelerator_lock else _CHORE_POLL_SECONDS
        while self._chores:
            if self._lock.acquire(timeout=timeout):
                try:
                    self._do_chores()
                finally:
                    self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._do_chores()
            self._close_instance()

    def _do_chores(self) -> None:
        while self._chores:
            try:
                self._chores[0]()
            except Exception:  # It must not fail the run, perhaps another client's, that comes upon it.
                log.exception("a driver failed to close a binding or an instance")
            self._chores.popleft()  # Only now, so that `settle` does not return early.

    def _unbind(self, all_buffers: Collection[RunBuffers]) -> None:
        for buffers in all_buffers:
            if bound := self._bindings.pop(buffers, None):
                bound.binding.close()

    def _replace(self, fresh: Instance) -> None:
        self._met_shapes.clear()
        try:
            self._close_instance()
        finally:
            self._instance, self.largest_input_bytes = fresh, 0

    def _let_go(self) -> None:
        """Of the driver's instance, and all bindings to it."""
        self._unbind(list(self._bindings))
        self._merged_buffers.clear()
        self._instance = None

    def _close_instance(self) -> None:
        instance = self._instance
        self._let_go()
        if self._state:
            self._state.leave(self._let_go)
        elif instance:
            instance.close()


def _bind_arrays(instance: Instance, buffers: RunBuffers) -> _Bound:
    inputs, outputs = ([region.array for region in side] for side in (buffers.inputs, buffers.outputs))
    if optional := {name: region.array for name, region in buffers.optional_inputs.items()}:
        return _Bound(instance.bind_optional(inputs, outputs, optional))
    return _Bound(instance.bind(inputs, outputs))


def drivers_own_arrays(results: Sequence[NDArray[Any]], buffers: RunBuffers) -> list[NDArray[Any]]:
    """The results that lie in none of the run's buffers."""
    from numpy import may_share_memory

    bound = (*buffers.outputs, *buffers.inputs, *buffers.optional_inputs.values())
    return [
        result
        for result in results
        if result.size and not any(may_share_memory(result, region.array) for region in bound)
    ]
