"""What one run of a subgraph takes, whichever runtime makes it."""

import contextlib
import math
from collections.abc import Sequence

from tensord_drivers.model.description import ABSENT, Model, Operation, Subgraph
from tensord_drivers.model.liveness import live_bytes
from tensord_drivers.model.operators import Dequantize, Opaque, Operands
from tensord_drivers.model.shapes import infer
from tensord_shm.specs import ITEM_SIZES, Cost, Shape

_MAX_NESTING = 16
_MAX_FIGURE = 2**63 - 1
"""A file can claim any shapes, and the figures must still fit a message."""

_FREE = Cost(flops=0, working_bytes=0)


def estimate_cost(model: Model, subgraph: int = 0, shapes: Sequence[Shape] | None = None) -> Cost:
    """The cost for inputs of these shapes. A loop's body counts once, and a branch as its dearer side.

    The working memory is the peak of the activations that are alive together, inputs, outputs and state
    included. A runtime's scratch memory comes on top.
    """
    called: dict[int, Cost] = {}

    def of_subgraph(graph: Subgraph, input_shapes: Sequence[Shape] | None, depth: int) -> Cost:
        shapes = infer(graph, input_shapes).shapes
        operations, weights = _without_weight_preparation(graph)
        callees = [of_callees(operation, depth) for operation in operations]
        total = sum(flops(graph, each, shapes) for each in operations) + sum(each.flops for each in callees)
        live = _live_bytes(graph, operations, shapes, weights)
        peak = max(
            here + callee.working_bytes for here, callee in zip(live, [_FREE, *callees, _FREE], strict=True)
        )
        return Cost(flops=min(total, _MAX_FIGURE), working_bytes=min(peak, _MAX_FIGURE))

    def of_callees(operation: Operation, depth: int) -> Cost:
        operator = operation.operator
        if not isinstance(operator, Opaque) or not operator.calls or depth >= _MAX_NESTING:
            return _FREE
        for index in operator.calls:
            if index not in called:
                called[index] = _FREE  # Ends a recursion.
                called[index] = of_subgraph(model.subgraphs[index], None, depth + 1)
        each = [called[index].flops for index in operator.calls]
        peak = max(called[index].working_bytes for index in operator.calls)
        return Cost(flops=max(each) if operator.chooses else sum(each), working_bytes=peak)

    return of_subgraph(model.subgraphs[subgraph], shapes, depth=0)


def flops(graph: Subgraph, operation: Operation, shapes: Sequence[Shape]) -> int:
    """State is left out, so that a recurrent operator does not take it for weights."""
    inputs = [
        () if index == ABSENT or graph.tensors[index].variable else shapes[index]
        for index in operation.inputs
    ]
    with contextlib.suppress(IndexError):  # An operation that lacks an operand or a dimension never runs.
        operands = Operands(inputs, [None] * len(inputs), len(operation.outputs))
        return operation.operator.flops(operands, shapes[operation.outputs[0]])
    return 0


def _without_weight_preparation(graph: Subgraph) -> tuple[list[Operation], set[int]]:
    """The operations of a run, and the weights. Runtimes expand float16 and sparse weights only once."""
    weights = {index for index, tensor in enumerate(graph.tensors) if tensor.data is not None}
    operations = []
    for operation in graph.operations:
        expands = isinstance(operation.operator, Dequantize) or operation.origin.kind == "DENSIFY"
        if expands and weights.issuperset(operation.inputs):
            weights.update(operation.outputs)
        else:
            operations.append(operation)
    return operations, weights


def _live_bytes(
    graph: Subgraph, operations: Sequence[Operation], shapes: Sequence[Shape], weights: set[int]
) -> list[int]:
    """The bytes in use before the first operation, during each, and after the last."""
    given = (*graph.inputs, *(index for index, tensor in enumerate(graph.tensors) if tensor.variable))
    sizes = {
        index: math.prod(shapes[index]) * ITEM_SIZES.get(tensor.dtype, 1)
        for index, tensor in enumerate(graph.tensors)
        if index not in weights
    }
    return live_bytes(
        [given, *(each.inputs + each.outputs for each in operations), given + graph.outputs], sizes
    )
