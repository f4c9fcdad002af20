"""How a pass walks a subgraph: it says what becomes of one operation at a time."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from tensord_drivers.model.description import ABSENT, MAX_OPERATIONS, Operation, Subgraph, Tensor
from tensord_drivers.model.operators import Identity, Opaque, Operator
from tensord_drivers.model.refusals import RefusalError, UnsupportedOperationError
from tensord_drivers.model.shapes import as_declared
from tensord_shm.specs import QuantParams

SPARE_CONSTANT_BYTES = 128 << 20
"""What one pass may add to the constants."""


class Draft:
    """The new subgraph, as far as it has come."""

    def __init__(self, graph: Subgraph) -> None:
        self.tensors = list(graph.tensors)
        self.operations: list[Operation] = []
        self.producers: dict[int, Operation] = {}
        self.room = SPARE_CONSTANT_BYTES
        """For more constants. Once it is overdrawn the model is refused, and no more is rewritten."""

    def add_tensor(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_operation(self, operation: Operation) -> None:
        self.operations.append(operation)
        self.producers.update(dict.fromkeys(operation.outputs, operation))

    def add_all(self, operations: Iterable[Operation]) -> Operation:
        """Add all but the last, which is for a rule to return."""
        *earlier, last = operations
        for operation in earlier:
            self.add_operation(operation)
        return last

    def add_constant(self, values: ArrayLike, quantization: QuantParams | None = None) -> int:
        array = np.asarray(values)
        self.room -= array.nbytes
        if self.room < 0:
            raise UnsupportedOperationError("its constants would be out of all proportion to the file")
        return self.add_tensor(Tensor.constant(array, quantization))

    def add(self, like: Operation, operator: Operator, inputs: Sequence[int], output: Tensor) -> int:
        """Add an operation of the same origin as another, and return its output."""
        if len(self.operations) > MAX_OPERATIONS:
            raise UnsupportedOperationError(f"the model takes more than {MAX_OPERATIONS:,} operations")
        result = self.add_tensor(replace(output, data=None))
        self.add_operation(Operation(operator, tuple(inputs), (result,), like.origin))
        return result

    def integers(self, index: int) -> tuple[int, ...] | None:
        """The elements of a short constant."""
        return None if index == ABSENT else as_declared(self.tensors[index]).elements


Rule = Callable[[Draft, Operation], Operation | None]
"""Returns what takes the operation's place, or None to keep it. It may first add tensors and operations."""


def rewritten(graph: Subgraph, rule: Rule) -> Subgraph:
    """An operation that the rule refuses becomes opaque. One that changes nothing, or is not needed, goes."""
    with np.errstate(all="ignore"):  # A file's scales can overflow. What comes of them is clamped.
        draft = _drafted(graph, rule)
    return replace(graph, tensors=draft.tensors, operations=_needed(draft.operations, graph.outputs))


def _drafted(graph: Subgraph, rule: Rule) -> Draft:
    draft = Draft(graph)
    same_as: dict[int, int] = {}
    for operation in graph.operations:
        if not same_as.keys().isdisjoint(operation.inputs):
            operation = replace(
                operation, inputs=tuple(same_as.get(index, index) for index in operation.inputs)
            )
        try:
            operation = (draft.room >= 0 and rule(draft, operation)) or operation
        except RefusalError as refusal:
            operation = refused(operation, refusal)
        if type(operation.operator) is Identity and operation.outputs[0] not in graph.outputs:
            x, y = draft.tensors[operation.inputs[0]], draft.tensors[operation.outputs[0]]
            if (x.dtype, x.quantization) == (y.dtype, y.quantization):
                same_as[operation.outputs[0]] = operation.inputs[0]
        draft.add_operation(operation)
    return draft


def as_pass(rule: Rule) -> Callable[[Subgraph], Subgraph]:
    return functools.wraps(rule)(lambda graph: rewritten(graph, rule))


def refused(operation: Operation, refusal: RefusalError) -> Operation:
    """A copy of the error is kept, since its traceback would keep the model's file mapped."""
    return replace(operation, operator=Opaque(operation.origin.kind, refusal=refusal.detached()))


def _needed(operations: list[Operation], outputs: tuple[int, ...]) -> list[Operation]:
    """An opaque operation may do more than give its outputs."""
    wanted, kept = set(outputs), []
    for operation in reversed(operations):
        if isinstance(operation.operator, Opaque) or not wanted.isdisjoint(operation.outputs):
            kept.append(operation)
            wanted.update(operation.inputs)
    return kept[::-1]
