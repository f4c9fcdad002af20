"""Shape inference.

Converted models compute shapes at run time, as in ShapeOf, StridedSlice, Pack, Reshape. So the elements
of short integer tensors are followed along with the shapes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensord_drivers.model.description import ABSENT, Operation, Subgraph, Tensor
from tensord_drivers.model.operators import (
    ANY_NUMBER,
    MAX_TRACKED,
    Binary,
    Opaque,
    Operands,
    Operator,
    ShapeOf,
)
from tensord_drivers.model.refusals import MISFIT_ERRORS, MalformedError, RefusalError
from tensord_drivers.model.sizes import UNKNOWN, is_known, with_unknowns
from tensord_shm.specs import Shape

INDEX_DTYPES = ("int32", "int64")

_MAX_RANK = 32
_MAX_SIZE = 2**31 - 1


class Inferred(NamedTuple):
    """What is known of a tensor before a run."""

    shape: Shape
    elements: tuple[int, ...] | None = None


class ShapeInference(NamedTuple):
    known: list[Inferred]
    """Of each tensor."""
    shapes: list[Shape]
    """The same shapes, with the file's size in place of each that is UNKNOWN."""
    failures: dict[int, RefusalError]
    """By operation. Its outputs are estimated, as an opaque operator's are."""


def holds_indices(tensor: Tensor) -> bool:
    return tensor.dtype in INDEX_DTYPES and tensor.quantization is None


def as_declared(tensor: Tensor) -> Inferred:
    short = tensor.data is not None and not tensor.sparse and math.prod(tensor.shape) <= MAX_TRACKED
    elements = tuple(tensor.array.ravel().tolist()) if short and holds_indices(tensor) else None
    return Inferred(tensor.usual_shape, elements)


def operands_of(inputs: Sequence[Inferred | None], output_count: int) -> Operands:
    return Operands([x.shape if x else () for x in inputs], [x and x.elements for x in inputs], output_count)


def infer_outputs(
    operator: Operator, inputs: Sequence[Inferred | None], output_count: int, *, indices: bool
) -> list[Inferred]:
    """What is known of the outputs, or MalformedError. `indices` says that they are plain integers."""
    fewest, most = operator.arity
    needed = inputs if most == ANY_NUMBER else inputs[:fewest]
    if not isinstance(operator, Opaque) and not (fewest <= len(inputs) <= most and all(needed)):
        raise MalformedError(f"it has {sum(map(bool, inputs))} inputs, not {fewest}")
    op = operands_of(inputs, output_count)
    try:
        result = operator.shape(op)
        shapes = result if isinstance(result, list) else [result]
        if not len(shapes) == output_count > 0:
            raise MalformedError(f"it has {output_count} outputs, not {len(shapes)}")
        for shape in shapes:
            if len(shape) > _MAX_RANK or any(size < 0 or size > _MAX_SIZE for size in shape):
                raise MalformedError(f"the result would have the shape {shape}")
        # PyTorch's exports choose sizes by comparing them.
        compares = isinstance(operator, Binary) and operator.function == "EQUAL"
        elements = _elements(operator, op, shapes[0]) if indices or compares else None
    except MISFIT_ERRORS as error:
        raise MalformedError(f"it cannot take operands of the shapes {list(op.shapes[:8])}") from error
    return [Inferred(shape, elements) for shape in shapes]


def _elements(operator: Operator, op: Operands, result: Shape) -> tuple[int, ...] | None:
    if isinstance(operator, ShapeOf):
        return op.shapes[0]
    if not any(op.elements) or not all(0 < math.prod(shape) <= MAX_TRACKED for shape in (*op.shapes, result)):
        return None
    if not all(is_known(op.integers(i)) for i in operator.sizing if i < len(op.shapes)):
        return None
    arrays = [np.array(op.integers(i), object).reshape(shape) for i, shape in enumerate(op.shapes)]
    if (array := operator.evaluate(op, arrays, result)) is None:
        return None
    # Unchecked, a chain of multiplications would double the number's length at each step.
    return tuple(x if abs(x) <= _MAX_SIZE else UNKNOWN for x in np.asarray(array, object).flat)


def infer(graph: Subgraph, shapes: Sequence[Shape] | None = None) -> ShapeInference:
    """For inputs of these shapes, in which sizes may be DYNAMIC, or else of their usual ones."""
    known = [as_declared(tensor) for tensor in graph.tensors]
    for index, shape in zip(graph.inputs, shapes or (), strict=False):
        known[index] = Inferred(with_unknowns(shape))
    failures = {}
    for position, operation in enumerate(graph.operations):
        inputs = [None if index == ABSENT else known[index] for index in operation.inputs]
        indices = all(holds_indices(graph.tensors[index]) for index in operation.outputs)
        try:
            outputs = infer_outputs(operation.operator, inputs, len(operation.outputs), indices=indices)
        except NotImplementedError:
            outputs = _estimate(graph, operation, inputs)
        except MalformedError as error:
            failures[position] = error.detached()
            outputs = _estimate(graph, operation, inputs)
        for index, output in zip(operation.outputs, outputs, strict=True):
            known[index] = output
    return ShapeInference(
        known, [_guessed(x.shape, t) for x, t in zip(known, graph.tensors, strict=True)], failures
    )


def _guessed(shape: Shape, tensor: Tensor) -> Shape:
    if is_known(shape):
        return shape
    guesses = tensor.usual_shape if len(tensor.shape) == len(shape) else (1,) * len(shape)
    return tuple(guess if size is UNKNOWN else size for size, guess in zip(shape, guesses, strict=True))


def _estimate(graph: Subgraph, operation: Operation, inputs: Sequence[Inferred | None]) -> list[Inferred]:
    """Take each output to grow as the first input does, along the axes where the file has them alike."""
    outputs = [graph.tensors[index] for index in operation.outputs]
    if not inputs or inputs[0] is None:
        return [Inferred(tensor.usual_shape) for tensor in outputs]
    before, now = graph.tensors[operation.inputs[0]].usual_shape, inputs[0].shape
    settled = all(is_known(x.shape) for x in inputs if x)
    results = []
    for tensor in outputs:
        shape = tensor.usual_shape if settled else with_unknowns(tensor.shape)
        sizes = zip(shape, tensor.usual_shape, before, now, strict=False)
        grown = [new if usual == old and size is not UNKNOWN else size for size, usual, old, new in sizes]
        results.append(Inferred((*grown, *shape[len(grown) :])))
    return results
