"""Operators that only rearrange elements: as strided copies, or as no step at all."""

import math
from collections.abc import Sequence

import numpy as np

from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.operators.unary import tabulate
from tensord_drivers.runtimes.native.steps.fixedpoint import Integers, round_away
from tensord_drivers.runtimes.native.steps.values import QUANTIZED, UnsupportedError, Value, View, require
from tensord_native.packing import Array
from tensord_shm.specs import Shape


def reshape(node: Node) -> None:
    node.expect(1, optional=1)
    x = node.input(0)
    if node.has(1) and len(node.declared(1).shape) == 1 and node.declared(1).dtype == "int32":
        wanted = () if node.declared(1).shape == (0,) else node.integers(1)
    else:
        wanted = tuple(node.attribute("new_shape", ()))
        wanted = () if wanted == (0,) else wanted  # How old converters wrote a scalar.
    mismatch = f"an input of shape {x.shape} cannot take the shape {wanted[:32]}"
    require(len(wanted) <= 32 and all(size > 0 or size == -1 for size in wanted), mismatch)
    shape = tuple(x.size // abs(math.prod(wanted)) if size == -1 else size for size in wanted)
    require(wanted.count(-1) <= 1 and math.prod(shape) == x.size, mismatch)
    node.alias(x.reshaped(*shape))


def squeeze(node: Node) -> None:
    node.expect(1)
    x = node.input(0)
    axes = {node.axis(axis, len(x.shape)) for axis in node.attribute("squeeze_dims", ())}
    axes = axes or {axis for axis, size in enumerate(x.shape) if size == 1}
    require(all(x.shape[axis] == 1 for axis in axes), f"the shape {x.shape} is not 1 along {sorted(axes)}")
    node.alias(x.reshaped(*(size for axis, size in enumerate(x.shape) if axis not in axes)))


def single_axis(node: Node, position: int, rank: int) -> int:
    axes = node.integers(position)
    require(len(axes) == 1, f"it has {len(axes)} axes, not one")
    return node.axis(axes[0], rank)


def _with_axis(x: Value, axis: int) -> Value:
    return x.reshaped(*x.shape[:axis], 1, *x.shape[axis:])


def expand_dims(node: Node) -> None:
    node.expect(2)
    x = node.input(0)
    node.alias(_with_axis(x, single_axis(node, 1, len(x.shape) + 1)))


def shape_of(node: Node) -> None:
    node.expect(1)
    shape, dtype = node.input(0).shape, node.declared_output().dtype
    if not shape or dtype not in ("int32", "int64"):
        raise UnsupportedError(f"it gives {len(shape)} elements of {dtype}")
    node.alias(node.builder.constant(np.array(shape, dtype)))


def _extract(node: Node, view: View, shape: Shape | None = None, position: int = 0) -> Value:
    output = node.moved_result(view.shape if shape is None else shape, [view.value], position)
    node.builder.copy(view, output.reshaped(*view.shape).view())
    return output


def transpose(node: Node) -> None:
    node.expect(2)
    x = node.input(0)
    order = tuple(node.axis(axis, len(x.shape)) for axis in node.integers(1))
    require(sorted(order) == list(range(len(x.shape))), f"{order} is not an order of {len(x.shape)} axes")
    # Models converted from NCHW transpose back and forth around every operator.
    transposed, original, earlier = node.builder.transposes.get(x.buffer, (None, x, order))
    if transposed == x:
        x, order = original, tuple(earlier[axis] for axis in order)
    view = x.view().permuted(order)
    moving = [axis for axis in order if x.shape[axis] > 1]
    if moving == sorted(moving):
        node.alias(x.reshaped(*view.shape))
    else:
        output = _extract(node, view)
        node.builder.transposes[output.buffer] = output, x, order


def plain_slice(node: Node) -> None:
    node.expect(3)
    view, starts, sizes = node.input(0).view(), node.integers(1), node.integers(2)
    mismatch = f"sizes {sizes} from {starts} do not fit the shape {view.shape}"
    require(len(starts) == len(sizes) == len(view.shape), mismatch)
    for axis, (start, size, whole) in enumerate(zip(starts, sizes, view.shape, strict=True)):
        stop = whole if size == -1 else start + size
        require(0 <= start <= stop <= whole, mismatch)
        view = view.select(axis, range(start, stop))
    _extract(node, view)


def strided_slice(node: Node) -> None:
    node.expect(4)
    view = node.input(0).view()
    starts, stops, steps = (node.integers(position) for position in (1, 2, 3))
    if node.attribute("ellipsis_mask") or node.attribute("new_axis_mask") or node.attribute("offset"):
        raise UnsupportedError("it has an ellipsis, a new axis or relative ends")
    require(
        len(starts) == len(stops) == len(steps) <= len(view.shape) and all(steps),
        f"{starts} to {stops} by {steps} is no slice of the shape {view.shape}",
    )
    dropped = set()
    for axis, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        open_start, open_end, drop = (
            node.attribute(name) >> axis & 1 for name in ("begin_mask", "end_mask", "shrink_axis_mask")
        )
        indices = range(view.shape[axis])[None if open_start else start : None if open_end else stop : step]
        if drop:
            if step < 0:
                raise UnsupportedError("it drops an axis that it walks backwards")
            index = 0 if open_start else node.axis(start, view.shape[axis])
            indices = range(index, index + 1)
            dropped.add(axis)
        view = view.select(axis, indices)
    _extract(node, view, tuple(size for axis, size in enumerate(view.shape) if axis not in dropped))


def _split(node: Node, x: Value, axis: int, sizes: Sequence[int]) -> None:
    require(
        min(sizes) >= 0 and sum(sizes) == x.shape[axis],
        f"{x.shape[axis]} elements do not split into {len(sizes)} parts as asked",
    )
    start = 0
    for position, size in enumerate(sizes):
        _extract(node, x.view().select(axis, range(start, start + size)), position=position)
        start += size


def split(node: Node) -> None:
    count = node.setting("num_splits")
    node.expect(2, outputs=count)
    x = node.input(1)
    axis = single_axis(node, 0, len(x.shape))
    _split(node, x, axis, [x.shape[axis] // count] * count)


def split_by_sizes(node: Node) -> None:
    node.expect(3, outputs=node.setting("num_splits"))
    x, sizes = node.input(0), node.integers(1)
    axis = single_axis(node, 2, len(x.shape))
    require(len(sizes) == node.output_count and sizes.count(-1) <= 1, f"its sizes are {sizes[:32]}")
    _split(node, x, axis, [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes])


def _all_inputs(node: Node) -> list[Value]:
    node.expect(1, optional=node.input_count)
    dtype = node.input(0).dtype
    return [node.input(position, (dtype,)) for position in range(node.input_count)]


def _join(node: Node, parts: Sequence[Value], axis: int, *, requantize: bool) -> None:
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    for part in parts:
        fits = len(part.shape) > axis and (part.shape[:axis], part.shape[axis + 1 :]) == (before, after)
        require(fits, f"the shapes {parts[0].shape} and {part.shape} do not join along axis {axis}")
    output = node.moved_result((*before, sum(part.shape[axis] for part in parts), *after), parts)
    start = 0
    for position, part in enumerate(parts):
        if requantize and part.dtype in QUANTIZED and part.quantization != output.quantization:
            part = _requantized(node, part, output, position)
        node.builder.copy(part.view(), output.view().select(axis, range(start, start + part.shape[axis])))
        start += part.shape[axis]


def _requantized(node: Node, x: Value, output: Value, key: int) -> Value:
    if x.dtype != "uint8":
        raise UnsupportedError(f"it joins {x.dtype} tensors of different scales")
    ratio = x.scale * (np.float32(1) / output.scale)

    def function(q: Integers) -> Array:
        reals = (q + x.zero_point).astype(np.float32) * ratio + np.float32(-x.zero_point) * ratio
        return round_away(reals) + output.zero_point

    result = output.like(x.shape)
    tabulate(node.builder, x, result, function, key)
    return result


def concatenation(node: Node) -> None:
    parts = _all_inputs(node)
    if node.attribute("fused_activation_function", "NONE") != "NONE":
        raise UnsupportedError("it has a fused activation")
    _join(node, parts, node.axis(node.attribute("axis"), len(parts[0].shape)), requantize=True)


def pack(node: Node) -> None:
    parts = _all_inputs(node)
    axis = node.axis(node.attribute("axis"), len(parts[0].shape) + 1)
    _join(node, [_with_axis(part, axis) for part in parts], axis, requantize=False)


def pad(node: Node) -> None:
    node.expect(2, optional=1)
    builder, x, sizes = node.builder, node.input(0), node.integers(1)
    require(len(sizes) == 2 * len(x.shape) and min(sizes) >= 0, f"{sizes} cannot pad the shape {x.shape}")
    margins = [sizes[2 * axis : 2 * axis + 2] for axis in range(len(x.shape))]
    output = node.result(
        tuple(size + sum(each) for size, each in zip(x.shape, margins, strict=True)), (x.dtype,)
    )
    if node.has(2):
        filler = node.input(2, (x.dtype,))
        require(filler.size == 1, f"it pads with {filler.size} values")
    else:
        zero = output.zero_point if output.quantization and x.dtype in QUANTIZED else 0
        filler = builder.constant(np.array(zero, x.dtype))
        builder.paddings[output.buffer] = output, x, margins
    builder.copy(filler.reshaped().view().broadcast(output.shape), output.view())
    interior = output.view()
    for axis, (before, _) in enumerate(margins):
        interior = interior.select(axis, range(before, before + x.shape[axis]))
    builder.copy(x.view(), interior)
