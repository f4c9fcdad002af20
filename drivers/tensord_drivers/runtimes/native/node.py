"""One operation of an untrusted graph. Whatever an operator reads through here has been checked."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.fixedpoint import round_away
from tensord_drivers.runtimes.native.steps.values import (
    RANGES,
    MalformedError,
    UnsupportedError,
    Value,
    require,
)
from tensord_drivers.runtimes.native.steps.window import Axis, Window
from tensord_native.packing import Array
from tensord_shm.graph import ABSENT, GraphForm, Operation, Tensor
from tensord_shm.specs import ITEM_SIZES, MAX_RANK, Shape

DTYPES = tuple(dtype for dtype, size in ITEM_SIZES.items() if size <= 8)
"""What the engine can at least move."""

ACTIVATIONS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}

_MAX_REACH = 1 << 24
_MAX_FOLDED = 4096
"""Elements. Shapes that a model computes from shapes are worked out while planning."""
_MAX_SETTING = 1 << 12
"""Strides, dilations and window sizes: small enough that their products fit 32 bits."""


@dataclass
class Scope:
    """What is known about a graph's tensors so far."""

    graph: GraphForm
    builder: Builder
    leaving: Container[int]
    """Tensors whose bytes become an output, and so keep their declared signedness."""
    sizes: Mapping[int, Shape]
    """The contents of inputs that give a shape, where known."""
    values: dict[int, Value] = field(default_factory=dict)
    size_inputs: dict[int, Shape] = field(default_factory=dict)
    """The inputs that turned out to give a shape, and the contents that the plan is for."""

    def value(self, index: int) -> Value:
        if index not in self.values:
            tensor = self.graph.tensors[index]
            if tensor.variable:
                raise UnsupportedError("it keeps state in a variable")
            check_tensor(tensor.dtype, tensor.shape)
            require(tensor.data is not None, f"it reads tensor {index} before anything has written it")
            array = file_constant(tensor)
            value = self.builder.once(index, lambda: self.builder.constant(array), any_operation=True)
            self.values[index] = replace(value, quantization=tensor.quantization)
        return self.values[index]


def check_tensor(dtype: str, shape: Shape) -> None:
    if dtype not in DTYPES:
        raise UnsupportedError(f"it has a tensor of {dtype}")
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"it has a tensor of more than {MAX_RANK} dimensions")
    if 0 in shape:
        raise UnsupportedError(f"a tensor of shape {shape} is empty")


def file_constant(tensor: Tensor) -> Array:
    """A view of the file."""
    assert tensor.data is not None
    if tensor.sparse:
        raise UnsupportedError("it has a sparse constant")
    check_tensor(tensor.dtype, tensor.shape)
    return np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape)


