"""Operators that only rearrange elements: as strided copies, or as no step at all."""

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import QUANTIZED
from tensord_drivers.model.refusals import UnsupportedOperationError, require
from tensord_drivers.model.sizes import inserted
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.steps.values import View


def relabel(node: Node, operator: ops.Identity) -> None:
    node.alias(node.input(0))


def _extract(node: Node, view: View, position: int = 0) -> None:
    node.builder.copy(view, node.result((view.value.dtype,), position).reshaped(*view.shape).view())


def transpose(node: Node, operator: ops.Transpose) -> None:
    x, order = node.input(0), operator.order(node.operands)
    moving = [axis for axis in order if x.shape[axis] > 1]
    if moving == sorted(moving):
        node.alias(x)
    else:
        _extract(node, x.view().permuted(order))


def take_slice(node: Node, operator: ops.Slice) -> None:
    view = node.input(0).view()
    for axis, item in enumerate(item for item in operator.subscripts(node.operands) if item is not None):
        picked = range(view.shape[axis])[item]
        view = view.select(axis, range(picked, picked + 1) if isinstance(picked, int) else picked)
    _extract(node, view)


def split(node: Node, operator: ops.Split | ops.EvenSplit) -> None:
    data_at, axis_at = (0, 2) if isinstance(operator, ops.Split) else (1, 0)
    x, start = node.input(data_at), 0
    axis = node.operands.integers(axis_at)[0] % len(x.shape)
    for position, shape in enumerate(node.shapes):
        _extract(node, x.view().select(axis, range(start, start + shape[axis])), position)
        start += shape[axis]


def join(node: Node, operator: ops.Concatenate | ops.Pack) -> None:
    output, start = node.result((node.input(0).dtype,)), 0
    axis = operator.axis % len(output.shape)
    for position in range(len(node.operands.shapes)):
        part = node.input(position, (output.dtype,))
        if isinstance(operator, ops.Pack):
            part = part.reshaped(*inserted(part.shape, axis, 1))
        elif part.dtype in QUANTIZED and part.quantization != output.quantization:
            raise UnsupportedOperationError(f"it joins {part.dtype} tensors of different scales")
        node.builder.copy(part.view(), output.view().select(axis, range(start, start + part.shape[axis])))
        start += part.shape[axis]


def pad(node: Node, operator: ops.Pad) -> None:
    builder, x = node.builder, node.input(0)
    output = node.result((x.dtype,))
    if node.has(2):
        filler = node.input(2, (x.dtype,))
        require(filler.size == 1, f"it pads with {filler.size} values")
    else:
        zero = output.zero_point if output.quantization and x.dtype in QUANTIZED else 0
        filler = builder.constant(np.array(zero, x.dtype))
    builder.copy(filler.reshaped().view().broadcast(output.shape), output.view())
    interior = output.view()
    for axis, before in enumerate(node.operands.integers(1)[::2]):
        interior = interior.select(axis, range(before, before + x.shape[axis]))
    builder.copy(x.view(), interior)
