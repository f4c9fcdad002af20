"""From a TFLite subgraph to a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensord_drivers.runtimes.native.idle_bounds import idle_bounds
from tensord_drivers.runtimes.native.node import Node, Scope, check_tensor
from tensord_drivers.runtimes.native.operators import OPERATORS
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.fusion import fuse
from tensord_drivers.runtimes.native.steps.plan import Plan, needed
from tensord_drivers.runtimes.native.steps.values import (
    Buffer,
    MalformedError,
    RefusalError,
    UnsupportedError,
    Value,
    require,
)
from tensord_shm.graph import GraphForm
from tensord_shm.specs import MAX_PORTS, Shape

_MAX_OPERATIONS = 100_000
_RELABELLING = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


@dataclass(frozen=True)
class Lowered:
    plan: Plan | None
    """None if anything was refused."""
    refusals: Mapping[int | None, RefusalError]
    """By operation, or under None for the graph as a whole."""
    size_inputs: Mapping[int, Shape]
    """The input tensors whose contents the plan depends on, with those contents."""


def lower(graph: GraphForm, shapes: Sequence[Shape], sizes: Mapping[int, Shape], builder: Builder) -> Lowered:
    """Plan for inputs of these shapes, and go on after a refusal so as to name them all."""
    scope = Scope(graph, builder, _leaving(graph), sizes)
    refusals: dict[int | None, RefusalError] = {}
    plan = None
    # Scales from a file can overflow or vanish. What is computed from them is checked or clamped.
    with np.errstate(all="ignore"):
        try:
            inputs = _declare_inputs(scope, shapes)
            idle = idle_bounds(graph)
            for index, operation in enumerate(graph.operations):
                builder.operation = index
                try:
                    node = Node(scope, operation)
                    if index in idle:
                        node.alias(node.input(0, ("float32",)))
                    elif operation.op in OPERATORS:
                        OPERATORS[operation.op](node)
                    else:
                        raise UnsupportedError("")
                except RefusalError as refusal:
                    # After a refusal shapes are guesses, and a contradiction proves nothing.
                    if not (refusals and isinstance(refusal, MalformedError)):
                        refusals[index] = type(refusal)(*refusal.args)
                    for output in operation.outputs:
                        scope.values.setdefault(output, _stand_in(graph, output))
            if not refusals:
                plan = _finish(scope, inputs)
        except RefusalError as refusal:
            refusals[None] = type(refusal)(*refusal.args)
    return Lowered(plan, refusals, scope.size_inputs)


def _leaving(graph: GraphForm) -> set[int]:
    leaving = set(graph.outputs)
    for operation in reversed(graph.operations):
        if operation.op in _RELABELLING and leaving.intersection(operation.outputs):
            leaving.update(operation.inputs[:1])
    return leaving


def _declare_inputs(scope: Scope, shapes: Sequence[Shape]) -> list[Value]:
    graph = scope.graph
    if len(graph.operations) > _MAX_OPERATIONS:
        raise UnsupportedError(f"it has more than {_MAX_OPERATIONS:,} operations")
    if max(len(graph.inputs), len(graph.outputs)) > MAX_PORTS:
        raise UnsupportedError(f"it has more than {MAX_PORTS} inputs or outputs")
    require(graph.outputs, "it has no outputs")
    for index, shape in zip(graph.inputs, shapes, strict=True):
        tensor = graph.tensors[index]
        require(index not in scope.values, f"tensor {index} is two of its inputs")
        check_tensor(tensor.dtype, shape)
        scope.values[index] = replace(Value.allocate(shape, tensor.dtype), quantization=tensor.quantization)
    return [scope.values[index] for index in graph.inputs]


def _stand_in(graph: GraphForm, index: int) -> Value:
    tensor = graph.tensors[index]
    shape = tuple(max(size, 1) for size in tensor.default_shape or tensor.shape)
    return Value(buffer=Buffer(0), shape=shape, dtype=tensor.dtype, quantization=tensor.quantization)


def _finish(scope: Scope, inputs: Sequence[Value]) -> Plan:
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
    return Plan(fuse(builder.steps, outputs, threads), inputs, outputs, threads)
