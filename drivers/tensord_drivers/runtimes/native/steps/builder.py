"""Collects a plan's steps and constants."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from tensord_drivers.model.arithmetic import BYTES
from tensord_drivers.model.refusals import UnsupportedOperationError
from tensord_drivers.runtimes.native.steps.records import CopyStep, Loops, Step
from tensord_drivers.runtimes.native.steps.values import Value, View, check_size
from tensord_native.engine import InstructionSet
from tensord_native.packing import Array

T = TypeVar("T")

SPARE_STEPS = 8192
_STEPS_PER_OPERATION = 8
"""Groups and strides multiply an operation's steps. These keep planning in proportion to the file."""
MIN_TASK_WORK = 16_000
"""Elements, or their like in time, below which a task is not worth handing to another thread."""

_LOOP_DEPTH = 6


@dataclass
class Constants:
    """What a program computes once, for all its plans and instances."""

    limit: int
    nbytes: int = 0
    entries: dict[Hashable, Any] = field(default_factory=dict)


class Builder:
    def __init__(
        self, instruction_set: InstructionSet, threads: int, constants: Constants, subgraph: int
    ) -> None:
        self.instruction_set = instruction_set
        self.steps: list[Step] = []
        self.operation = 0
        """The index of the operation being planned."""
        self.parallel = False
        """Whether any step is worth several threads."""
        self.threads = threads
        self._constants = constants
        self._subgraph = subgraph
        self._own_bytes = 0
        self._caching = False

    def emit(self, step: Step) -> None:
        limit = SPARE_STEPS + _STEPS_PER_OPERATION * self.operation
        if len(self.steps) >= limit:
            raise UnsupportedOperationError(f"the model takes more than {limit:,} steps up to here")
        check_size(step.scratch_bytes, "its scratch memory")
        instruction_set = step.instruction_set or self.instruction_set
        self.steps.append(replace(step, operation=self.operation, instruction_set=instruction_set))

    def threads_for(self, work: int) -> int:
        """Among how many threads to share this much work."""
        threads = max(1, min(self.threads, work // MIN_TASK_WORK))
        self.parallel |= threads > 1
        return threads

    def reserve(self, nbytes: int) -> None:
        """Refuse a constant that would be out of all proportion to the file, before it is made."""
        check_size(nbytes, "a constant")
        if self._constants.nbytes + self._own_bytes + nbytes > self._constants.limit:
            raise UnsupportedOperationError(
                f"its constants would take more than {self._constants.limit:,} bytes"
            )

    def can_spare(self, nbytes: int) -> bool:
        """Whether there is room for a constant that only buys speed. Half the limit is kept for the others."""
        return self._constants.nbytes + nbytes <= self._constants.limit // 2

    def constant(self, array: Array) -> Value:
        self.reserve(array.nbytes)
        if self._caching:
            self._constants.nbytes += array.nbytes
        else:
            self._own_bytes += array.nbytes
        return Value.constant(array)

    def once(self, name: Hashable, make: Callable[[], T], *, any_operation: bool = False) -> T:
        """What `make` returns, made once for all the program's plans.

        The engine trusts it, so `name` must hold whatever it depends on that the inputs' shapes can change.
        """
        key = (self._subgraph, None if any_operation else self.operation, name)
        if key not in self._constants.entries:
            outer, self._caching = self._caching, True
            try:
                self._constants.entries[key] = make()
            finally:
                self._caching = outer
        return cast(T, self._constants.entries[key])

    def table(self, name: Hashable, make: Callable[[], Array]) -> Value:
        return self.once(name, lambda: self.constant(make()))

    def preferred(self, value: Value) -> Value:
        """A value that is yet to be written, with the signedness that the kernels read without staging."""
        operand = self.instruction_set.product.operand
        return replace(value, flipped=value.dtype in BYTES and operand in BYTES and value.dtype != operand)

    def copy(self, source: View, target: View) -> None:
        assert source.shape == target.shape and source.value.dtype == target.value.dtype
        if 0 in source.shape:
            return
        self.emit(
            CopyStep(
                tasks=self.threads_for(math.prod(source.shape) // 4),
                input=source,
                output=target,
                loops=loops(target, source, reorder=True),
                element_bytes=source.value.itemsize,
                flip=source.value.flip ^ target.value.flip,
            )
        )

    def gather(self, source: View) -> Value:
        """The view's elements, contiguous."""
        result = self.preferred(source.value.like(source.shape))
        self.copy(source, result.view())
        return result


def loops(output: View, *inputs: View, reorder: bool = False) -> Loops:
    """The loops that walk the views together, with as few and as long loops as there can be."""
    views = (output, *inputs)
    sizes: list[int] = []
    strides: list[list[int]] = []
    for axis, size in enumerate(output.shape):
        if size == 1:
            continue
        steps = [view.strides[axis] * view.value.itemsize for view in views]
        if strides and strides[-1] == [step * size for step in steps]:
            sizes[-1], strides[-1] = sizes[-1] * size, steps
        else:
            sizes.append(size)
            strides.append(steps)
    if len(sizes) > _LOOP_DEPTH:
        raise UnsupportedOperationError(f"it walks more than {_LOOP_DEPTH} independent axes")
    # A short innermost loop trades places with the next, unless its elements are adjacent and move as one.
    if (
        reorder
        and len(sizes) > 1
        and sizes[-1] < min(8, sizes[-2])
        and set(strides[-1]) != {output.value.itemsize}
    ):
        sizes[-2:], strides[-2:] = sizes[:-3:-1], strides[:-3:-1]
    unused = _LOOP_DEPTH - len(sizes)
    each_view = ([0] * unused + [steps[index] for steps in strides] for index in range(len(views)))
    return Loops([1] * unused + sizes, *each_view)
