"""Working memory, state and threads, and their bindings to a client's buffers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_drivers.interface import Binding, Instance
from tensord_drivers.model.description import Tensor
from tensord_drivers.runtimes.native.compiler import size_inputs
from tensord_drivers.runtimes.native.planner import Planner
from tensord_drivers.runtimes.native.steps.plan import EnginePlan
from tensord_drivers.runtimes.native.steps.values import Value, aligned_bytes
from tensord_native import engine
from tensord_native.packing import round_up
from tensord_shm.errors import BudgetExceededError, InvalidArgumentError, RunFailedError
from tensord_shm.specs import ALIGNMENT, Shape


def _offsets(variables: Sequence[Tensor]) -> list[int]:
    """Of each in a block of memory, and of its end."""
    return [0, *itertools.accumulate(round_up(each.array.nbytes, ALIGNMENT) for each in variables)]


def state_bytes(variables: Sequence[Tensor]) -> int:
    return _offsets(variables)[-1]


class VariableState:
    """The values of a model's variables. A run reads one block and writes another, so one that fails changes none."""

    def __init__(self, variables: Sequence[Tensor]) -> None:
        *starts, end = _offsets(variables)
        blocks = aligned_bytes(end), aligned_bytes(end)
        for start, variable in zip(starts, variables, strict=True):
            blocks[0][start : start + variable.array.nbytes] = variable.array.ravel().view(np.uint8)
        self.inputs, self.outputs = ([block.ctypes.data + start for start in starts] for block in blocks)
        """Addresses."""
        self._before, self._after = (block.data for block in blocks)

    def advance(self) -> None:
        self._before[:] = self._after


class NativeInstance(Instance):
    def __init__(self, planner: Planner, subgraph: int, state: VariableState | None = None) -> None:
        self._planner: Planner | None = planner
        """None once closed, since it holds views of the model's file."""
        self._subgraph = subgraph
        self._working = aligned_bytes(0)
        self._team: engine.Team | None = None
        self._state = state or (VariableState(planner.variables) if planner.variables else None)

    def sibling(self, signature: int) -> "NativeInstance":
        assert self._planner is not None
        return NativeInstance(
            self._planner, self._planner.model.entry_points[signature].subgraph, self._state
        )

    def bind(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> Binding:
        assert self._planner is not None
        graph = self._planner.prepared(self._subgraph, [array.shape for array in inputs])
        if sizes := {index: inputs[graph.inputs.index(index)] for index in size_inputs(graph)}:
            return _ReplanningBinding(self, inputs, outputs, sizes)
        return self.join(inputs, outputs)

    def join(
        self,
        inputs: Sequence[NDArray[Any]],
        outputs: Sequence[NDArray[np.uint8]],
        sizes: Mapping[int, Shape] | None = None,
    ) -> "NativeBinding":
        assert self._planner is not None
        plan = self._planner.plan(self._subgraph, [array.shape for array in inputs], sizes)
        for array, value in zip(inputs, plan.inputs, strict=False):
            if array.dtype != value.dtype or not array.flags.c_contiguous:
                raise InvalidArgumentError(f"an input must be a contiguous array of {value.dtype}")
        try:
            if len(self._working) < plan.working_bytes:
                self._working = aligned_bytes(plan.working_bytes)  # Earlier bindings keep the old memory.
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
        self._planner, self._team, self._state, self._working = None, None, None, aligned_bytes(0)


class NativeBinding(Binding):
    def __init__(
        self,
        plan: EnginePlan,
        inputs: Sequence[NDArray[Any]],
        outputs: Sequence[NDArray[np.uint8]],
        working: NDArray[np.uint8],
        team: engine.Team | None,
        state: VariableState | None,
    ) -> None:
        self.plan, self._state = plan, state
        self._outputs = tuple(
            _lay_out(value, given) for value, given in zip(plan.outputs, outputs, strict=False)
        )
        self._memory = (*inputs, working)
        read, written = ([array.ctypes.data for array in side] for side in (inputs, self._outputs))
        ports = [*read, *state.inputs, *written, *state.outputs] if state else read + written
        assert len(ports) == len(plan.inputs) + len(plan.outputs)
        self.job = plan.job(ports, working.ctypes.data, team)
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
        return self._outputs

    def close(self) -> None:
        self.job.close()
        self._memory = self._outputs = ()
        self._state = None


def _lay_out(value: Value, given: NDArray[np.uint8]) -> NDArray[Any]:
    """In the client's buffer, unless a dynamic output has outgrown that."""
    nbytes = value.buffer.nbytes
    memory = given[:nbytes] if len(given) >= nbytes else aligned_bytes(nbytes)
    return memory.view(value.dtype).reshape(value.shape)


class _ReplanningBinding(Binding):
    """For a model with an input that gives a shape. The plan embodies it; the engine never reads it."""

    def __init__(
        self,
        instance: NativeInstance,
        inputs: Sequence[NDArray[Any]],
        outputs: Sequence[NDArray[np.uint8]],
        size_inputs: Mapping[int, NDArray[Any]],
    ) -> None:
        self._instance, self._inputs, self._outputs = instance, inputs, outputs
        self._size_inputs = size_inputs
        self._latest: tuple[Mapping[int, Shape], Binding] | None = None

    def run(self) -> Sequence[NDArray[Any]]:
        sizes = {index: tuple(array.ravel().tolist()) for index, array in self._size_inputs.items()}
        if self._latest is None or self._latest[0] != sizes:
            self._latest = sizes, self._instance.join(self._inputs, self._outputs, sizes)
        return self._latest[1].run()

    def close(self) -> None:
        self._inputs = self._outputs = ()
        self._size_inputs, self._latest = {}, None