class Node:
    def __init__(self, scope: Scope, operation: Operation) -> None:
        self.builder = scope.builder
        self.op = operation.op
        self.input_count, self.output_count = len(operation.inputs), len(operation.outputs)
        self._scope = scope
        self._operation = operation

    def expect(self, inputs: int, optional: int = 0, outputs: int = 1) -> None:
        require(
            inputs <= self.input_count <= inputs + optional and self.output_count == outputs,
            f"it has {self.input_count} inputs and {self.output_count} outputs, not {inputs} and {outputs}",
        )

    def attribute(self, name: str, default: Any = 0) -> Any:
        value = self._operation.attributes.get(name, default)
        kinds = (int, float) if isinstance(default, float) else int if isinstance(default, int) else object
        require(isinstance(value, kinds), f"its {name} is {value!r:.40}")
        return value

    def setting(self, name: str, default: int = 0) -> int:
        """An attribute that counts something."""
        value = int(self.attribute(name, default))
        require(value > 0, f"its {name} is {value}")
        if value > _MAX_SETTING:
            raise UnsupportedError(f"its {name} is {value}, and the limit is {_MAX_SETTING}")
        return value

    def has(self, position: int) -> bool:
        return position < self.input_count and self._operation.inputs[position] != ABSENT

    def _index(self, position: int) -> int:
        require(self.has(position), f"its input {position} is missing")
        return self._operation.inputs[position]

    def declared(self, position: int) -> Tensor:
        return self._scope.graph.tensors[self._index(position)]

    def declared_output(self, position: int = 0) -> Tensor:
        return self._scope.graph.tensors[self._operation.outputs[position]]

    def input(self, position: int, dtypes: Sequence[str] = DTYPES, rank: int | None = None) -> Value:
        dtype = self.declared(position).dtype
        if dtype not in dtypes:
            raise UnsupportedError(f"it takes {dtype}")
        value = self._scope.value(self._index(position))
        if rank is not None and len(value.shape) != rank:
            raise MalformedError(f"its input {position} has the shape {value.shape}, not {rank} dimensions")
        return value

    def weights(self, position: int, dtypes: Sequence[str], rank: int | None = None) -> Array:
        """A constant of the file."""
        tensor = self.declared(position)
        if tensor.data is None or self._index(position) in self._scope.graph.inputs:
            raise UnsupportedError(f"its input {position} is not a constant")
        if tensor.dtype not in dtypes:
            raise UnsupportedError(f"its input {position} is {tensor.dtype}")
        require(rank in (None, len(tensor.shape)), f"its input {position} has the shape {tensor.shape}")
        return file_constant(tensor)

    def integers(self, position: int) -> Shape:
        """Sizes or axes, known while planning."""
        value = self.input(position, ("int32", "int64"))
        if value.buffer.data is None:
            raise UnsupportedError(f"its input {position} is known only during a run")
        require(value.size <= _MAX_FOLDED, f"its input {position} has {value.size} elements")
        return tuple(value.view().array().ravel().tolist())

    def output_shape(self, position: int) -> Shape:
        """Like `integers`, but the caller may supply it as an input. Each of its values then has a plan."""
        index, scope = self._index(position), self._scope
        if index not in scope.graph.inputs:
            return self.integers(position)
        output = self.declared_output()
        sizes = scope.size_inputs.setdefault(
            index, scope.sizes.get(index, output.default_shape or output.shape)
        )
        require(self.input(position, ("int32",)).size == len(sizes), "its output's rank is not declared")
        return sizes

    def axis(self, axis: int, rank: int) -> int:
        require(-rank <= axis < rank, f"axis {axis} is not one of {rank}")
        return axis % rank

    def result(self, shape: Shape, dtypes: Sequence[str], position: int = 0) -> Value:
        """Memory for an output, to be written by the operator's steps."""
        value = self._typed(Value.allocate(shape, self._output_dtype(position, dtypes)), position)
        if self._operation.outputs[position] not in self._scope.leaving:
            value = self.builder.preferred(value)
        return self._define(position, value)

    def moved_result(self, shape: Shape, sources: Sequence[Value], position: int = 0) -> Value:
        """Memory for an output that only copies fill. Small copies of constant sizes are made at once."""
        dtype = sources[0].dtype
        known = dtype in ("int32", "int64") and all(source.buffer.data is not None for source in sources)
        value = self.result(shape, (dtype,), position)
        if known and value.size <= _MAX_FOLDED:
            value.buffer.data = self.builder.constant(np.zeros(shape, dtype)).buffer.data
        return value

    def alias(self, value: Value) -> None:
        """The output is these bytes."""
        self._output_dtype(0, (value.dtype,))
        self._define(0, self._typed(value, 0))

    def _output_dtype(self, position: int, dtypes: Sequence[str]) -> str:
        dtype = self.declared_output(position).dtype
        if dtype not in dtypes:
            raise UnsupportedError(f"it gives {dtype}")
        return dtype

    def _typed(self, value: Value, position: int) -> Value:
        check_tensor(value.dtype, value.shape)
        return replace(value, quantization=self.declared_output(position).quantization)

    def _define(self, position: int, value: Value) -> Value:
        index = self._operation.outputs[position]
        written = index in self._scope.values or self.declared_output(position).data is not None
        require(not written, f"it writes tensor {index}, which already has a value")
        self._scope.values[index] = value
        return value

    def slide(self, shape: Shape, kernel: Shape, dilation: Shape = (1, 1)) -> Window:
        """The window that the node's padding and strides give over NHWC images."""
        padding = self.attribute("padding", None)
        require(padding in ("SAME", "VALID"), f"its padding is {padding}")
        axes = []
        for size, taps, name, spacing in zip(
            shape[1:3], kernel, ("stride_h", "stride_w"), dilation, strict=True
        ):
            axis = Axis(size, 0, taps, self.setting(name), spacing)
            if axis.reach > _MAX_REACH:
                raise UnsupportedError(f"its window spans {axis.reach:,} pixels")
            output = (size - (1 if padding == "SAME" else axis.reach)) // axis.stride + 1
            if output < 1:
                raise UnsupportedError(f"its window of {axis.reach} does not fit an input of shape {shape}")
            axes.append(axis._replace(output=output, before=max(axis.span(output) - size, 0) // 2))
        return Window(shape[0], axes[0], axes[1], shape[3])

    def limits(self, output: Value, activation: str | None = None) -> tuple[int, int]:
        """The output's range under an activation, by default the fused one."""
        activation = activation or self.attribute("fused_activation_function", "NONE")
        if activation not in ACTIVATIONS:
            raise UnsupportedError(f"it has the fused activation {activation}")
        if activation == "NONE":
            return RANGES[output.dtype]
        bounds = round_away(np.array(ACTIVATIONS[activation], np.float32) / output.scale) + output.zero_point
        low, high = bounds.clip(*RANGES[output.dtype])
        return int(low), int(high)
