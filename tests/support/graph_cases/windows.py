"""Convolutions, products, pooling and the other operations on images."""

import math
from functools import partial

import numpy as np

from tests.support.graph_cases.draw import Case, Fixed, Weights


def image(draw, channels=None, least=(1, 1)):
    height, width = (size + draw.integer(0, 5) for size in least)
    return draw.floats((draw.integer(1, 2), height, width, channels or draw.integer(1, 4)))


def padding(draw, sizes, reach, strides, most=(3, 3)):
    """Attributes, and what they add before and after the height and the width."""
    mode = draw.choice(["same", "valid", "list", "list", "none"])
    if mode == "list":
        margins = [draw.integers(2, 0, bound) for bound in most]
        return {"pad": margins[0] + margins[1]}, margins
    totals = [
        max((-(-n // s) - 1) * s + k - n, 0) * (mode == "same")
        for n, k, s in zip(sizes, reach, strides, strict=True)
    ]
    return {} if mode == "none" else {"pad_mode": mode}, [
        [total // 2, total - total // 2] for total in totals
    ]


def convolved(x, weights, margins, strides, dilation):
    x = np.pad(x, [(0, 0), *margins, (0, 0)])
    reach = [(taps - 1) * step + 1 for taps, step in zip(weights.shape[1:3], dilation, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(x, reach, (1, 2))
    views = views[:, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]
    groups = x.shape[3] // weights.shape[3]
    parts = zip(np.split(views, groups, 3), np.split(weights, groups), strict=True)
    return np.concatenate([np.einsum("nhwcij,oijc->nhwo", view, kernel) for view, kernel in parts], 3)


def layer(draw, shape):
    """Weights, and perhaps a bias."""
    bias = [draw.choice([Fixed, Fixed, Weights])(draw.floats(shape[:1]))] if draw.integer(0, 3) else []
    return [Weights(draw.floats(shape, -1, 1)), *bias]


def conv(depthwise, draw):
    groups = draw.integer(1, 4) if depthwise else draw.choice([1, 1, 2, 3])
    depth = 1 if depthwise else draw.integer(1, 3)
    kernel, strides, dilation = draw.integers(2, 1, 3), draw.integers(2, 1, 3), draw.integers(2, 1, 2)
    reach = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True)]
    x, (name, activate) = image(draw, groups * depth, reach), draw.activation()
    attributes, margins = padding(draw, x.shape[1:3], reach, strides)
    attributes |= {"strides": strides, "dilation": dilation, "activation_type": name}

    def oracle(x, weights, bias=0):
        return activate(convolved(x, weights, margins, strides, dilation) + bias)

    inputs = [x, *layer(draw, (groups * draw.integer(1, 3), *kernel, depth))]
    return Case(inputs, oracle, attributes if depthwise else {**attributes, "group": groups}, (3,))


def conv_transpose(draw):
    groups, depth, filters = draw.choice([1, 1, 2]), draw.integer(1, 3), draw.integer(1, 3)
    kernel, strides = draw.integers(2, 1, 3), draw.integers(2, 1, 3)
    dilation = draw.integers(2, 1, 2) if draw.flag() else [1, 1]
    reach = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True)]
    x, (name, activate) = image(draw, groups * depth, (3, 3)), draw.activation()
    attributes, margins = padding(draw, np.multiply(x.shape[1:3], strides), reach, strides, most=(1, 1))
    same = attributes.get("pad_mode") == "same"
    extra = [0 if same else draw.integer(0, stride - 1) for stride in strides]

    def oracle(x, weights, bias=0):
        n, height, width, _ = x.shape
        full = [(size - 1) * s + k for size, s, k in zip((height, width), strides, reach, strict=True)]
        canvas = np.zeros((n, full[0] + strides[0], full[1] + strides[1], groups * filters))
        for g, i, j in np.ndindex(groups, *kernel):
            outputs = slice(g * filters, (g + 1) * filters)
            rows = slice(i * dilation[0], i * dilation[0] + height * strides[0], strides[0])
            columns = slice(j * dilation[1], j * dilation[1] + width * strides[1], strides[1])
            canvas[:, rows, columns, outputs] += (
                x[..., g * depth : (g + 1) * depth] @ weights[outputs, i, j].T
            )
        size = np.multiply((height, width), strides) if same else np.add(full, extra) - np.sum(margins, 1)
        return activate(canvas[:, margins[0][0] :, margins[1][0] :][:, : size[0], : size[1]] + bias)

    attributes |= {"strides": strides, "dilation": dilation, "group": groups, "output_paddings": extra}
    return Case(
        [x, *layer(draw, (groups * filters, *kernel, depth))], oracle, {**attributes, "activation_type": name}
    )


def full_connection(draw):
    shape, (name, activate) = draw.shape(), draw.activation()
    axis, with_axis = draw.integer(0, len(shape) - 1), draw.flag()
    depth = math.prod(shape[axis:])
    rows = (*shape[:axis], depth) if with_axis else (-1, depth)
    inputs = [draw.floats(shape), *layer(draw, (draw.integer(1, 5), depth))]
    attributes = {"activationtype": name} | ({"axis": axis} if with_axis else {})
    if draw.flag():
        attributes |= {"use_axis": with_axis, "has_bias": len(inputs) == 3 and draw.flag()}

    def oracle(x, weights, bias=0):
        return activate(x.reshape(rows) @ weights.T + bias * attributes.get("has_bias", True))

    return Case(inputs, oracle, attributes)


def matmul(draw):
    (m, k, n), batch, (name, activate) = draw.integers(3, 1, 5), draw.shape(0, 2), draw.activation()
    flip_a, flip_b = draw.flag(), draw.flag()
    a = draw.floats((*draw.broadcastable(batch), *((k, m) if flip_a else (m, k))))
    b = draw.floats((*draw.broadcastable(batch), *((n, k) if flip_b else (k, n))))

    def oracle(a, b):
        return activate((a.swapaxes(-1, -2) if flip_a else a) @ (b.swapaxes(-1, -2) if flip_b else b))

    inputs = [a, Weights(b, 0 if flip_b else 1) if b.ndim == 2 else b]
    return Case(inputs, oracle, {"transpose_a": flip_a, "transpose_b": flip_b, "activation_type": name})


def pool(reduce, draw):
    kernel, strides, (name, activate) = draw.integers(2, 1, 3), draw.integers(2, 1, 3), draw.activation()
    x = image(draw, least=kernel)
    if draw.integer(0, 4) == 0:
        attributes = {"global": True, "activation_type": name}
        return Case([x], lambda x: activate(reduce(x, (1, 2), keepdims=True)), attributes)
    attributes, margins = padding(draw, x.shape[1:3], kernel, strides, most=[k - 1 for k in kernel])
    ceil = draw.flag()

    def windows(size, taps, stride, margin):
        count = (math.ceil if ceil else math.floor)((size + sum(margin) - taps) / stride) + 1
        starts = [i * stride - margin[0] for i in range(count)]
        return [slice(max(start, 0), start + taps) for start in starts if start < size]

    def oracle(x):
        rows, columns = map(windows, x.shape[1:3], kernel, strides, margins)
        grid = [[reduce(x[:, row, column], (1, 2)) for column in columns] for row in rows]
        return activate(np.transpose(grid, (2, 0, 1, 3)))

    attributes |= {"kernel_size": kernel, "stride": strides, "round_mode": int(ceil), "activation_type": name}
    return Case([x], oracle, attributes)


def resize_bilinear(draw):
    x, size, mode, keep, exclude = (
        image(draw),
        draw.integers(2, 1, 9),
        draw.integer(0, 2),
        draw.flag(),
        draw.flag(),
    )
    attributes = {
        "new_height": size[0],
        "new_width": size[1],
        "coordinate_transform_mode": mode,
        "preserve_aspect_ratio": keep,
        "exclude_outside": exclude,
    }
    if keep:
        size = [max(1, round(old * min(np.divide(size, x.shape[1:3])))) for old in x.shape[1:3]]

    def taps(old, new):
        steps = np.arange(new)[:, None]
        centres = [steps * old / new, steps * (old - 1) / max(new - 1, 1), (steps + 0.5) * old / new - 0.5][
            mode
        ]
        weights = np.maximum(
            1 - np.abs((centres if exclude else centres.clip(0, old - 1)) - np.arange(old)), 0
        )
        return weights / weights.sum(1, keepdims=True)

    def oracle(x):
        return np.einsum("nhwc,ih,jw->nijc", x, taps(x.shape[1], size[0]), taps(x.shape[2], size[1]))

    return Case([x], oracle, attributes, (1, 2) if keep else ())


def lrn(draw):
    radius, bias, alpha, beta = draw.integer(0, 5), draw.real(0.5, 2), draw.real(0, 1), draw.real(0.25, 1)

    def oracle(x):
        near = np.abs(np.subtract.outer(range(x.shape[3]), range(x.shape[3]))) <= radius
        return x / (bias + alpha * (x * x) @ near) ** beta

    return Case([image(draw)], oracle, {"depth_radius": radius, "bias": bias, "alpha": alpha, "beta": beta})


def depth_to_space(draw):
    (n, h, w, c), block, crd = draw.shape(4, 4), draw.integer(1, 3), draw.flag()

    def oracle(x):
        if crd:
            x = x.reshape(n, h, w, c, block, block).transpose(0, 1, 4, 2, 5, 3)
        else:
            x = x.reshape(n, h, w, block, block, c).transpose(0, 1, 3, 2, 4, 5)
        return x.reshape(n, h * block, w * block, c)

    attributes = {"block_size": block, "mode": "crd" if crd else "dcr"}
    return Case([draw.data((n, h, w, c * block * block))], oracle, attributes, (3,) if crd else ())


def space_to_depth(draw):
    (n, h, w, c), block = draw.shape(4, 4), draw.integer(2, 3)

    def oracle(x):
        return x.reshape(n, h, block, w, block, c).transpose(0, 1, 3, 2, 4, 5).reshape(n, h, w, -1)

    return Case([draw.data((n, h * block, w * block, c))], oracle, {"block_size": block})


def batch_blocks(draw):
    """A batch of images, the size of the blocks, and margins that leave something of the images."""
    (n, h, w, c), (bh, bw) = draw.shape(4, 4), draw.integers(2, 1, 3)
    return (n, h + 2, w + 2, c), (bh, bw), [draw.integers(2, 0, 1), draw.integers(2, 0, 1)]


def space_to_batch(draw):
    (n, h, w, c), (bh, bw), margins = batch_blocks(draw)

    def oracle(x):
        x = np.pad(x, [(0, 0), *margins, (0, 0)])
        return np.concatenate([x[:, i::bh, j::bw] for i, j in np.ndindex(bh, bw)])

    x = draw.data((n, h * bh - sum(margins[0]), w * bw - sum(margins[1]), c))
    return Case([x], oracle, {"block_shape": [bh, bw], "paddings": margins})


def batch_to_space(draw):
    (n, h, w, c), (bh, bw), ((top, bottom), (left, right)) = batch_blocks(draw)

    def oracle(x):
        whole = np.empty((n, h * bh, w * bw, c), x.dtype)
        for (i, j), part in zip(np.ndindex(bh, bw), np.split(x, bh * bw), strict=True):
            whole[:, i::bh, j::bw] = part
        return whole[:, top : h * bh - bottom, left : w * bw - right]

    attributes = {"blocksize": [bh, bw], "crops": [[top, bottom], [left, right]]}
    return Case([draw.data((n * bh * bw, h, w, c))], oracle, attributes)


GENERATORS = {
    "AVG_POOL": partial(pool, np.mean),
    "BATCH_TO_SPACE_ND": batch_to_space,
    "CONV2D": partial(conv, False),
    "CONV2D_TRANSPOSE": conv_transpose,
    "DEPTH_TO_SPACE": depth_to_space,
    "DEPTHWISE_CONV2D_NATIVE": partial(conv, True),
    "FULL_CONNECTION": full_connection,
    "LRN": lrn,
    "MATMUL": matmul,
    "MAX_POOL": partial(pool, np.max),
    "RESIZE_BILINEAR": resize_bilinear,
    "SPACE_TO_BATCH_ND": space_to_batch,
    "SPACE_TO_DEPTH": space_to_depth,
}
