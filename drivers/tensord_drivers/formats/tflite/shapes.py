"""Shape inference over TFLite operators.

Converted models compute shapes at run time, as in SHAPE, STRIDED_SLICE, PACK, RESHAPE. So the elements
of short integer tensors are followed along with the shapes.
"""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_drivers.formats.tflite.shape_rules import MAX_TRACKED, RULES, Operands, subscripts
from tensord_drivers.formats.tflite.sizes import UNKNOWN, ShapeError, is_known
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.graph import ABSENT, GraphForm, Operation, Tensor
from tensord_shm.specs import Shape

INDEX_DTYPES = ("int32", "int64")

_MAX_RANK = 32
_MAX_SIZE = 2**31 - 1
_ARITHMETIC = {"ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul}
_MALFORMED = (LookupError, TypeError, ValueError, ArithmeticError)
"""What a rule raises when a file gives an operator too few operands, or options of the wrong kind."""


@dataclass(frozen=True)
class Inferred:
    shape: Shape
    elements: tuple[int, ...] | None = None


def infer_outputs(op: str, operands: Operands) -> list[Inferred]:
    """What is known of an operator's outputs, or ShapeError. The operator must be in RULES."""
    try:
        result = RULES[op](operands)
        shapes = result if isinstance(result, list) else [result] * operands.output_count
        (first, *_) = shapes
        tracked = len(first) <= 1 and 0 < math.prod(first) <= MAX_TRACKED
        elements = _elements(op, operands) if tracked else None
    except _MALFORMED as error:
        raise ShapeError(f"{op} cannot take operands of the shapes {list(operands.shapes[:8])}") from error
    if len(shapes) != operands.output_count:
        raise ShapeError(f"{op} has {len(shapes)} outputs, not {operands.output_count}")
    for shape in shapes:
        if len(shape) > _MAX_RANK or any(size < 0 or size > _MAX_SIZE for size in shape):
            raise ShapeError(f"the result would have the shape {shape}")
    return [Inferred(shape, elements) for shape in shapes]


def tracked_elements(constant: NDArray[Any]) -> tuple[int, ...] | None:
    if constant.size > MAX_TRACKED or constant.dtype.kind != "i" or constant.itemsize < 4:
        return None
    return tuple(map(_bounded, constant.ravel().tolist()))


def _constant_elements(tensor: Tensor) -> tuple[int, ...] | None:
    if tensor.data is None or tensor.sparse or tensor.dtype not in INDEX_DTYPES:
        return None
    return tracked_elements(np.frombuffer(tensor.data, tensor.dtype))


def stored_shape(tensor: Tensor) -> Shape:
    return tensor.default_shape or tuple(map(abs, tensor.shape))


def infer_shapes(graph: GraphForm, shapes: Mapping[int, Shape], *, strict: bool = True) -> list[Shape]:
    """Every tensor's shape when the inputs, named by their tensor's index, have these shapes.

    A size that only the data decides is the one that the file stores. Shapes that do not fit an operator
    raise InvalidArgumentError if `strict`; otherwise they are estimated, as for an operator without a rule.
    """
    stored = [stored_shape(tensor) for tensor in graph.tensors]
    known = [Inferred(shape, _constant_elements(t)) for shape, t in zip(stored, graph.tensors, strict=True)]
    for index, shape in shapes.items():
        known[index] = Inferred(tuple(shape))
    for position, operation in enumerate(graph.operations):
        inputs = [Inferred(()) if index == ABSENT else known[index] for index in operation.inputs]
        outputs = None
        if operation.op in RULES:
            operands = Operands(
                [x.shape for x in inputs],
                [x.elements for x in inputs],
                operation.attributes,
                len(operation.outputs),
            )
            try:
                outputs = infer_outputs(operation.op, operands)
            except ShapeError as error:
                if strict:
                    raise InvalidArgumentError(
                        f"inputs of the shapes {list(shapes.values())} do not fit "
                        f"operator {position} ({operation.op}): {error}"
                    ) from None
        for index, output in zip(
            operation.outputs, outputs or _estimate(operation, stored, inputs), strict=True
        ):
            integer = graph.tensors[index].dtype in INDEX_DTYPES
            known[index] = output if integer else Inferred(output.shape)
    return [_settled(entry.shape, shape) for entry, shape in zip(known, stored, strict=True)]


def _settled(shape: Shape, stored: Shape) -> Shape:
    if is_known(shape):
        return shape
    guesses = stored if len(stored) == len(shape) else (1,) * len(shape)
    return tuple(guess if size is UNKNOWN else size for size, guess in zip(shape, guesses, strict=True))


def _estimate(operation: Operation, stored: list[Shape], inputs: list[Inferred]) -> list[Inferred]:
    """Take each output to grow as the first input does, along the axes where the file has them alike."""
    shapes = [stored[index] for index in operation.outputs]
    if inputs and operation.inputs[0] != ABSENT:
        before, now = stored[operation.inputs[0]], inputs[0].shape
        for i, shape in enumerate(shapes):
            resized = [
                new if size == old else size for size, old, new in zip(shape, before, now, strict=False)
            ]
            shapes[i] = (*resized, *shape[len(resized) :])
    return [Inferred(shape) for shape in shapes]


def _elements(op: str, operands: Operands) -> tuple[int, ...] | None:
    """The elements of a scalar or vector result, if the operator is one that shapes are computed with."""
    if op == "SHAPE":
        return operands.shapes[0]
    if op == "RANK":
        return (len(operands.shapes[0]),)
    if op in ("PACK", "CONCATENATION") and any(operands.elements):
        return tuple(x for index in range(len(operands.shapes)) for x in operands.integers(index))
    first = operands.elements[0]
    if first is None or len(operands.shapes[0]) > 1:
        return None
    if op in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "CAST"):
        return first
    if op in _ARITHMETIC and operands.option("fused_activation_function") in (0, "NONE"):
        second = operands.integers(1)
        count = max(len(first), len(second))
        pairs = ((first[i % len(first)], second[i % len(second)]) for i in range(count))
        return tuple(_bounded(_ARITHMETIC[op](a, b)) for a, b in pairs)
    if not all(elements and is_known(elements) for elements in operands.elements[1:]):
        return None
    if op == "REDUCE_PROD":
        return (_bounded(math.prod(first)),)
    if op == "GATHER":
        return tuple(first[index] for index in operands.integers(1))
    if op == "SLICE":
        (start,), (length,) = operands.integers(1), operands.integers(2)
        return first[start:] if length < 0 else first[start : start + length]
    if op == "STRIDED_SLICE":
        (item,) = (item for item in subscripts(operands) if item is not None)
        return first[item] if isinstance(item, slice) else (first[item],)
    return None


def _bounded(value: int) -> int:
    """Unchecked, a chain of multiplications would double the number's length at each step."""
    return UNKNOWN if abs(value) > _MAX_SIZE else value
