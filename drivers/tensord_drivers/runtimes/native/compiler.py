"""From a subgraph to a plan: passes, once, and then the steps for each set of input shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.cost import flops
from tensord_drivers.model.description import ABSENT, MAX_OPERATIONS, Origin, Subgraph
from tensord_drivers.model.ports import default_shapes
from tensord_drivers.model.refusals import MalformedError, RefusalError, UnsupportedOperationError, require
from tensord_drivers.model.shapes import Inferred
from tensord_drivers.passes.folding import drop_idle_bounds, fold_pads, merge_transposes
from tensord_drivers.passes.layout import delay_transposes
from tensord_drivers.passes.merging import merge_split_convolutions
from tensord_drivers.passes.quantization import delay_dequantizing, dequantize_constants, fold_quantize_pairs
from tensord_drivers.passes.settling import settle_shapes
from tensord_drivers.passes.tables import look_up_before_enlarging, tabulate
from tensord_drivers.runtimes.native.node import Node, TensorScope, check_tensor
from tensord_drivers.runtimes.native.operators import emit
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.convolution.fusion import fuse
from tensord_drivers.runtimes.native.steps.plan import EnginePlan, needed
from tensord_drivers.runtimes.native.steps.values import Buffer, Value
from tensord_shm.specs import MAX_PORTS, Shape

_FOR_QUANTIZE_PAIRS = (
    delay_dequantizing,
    fold_quantize_pairs,
    delay_transposes,
    delay_dequantizing,
    dequantize_constants,
)
"""The passes for a subgraph in ONNX's manner: float operators in NCHW, between Dequantize and Quantize."""
_PASSES = (
    drop_idle_bounds,
    merge_transposes,
    fold_pads,
    merge_split_convolutions,
    tabulate,
    look_up_before_enlarging,
)


@dataclass(frozen=True)
class Attempt:
    plan: EnginePlan | None
    """None if anything was refused."""
    refusals: Mapping[Origin | None, RefusalError]
    """By the file's operator, or under None for the subgraph as a whole."""


def prepare(graph: Subgraph) -> Subgraph:
    """The subgraph in the operators that have steps, as far as it can be."""
    graph = settle_shapes(graph, default_shapes(graph))
    in_pairs = any(operation.operator.rounding == "nearest_even" for operation in graph.operations)
    for rewrite in (*_FOR_QUANTIZE_PAIRS, *_PASSES) if in_pairs else _PASSES:
        graph = rewrite(graph)
    return graph


def is_float(graph: Subgraph) -> bool:
    """Whether a prepared subgraph does more of its arithmetic on floats than on integers."""
    shapes = [tensor.usual_shape for tensor in graph.tensors]
    balance = 0
    for operation in graph.operations:
        operands = (graph.tensors[index].dtype for index in operation.inputs if index != ABSENT)
        converts = isinstance(operation.operator, ops.Quantize)
        in_float = not converts and any(dtype.startswith("float") for dtype in operands)
        balance += flops(graph, operation, shapes) * (1 if in_float else -1)
    return balance > 0


def size_inputs(graph: Subgraph) -> dict[int, Shape]:
    """The inputs in which the caller gives a shape, and their usual contents. Other contents get another plan."""
    return {
        operation.inputs[0]: graph.tensors[operation.outputs[0]].usual_shape
        for operation in graph.operations
        if isinstance(operation.operator, ops.TransposedConvolution) and operation.inputs[0] in graph.inputs
    }


def plan_subgraph(
    graph: Subgraph, shapes: Sequence[Shape], sizes: Mapping[int, Shape], builder: Builder
) -> Attempt:
    """Plan a prepared subgraph for inputs of these shapes, and go on after a refusal so as to name them all."""
    scope = TensorScope(graph, builder, _leaving(graph))
    refusals: dict[Origin | None, RefusalError] = {}
    multiply_adds: dict[int, int] = {}
    plan = None
    # Scales from a file can overflow or vanish. What is computed from them is checked or clamped.
    with np.errstate(all="ignore"):
        try:
            inputs = _declare_inputs(scope, shapes, size_inputs(graph) | dict(sizes))
            for index, operation in enumerate(graph.operations):
                builder.operation = index
                try:
                    node = Node(scope, operation)
                    if not node.fold():
                        emit(node, operation.operator)
                        multiply_adds[index] = operation.operator.multiply_adds(node.operands, node.shapes[0])
                except RefusalError as refusal:
                    # After a refusal shapes are guesses, and a contradiction proves nothing.
                    if not (refusals and isinstance(refusal, MalformedError)):
                        refusals.setdefault(operation.origin, refusal.detached())
                    for output in operation.outputs:
                        _stand_in(scope, output)
            if not refusals:
                plan = _finish(scope, inputs, multiply_adds)
        except RefusalError as refusal:
            refusals[None] = refusal.detached()
    return Attempt(plan, refusals)


def _leaving(graph: Subgraph) -> set[int]:
    leaving = set(graph.outputs)
    for operation in reversed(graph.operations):
        if isinstance(operation.operator, ops.Identity) and leaving.intersection(operation.outputs):
            leaving.add(operation.inputs[0])
    return leaving


def _declare_inputs(scope: TensorScope, shapes: Sequence[Shape], sizes: Mapping[int, Shape]) -> list[Value]:
    graph = scope.graph
    if len(graph.operations) > MAX_OPERATIONS:
        raise UnsupportedOperationError(f"it has more than {MAX_OPERATIONS:,} operations")
    if max(len(graph.inputs), len(graph.outputs)) > MAX_PORTS:
        raise UnsupportedOperationError(f"it has more than {MAX_PORTS} inputs or outputs")
    require(graph.outputs, "it has no outputs")
    for index, shape in zip(graph.inputs, shapes, strict=True):
        tensor = graph.tensors[index]
        require(index not in scope.values, f"tensor {index} is two of its inputs")
        check_tensor(tensor.dtype, shape)
        scope.values[index] = replace(Value.allocate(shape, tensor.dtype), quantization=tensor.quantization)
        scope.known[index] = Inferred(tuple(shape), sizes.get(index))
    return [scope.values[index] for index in graph.inputs]


def _stand_in(scope: TensorScope, index: int) -> None:
    tensor = scope.graph.tensors[index]
    shape = tuple(max(size, 1) for size in tensor.usual_shape)
    scope.known[index] = Inferred(shape)
    scope.values[index] = Value(
        buffer=Buffer(0), shape=shape, dtype=tensor.dtype, quantization=tensor.quantization
    )


def _finish(scope: TensorScope, inputs: Sequence[Value], multiply_adds: Mapping[int, int]) -> EnginePlan:
    """A result is computed straight into the client's buffer, unless a step would read it back from there."""
    builder = scope.builder
    results = [scope.value(index) for index in scope.graph.outputs]
    builder.steps = needed(builder.steps, results)
    private = {value.buffer for value in inputs}.union(*(step.reads for step in builder.steps))
    buffers = [value.buffer for value in results]
    outputs = []
    for value in results:
        shared = value.buffer in private or buffers.count(value.buffer) > 1
        if shared or value.flipped or value.buffer.data is not None:
            outputs.append(replace(value.like(value.shape), flipped=False))
            builder.copy(value.view(), outputs[-1].view())
        else:
            outputs.append(value)
    threads = builder.threads if builder.parallel else 1
    return EnginePlan(fuse(builder.steps, outputs, threads), inputs, outputs, threads, multiply_adds)
