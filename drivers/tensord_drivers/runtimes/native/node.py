"""One operation of an untrusted model, as its emitter sees it. Whatever is read through here has been checked."""

import copy
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import ABSENT, Operation, Subgraph, Tensor
from tensord_drivers.model.refusals import UnsupportedOperationError, require
from tensord_drivers.model.shapes import Inferred, as_declared, holds_indices, infer_outputs, operands_of
from tensord_drivers.model.sizes import is_known
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_drivers.runtimes.native.steps.window import Axis, Window
from tensord_native.packing import Array
from tensord_shm.specs import ITEM_SIZES, MAX_RANK, Shape

DTYPES = tuple(dtype for dtype, size in ITEM_SIZES.items() if size <= 8)
"""What the engine can at least move."""

_MAX_REACH = 1 << 24
_MAX_SETTING = 1 << 12
"""Strides, dilations and window sizes: small enough that their products fit 32 bits."""


@dataclass
class TensorScope:
    """What is known about a subgraph's tensors so far."""

    graph: Subgraph
    builder: Builder
    leaving: Container[int]
    """Tensors whose bytes become an output, and so keep their declared signedness."""
    values: dict[int, Value] = field(default_factory=dict)
    known: dict[int, Inferred] = field(default_factory=dict)

    def value(self, index: int) -> Value:
        if index not in self.values:
            tensor = self.graph.tensors[index]
            array = _constant(tensor)
            value = self.builder.once(index, lambda: self.builder.constant(array), any_operation=True)
            self.values[index] = replace(value, quantization=tensor.quantization)
        return self.values[index]


def check_tensor(dtype: str, shape: Shape) -> None:
    if dtype not in DTYPES:
        raise UnsupportedOperationError(f"it has a tensor of {dtype}")
    if len(shape) > MAX_RANK:
        raise UnsupportedOperationError(f"it has a tensor of more than {MAX_RANK} dimensions")
    if 0 in shape:
        raise UnsupportedOperationError(f"a tensor of shape {shape} is empty")


def check_settings(**settings: int) -> None:
    """For attributes that count something."""
    for name, value in settings.items():
        require(value > 0, f"its {name} is {value}")
        if value > _MAX_SETTING:
            raise UnsupportedOperationError(f"its {name} is {value}, and the limit is {_MAX_SETTING}")


def _constant(tensor: Tensor) -> Array:
    if tensor.variable or tensor.sparse:
        raise UnsupportedOperationError(
            "it has a sparse constant" if tensor.sparse else "it keeps state in a variable"
        )
    check_tensor(tensor.dtype, tensor.shape)
    require(tensor.data is not None, "nothing writes one of its tensors")
    return tensor.array


class Node:
    """The operator's shape rule has accepted the operands, so an emitter checks only what the engine adds."""

    def __init__(self, scope: TensorScope, operation: Operation) -> None:
        if isinstance(operator := operation.operator, ops.Opaque):
            raise copy.copy(operator.refusal) or UnsupportedOperationError("")
        self.builder = scope.builder
        self._scope, self._operation, self._tensors = scope, operation, scope.graph.tensors
        inputs = [
            None if i == ABSENT else scope.known.get(i) or as_declared(self._tensors[i])
            for i in operation.inputs
        ]
        indices = all(holds_indices(self._tensors[index]) for index in operation.outputs)
        self._results = infer_outputs(operator, inputs, len(operation.outputs), indices=indices)
        self.operands = operands_of(inputs, len(operation.outputs))
        self.shapes = [result.shape for result in self._results]
        """Of the outputs."""
        sizing = (self.operands.integers(position) for position in operator.sizing if self.has(position))
        if not all(map(is_known, (*self.shapes, *sizing))):
            raise UnsupportedOperationError("its output's shape or order is known only during a run")
        scope.known.update(zip(operation.outputs, self._results, strict=True))

    def fold(self) -> bool:
        """Make the output a constant if its elements are known, as those of a shape are."""
        shape, elements = self._results[0]
        if elements is None or not is_known(elements):
            return False
        self.alias(
            self.builder.constant(np.array(elements).astype(self.declared_output().dtype).reshape(shape))
        )
        return True

    def has(self, position: int) -> bool:
        return position < len(self._operation.inputs) and self._operation.inputs[position] != ABSENT

    def declared(self, position: int) -> Tensor:
        return self._tensors[self._operation.inputs[position]]

    def declared_output(self, position: int = 0) -> Tensor:
        return self._tensors[self._operation.outputs[position]]

    def input(self, position: int, dtypes: Sequence[str] = DTYPES) -> Value:
        if (dtype := self.declared(position).dtype) not in dtypes:
            raise UnsupportedOperationError(f"it takes {dtype}")
        return self._scope.value(self._operation.inputs[position])

    def weights(self, position: int, dtypes: Sequence[str]) -> Array:
        """A view of a constant."""
        tensor = self.declared(position)
        if tensor.data is None:
            raise UnsupportedOperationError(f"its input {position} is not a constant")
        if tensor.dtype not in dtypes:
            raise UnsupportedOperationError(f"its input {position} is {tensor.dtype}")
        return _constant(tensor)

    def result(self, dtypes: Sequence[str], position: int = 0) -> Value:
        """Memory for an output, to be written by the operator's steps."""
        value = Value.allocate(self.shapes[position], self._output_dtype(position, dtypes))
        leaves = self._operation.outputs[position] in self._scope.leaving
        return self._define(position, value if leaves else self.builder.preferred(value))

    def alias(self, value: Value) -> None:
        """The output is these bytes."""
        self._output_dtype(0, (value.dtype,))
        self._define(0, value.reshaped(*self.shapes[0]))

    def _output_dtype(self, position: int, dtypes: Sequence[str]) -> str:
        if (dtype := self.declared_output(position).dtype) not in dtypes:
            raise UnsupportedOperationError(f"it gives {dtype}")
        return dtype

    def _define(self, position: int, value: Value) -> Value:
        check_tensor(value.dtype, value.shape)
        value = replace(value, quantization=self.declared_output(position).quantization)
        self._scope.values[self._operation.outputs[position]] = value
        return value


def slide(operator: ops.Sliding, image: Shape, kernel: Shape) -> Window:
    """The operator's windows, in numbers that the engine's 32 bits hold."""
    check_settings(stride=max(operator.stride), dilation=max(operator.dilation))
    counts, margins = operator.windows(image, kernel)[1:], operator.margins(image, kernel)
    befores = [before for before, _ in margins]
    down, across = map(Axis, image[1:3], counts, kernel, operator.stride, operator.dilation, befores)
    if (reach := max(down.reach, across.reach, *margins[0], *margins[1])) > _MAX_REACH:
        raise UnsupportedOperationError(f"its window or its padding spans {reach:,} pixels")
    return Window(image[0], down, across, image[3])
