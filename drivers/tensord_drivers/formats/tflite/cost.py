"""What one run of a TFLite subgraph takes, whichever runtime makes it."""

import itertools
import math
from collections.abc import Mapping, Sequence

from tensord_drivers.formats.tflite import shape_rules
from tensord_drivers.formats.tflite.reader import TfliteModel
from tensord_drivers.formats.tflite.schema import CUSTOM_PREFIX
from tensord_drivers.formats.tflite.shapes import infer_shapes
from tensord_shm.graph import ABSENT, GraphForm, Operation
from tensord_shm.specs import ITEM_SIZES, Cost, Shape

_MAX_NESTING = 16
_MAX_FIGURE = 2**63 - 1
"""A file can claim any shapes, and the figures must still fit a message."""

_FREE = Cost(flops=0, working_bytes=0)
_ELEMENTWISE = frozenset((*shape_rules.UNARY, *shape_rules.BROADCASTING, "SELECT")) - {"CAST"}
_RECURRENT = frozenset((
    "RNN", "LSTM", "SVDF", "UNIDIRECTIONAL_SEQUENCE_RNN", "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "BIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_LSTM",
))  # fmt: skip


def estimate_cost(model: TfliteModel, subgraph: int, shapes: Mapping[int, Shape]) -> Cost:
    """The cost when the inputs, named by their tensor's index, have these shapes.

    A multiply-add is two FLOPs, and an element of an elementwise result, a pooling window or a reduction is
    one. Moving data is free. A loop's body counts once, and a branch as its dearer side.

    The working memory is the peak of the activations that are alive together, inputs, outputs and state
    included. A runtime's scratch memory comes on top.
    """
    return _Estimator(model).subgraph(subgraph, shapes, depth=0)


class _Estimator:
    def __init__(self, model: TfliteModel) -> None:
        self._model = model
        self._called: dict[int, Cost] = {}

    def subgraph(self, index: int, input_shapes: Mapping[int, Shape], depth: int) -> Cost:
        graph = self._model.subgraphs[index]
        shapes = infer_shapes(graph, input_shapes, strict=False)
        operations, weights = _without_weight_preparation(graph)
        callees = [self._callees(operation, depth) for operation in operations]
        flops = sum(_flops(operation, graph, shapes) for operation in operations)
        live = _live_bytes(graph, operations, shapes, weights)
        peak = max(here + callee.working_bytes for here, callee in zip(live, [*callees, _FREE], strict=True))
        return Cost(
            flops=min(flops + sum(callee.flops for callee in callees), _MAX_FIGURE),
            working_bytes=min(peak, _MAX_FIGURE),
        )

    def _callees(self, operation: Operation, depth: int) -> Cost:
        if operation.op == "CALL_ONCE" or operation.op.startswith(CUSTOM_PREFIX) or depth >= _MAX_NESTING:
            return _FREE
        costs = []
        for name, index in operation.attributes.items():
            if name.endswith("subgraph_index"):
                if index not in self._called:
                    self._called[index] = _FREE  # Ends a recursion.
                    self._called[index] = self.subgraph(index, {}, depth + 1)
                costs.append(self._called[index])
        if not costs:
            return _FREE
        flops = [cost.flops for cost in costs]
        return Cost(
            flops=max(flops) if operation.op == "IF" else sum(flops),
            working_bytes=max(cost.working_bytes for cost in costs),
        )


def _without_weight_preparation(graph: GraphForm) -> tuple[list[Operation], set[int]]:
    """The operations of a run, and the weights. Runtimes expand float16 and sparse weights only once."""
    weights = {index for index, tensor in enumerate(graph.tensors) if tensor.data is not None}
    operations = []
    for operation in graph.operations:
        if operation.op in ("DEQUANTIZE", "DENSIFY") and weights.issuperset(operation.inputs):
            weights.update(operation.outputs)
        else:
            operations.append(operation)
    return operations, weights


def _live_bytes(
    graph: GraphForm, operations: Sequence[Operation], shapes: Sequence[Shape], weights: set[int]
) -> list[int]:
    """The bytes in use during each operation, and after the last."""
    end = len(operations)
    state = [index for index, tensor in enumerate(graph.tensors) if tensor.variable]
    first = dict.fromkeys((*graph.inputs, *state), 0)
    last = {}
    for step, operation in enumerate(operations):
        for index in (*operation.inputs, *operation.outputs):
            first.setdefault(index, step)
            last[index] = step
    last.update(dict.fromkeys((*graph.inputs, *graph.outputs, *state), end))
    changes = [0] * (end + 2)
    for index in first.keys() - weights - {ABSENT}:
        nbytes = math.prod(shapes[index]) * ITEM_SIZES.get(graph.tensors[index].dtype, 1)
        changes[first[index]] += nbytes
        changes[last[index] + 1] -= nbytes
    return list(itertools.accumulate(changes[:-1]))


def _flops(operation: Operation, graph: GraphForm, shapes: Sequence[Shape]) -> int:
    if not operation.inputs or not operation.outputs:
        return 0
    op, options = operation.op, operation.attributes
    # Padded, since nothing has checked that a file's operators have their operands.
    inputs = [() if index == ABSENT else shapes[index] for index in (*operation.inputs, ABSENT, ABSENT)]
    x, weights = inputs[:2]
    results = math.prod(shapes[operation.outputs[0]])
    if op in ("CONV_2D", "FULLY_CONNECTED"):
        return 2 * results * math.prod(weights[1:])
    if op in ("DEPTHWISE_CONV_2D", "CONV_3D"):
        return 2 * results * math.prod(weights[:-1])
    if op in ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"):
        return 2 * math.prod(inputs[2]) * math.prod(weights[:-1])
    if op == "CUSTOM:Convolution2DTransposeBias":
        return 2 * math.prod(x) * math.prod(weights[:-1])
    if op == "BATCH_MATMUL":
        return 2 * results * math.prod(x[-2:-1] if options.get("adj_x") else x[-1:])
    if op in _RECURRENT:
        matrices = [i for i in operation.inputs[1:] if i != ABSENT and not graph.tensors[i].variable]
        return 2 * math.prod(x[:-1]) * sum(math.prod(shapes[i]) for i in matrices if len(shapes[i]) == 2)
    if op in shape_rules.POOLS:
        return results * abs(int(options.get("filter_height", 0) * options.get("filter_width", 0)))
    if op in shape_rules.REDUCTIONS:
        return math.prod(x)
    if op == "RESIZE_BILINEAR":
        return 2 * 4 * results
    return results if op in _ELEMENTWISE else 0
