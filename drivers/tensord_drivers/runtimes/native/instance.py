"""Working memory, state and threads, and their bindings to a client's buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensord_drivers.interface import NO_ARRAYS, AddressInstance, Binding
from tensord_drivers.runtimes.native.runnable import (
    Block,
    PlannedPort,
    PlanSource,
    RunnablePlan,
    aligned_offsets,
)
from tensord_native import engine
from tensord_shm.errors import BudgetExceededError, InvalidArgumentError, RunFailedError
from tensord_shm.specs import Shape

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class VariableState:
    """The values of a model's variables. A run reads one block and writes another, so one that fails changes none."""

    def __init__(self, variables: Sequence[Block]) -> None:
        *starts, end = aligned_offsets(variables)
        blocks = Block.zeroed(end), Block.zeroed(end)
        for start, variable in zip(starts, variables, strict=True):
            blocks[0].data[start : start + len(variable)] = variable.data
        self.inputs, self.outputs = ([block.address + start for start in starts] for block in blocks)
        """Addresses."""
        self._before, self._after = (block.data for block in blocks)

    def advance(self) -> None:
        self._before[:] = self._after


class NativeInstance(AddressInstance):
    def __init__(self, plans: PlanSource, signature: int, state: VariableState | None = None) -> None:
        self._plans: PlanSource | None = plans
        """None once closed, since they hold views of the model's file or of its export."""
        self._signature = signature
        self._working: Block | None = None
        self._team: engine.Team | None = None
        self._state = state or (VariableState(plans.initial_state) if plans.initial_state else None)

    def sibling(self, signature: int) -> NativeInstance:
        assert self._plans is not None
        return NativeInstance(self._plans, signature, self._state)

    def bind(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> Binding:
        assert self._plans is not None
        if positions := self._plans.size_inputs(self._signature, [array.shape for array in inputs]):
            return _ReplanningBinding(self, inputs, outputs, positions)
        return self.join(inputs, outputs)

    def bind_addresses(self, inputs: Sequence[int], outputs: Sequence[int]) -> Binding | None:
        assert self._plans is not None
        plan = self._plans.only_plan(self._signature)
        return self._join(plan, inputs, outputs) if plan else None

    def join(
        self,
        inputs: Sequence[NDArray[Any]],
        outputs: Sequence[NDArray[np.uint8]],
        sizes: Mapping[int, Shape] | None = None,
    ) -> NativeBinding:
        assert self._plans is not None
        plan = self._plans.runnable(self._signature, [array.shape for array in inputs], sizes or {})
        for array, port in zip(inputs, plan.inputs, strict=False):
            if array.dtype != port.dtype or not array.flags.c_contiguous:
                raise InvalidArgumentError(f"an input must be a contiguous array of {port.dtype}")
        results = tuple(_lay_out(port, given) for port, given in zip(plan.outputs, outputs, strict=False))
        read, written = ([array.ctypes.data for array in side] for side in (inputs, results))
        binding = self._join(plan, read, written)
        binding.inputs, binding.results = tuple(inputs), results
        return binding

    def _join(self, plan: RunnablePlan, inputs: Sequence[int], outputs: Sequence[int]) -> NativeBinding:
        try:
            if self._working is None or len(self._working) < plan.working_bytes:
                self._working = Block.zeroed(plan.working_bytes)  # Earlier bindings keep the old memory.
            if plan.threads > 1 and self._team is None:
                self._team = engine.Team(plan.threads)
            return NativeBinding(
                plan, inputs, outputs, self._working, self._team if plan.threads > 1 else None, self._state
            )
        except (MemoryError, OSError) as error:
            raise BudgetExceededError(
                f"the system refused {plan.working_bytes:,} bytes or {plan.threads} threads: {error}"
            ) from error

    def close(self) -> None:
        if self._team is not None:
            self._team.close()
        self._plans = self._team = self._state = self._working = None


class NativeBinding(Binding):
    def __init__(
        self,
        plan: RunnablePlan,
        inputs: Sequence[int],
        outputs: Sequence[int],
        working: Block,
        team: engine.Team | None,
        state: VariableState | None,
    ) -> None:
        self.inputs = self.results = NO_ARRAYS
        """The arrays at those addresses, if it was bound to any. They are kept for as long as it can run."""
        self._state = state
        self._memory: tuple[object, ...] = (working, plan)
        ports = [*inputs, *state.inputs, *outputs, *state.outputs] if state else [*inputs, *outputs]
        assert len(ports) == len(plan.inputs) + len(plan.outputs)
        self.job = plan.job(ports, working.address, team)
        self._run, self._failure = self.job.run, self.job.failure

    def run(self) -> Sequence[NDArray[Any]]:
        self._run()
        if failure := self._failure[0]:
            self._failure[0] = 0
            raise RunFailedError(
                "the model divides an integer by zero"
                if failure == engine.constant("zero_divisor")
                else "the model gathers by an index that lies outside its tensor"
            )
        if self._state:
            self._state.advance()
        return self.results

    def close(self) -> None:
        self.job.close()
        self._memory = self.inputs = self.results = ()
        self._state = None


def _lay_out(port: PlannedPort, given: NDArray[np.uint8]) -> NDArray[Any]:
    """In the client's buffer, unless a dynamic output has outgrown that."""
    import numpy as np

    memory = given if len(given) >= port.nbytes else np.asarray(Block.zeroed(port.nbytes).data)
    return memory[: port.nbytes].view(port.dtype).reshape(port.shape)


class _ReplanningBinding(Binding):
    """For a model with an input that gives a shape. The plan embodies it; the engine never reads it."""

    def __init__(
        self,
        instance: NativeInstance,
        inputs: Sequence[NDArray[Any]],
        outputs: Sequence[NDArray[np.uint8]],
        size_positions: Sequence[int],
    ) -> None:
        self._instance, self._inputs, self._outputs = instance, inputs, outputs
        self._size_inputs = {position: inputs[position] for position in size_positions}
        self._latest: tuple[Mapping[int, Shape], Binding] | None = None

    def run(self) -> Sequence[NDArray[Any]]:
        sizes = {position: tuple(array.ravel().tolist()) for position, array in self._size_inputs.items()}
        if self._latest is None or self._latest[0] != sizes:
            self._latest = sizes, self._instance.join(self._inputs, self._outputs, sizes)
        return self._latest[1].run()

    def close(self) -> None:
        self._inputs = self._outputs = ()
        self._size_inputs, self._latest = {}, None
