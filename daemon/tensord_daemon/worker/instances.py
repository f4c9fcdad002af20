"""A loaded model and its instances: one per lane if it has no state, one per executor if it has."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tensord_daemon import worker_protocol
from tensord_daemon.worker.activity import Tally
from tensord_daemon.worker.buffers import RunBuffers, default_plan
from tensord_daemon.worker.scheduler import Group
from tensord_drivers import Binding, Instance, Program
from tensord_shm.errors import RunFailedError
from tensord_shm.protocol import runs
from tensord_shm.specs import MAX_RANK, Signature


@dataclass(slots=True)
class Outcome:
    """What a run came to."""

    status: int
    tail: bytes
    """Of the reply."""
    copies: int = 0
    held: list[NDArray[Any]] | None = None
    """Outputs that wait for larger memory."""
    dropped: bool = False
    """It never reached the runtime."""


def deliver(results: Sequence[NDArray[Any]], plan: RunBuffers, signature: Signature) -> Outcome:
    """Copy into the plan's memory whichever results are not there already."""
    for spec, result in zip(signature.outputs, results, strict=True):
        if (
            result.dtype != spec.dtype
            or result.ndim > MAX_RANK
            or not (spec.dynamic or result.shape == spec.shape)
        ):
            raise RunFailedError(
                f"output {spec.name!r} came out as {result.dtype} {result.shape}, "
                f"but the model declares {spec.dtype} {spec.shape}"
            )
    shapes = runs.encode_shapes(result.shape for result in results)
    if any(result.nbytes > buffer.nbytes for result, buffer in zip(results, plan.outputs, strict=True)):
        return Outcome(runs.TOO_SMALL, shapes, len(results), [result.copy() for result in results])
    copies = 0
    for result, buffer in zip(results, plan.outputs, strict=True):
        if result.nbytes and not (result.ctypes.data == buffer.ctypes.data and result.flags.c_contiguous):
            buffer[: result.nbytes].view(result.dtype).reshape(result.shape)[...] = result
            copies += 1
    return Outcome(runs.OK, shapes, copies)


@dataclass(slots=True)
class _Bound:
    binding: Binding
    in_place: Sequence[NDArray[Any]] | None = None
    """The latest results, if none of them had to be copied."""
    outcome: Outcome | None = None


class Slot:
    """An instance and its bindings. Whoever touches them holds the lock."""

    def __init__(self, instance: Instance, signature: Signature) -> None:
        self.signature = signature
        self.staging: dict[object, RunBuffers] = {}
        """Buffers for merged runs."""
        self._instance = instance
        self._input_copies = sum(not spec.zero_copy for spec in signature.inputs)
        self._bindings: dict[RunBuffers, _Bound] = {}
        self._lock = threading.Lock()
        self._chores: deque[Callable[[], None]] = deque()

    def run(self, plan: RunBuffers) -> Outcome:
        try:
            with self._lock:
                bound = self._bindings.get(plan) or self._bind(plan)
                results = bound.binding.run()
                if results is bound.in_place and bound.outcome is not None:
                    return bound.outcome
                outcome = deliver(results, plan, self.signature)
                bound.in_place = None if outcome.copies else results
                bound.outcome = None if outcome.copies else outcome
                outcome.copies += self._input_copies
                return outcome
        finally:
            if self._chores:
                self._do_chores()

    @contextlib.contextmanager
    def results(self, plan: RunBuffers) -> Iterator[Sequence[NDArray[Any]]]:
        """Run, and lend the results where the driver left them."""
        try:
            with self._lock:
                yield (self._bindings.get(plan) or self._bind(plan)).binding.run()
        finally:
            self._do_chores()

    def warm_up(self) -> None:
        """Run once on zeros, so that no client's run pays for lazy set-up. Some models refuse zeros."""
        plan = default_plan(self.signature)
        with contextlib.suppress(Exception):
            self.run(plan)
        self.forget([plan])

    def forget(self, plans: Collection[RunBuffers]) -> threading.Event:
        """Close the bindings of plans that will not run again: now, or when the present run ends."""
        done = threading.Event()

        def chore() -> None:
            try:
                for plan in plans:
                    if bound := self._bindings.pop(plan, None):
                        bound.binding.close()
            finally:
                done.set()

        if any(plan in self._bindings for plan in plans):
            self._chores.append(chore)
            self._do_chores()
        else:
            done.set()
        return done

    def close(self) -> None:
        self.forget(list(self._bindings)).wait()
        self.staging.clear()
        self._instance.close()

    def _bind(self, plan: RunBuffers) -> _Bound:
        bound = self._bindings[plan] = _Bound(self._instance.bind(plan.inputs, plan.outputs))
        return bound

    def _do_chores(self) -> None:
        # Waiting for the lock could starve behind a busy lane. Whoever holds it looks here after letting go.
        while self._chores and self._lock.acquire(blocking=False):
            try:
                while self._chores:
                    self._chores.popleft()()
            finally:
                self._lock.release()


class Pool:
    """Interchangeable instances. There are never fewer than runs that can use them at once."""

    def __init__(self, model: "LoadedModel", signature: int, capacity: int) -> None:
        self.model = model
        self.index = signature
        self.signature = model.program.signatures[signature]
        self.idle: list[Slot] = []
        """A lane pops the last, whose memory is likeliest to be in the cache, and appends it again."""
        self._slots: list[Slot] = []
        self._capacity = capacity
        self._users = 0
        self._growing = threading.Lock()

    def join(self) -> None:
        with self._growing:
            if len(self._slots) < min(self._users + 1, self._capacity):
                with self.model.gate:
                    slot = Slot(self.model.program.instantiate(self.index), self.signature)
                    if not self.model.program.stateful:
                        slot.warm_up()
                self._slots.append(slot)
                self.idle.append(slot)
            self._users += 1

    def leave(self) -> None:
        """Call once the executor's last run has ended."""
        with self._growing:
            self._users -= 1
        if self.model.program.stateful:
            self.close()

    def forget(self, plans: Collection[RunBuffers]) -> list[threading.Event]:
        return [slot.forget(plans) for slot in self._slots]

    def close(self) -> None:
        self.idle.clear()
        while self._slots:
            self._slots.pop().close()


class LoadedModel:
    def __init__(
        self, command: worker_protocol.Load, program: Program, gate: "threading.Lock | None", lanes: int
    ) -> None:
        self.id = command.model
        self.device = command.recipe.device.name
        self.pin_memory = command.pin_memory
        self.program = program
        self.gated = gate is not None
        self.gate: AbstractContextManager[Any] = gate or contextlib.nullcontext()
        """Held while hardware that takes one run at a time is in use."""
        self.group = Group(command.num_workers, command.recipe.options.threads, command.batch_size)
        self.departed = Tally()
        """What executors that have since closed did."""
        capacity = 1 if gate else min(command.num_workers, lanes)
        self._shared = [Pool(self, index, capacity) for index in range(len(program.signatures))]

    def join(self, signature: int) -> Pool:
        """The instances for one more executor. Slow: it may make one."""
        pool = Pool(self, signature, 1) if self.program.stateful else self._shared[signature]
        pool.join()
        return pool

    def close(self) -> None:
        while self._shared:
            self._shared.pop().close()
        self.program.close()
