"""Convolutions and matrix products of floats. Each sum runs in the order of the weights, and the bias comes last."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import require
from tensord_drivers.runtimes.native.node import Node, slide
from tensord_drivers.runtimes.native.operators.convolution import phases
from tensord_drivers.runtimes.native.operators.matmul import matrices
from tensord_drivers.runtimes.native.operators.unquantized.elementwise import FLOAT, map_floats, scalar
from tensord_drivers.runtimes.native.operators.unquantized.folds import fold, patches
from tensord_drivers.runtimes.native.steps.builder import Builder, loops
from tensord_drivers.runtimes.native.steps.unquantized import FloatProductStep, Taps
from tensord_drivers.runtimes.native.steps.values import Value, View
from tensord_drivers.runtimes.native.steps.window import Window
from tensord_native import engine
from tensord_native.packing import Array

_MACS_PER_ELEMENT = 8
"""Multiply-adds that take as long as one element of simpler steps."""


class _FloatFinish(NamedTuple):
    """What becomes of the sums."""

    bias: Array
    bounds: ops.Bounds


def _finish_of(node: Node, bounds: ops.Bounds, channels: int, bias_at: int = 2) -> _FloatFinish:
    bias = (
        node.weights(bias_at, FLOAT).ravel()
        if node.has(bias_at)
        else np.broadcast_to(np.float32(0), channels)
    )
    require(len(bias) == channels, f"it has {len(bias)} biases for {channels} channels")
    return _FloatFinish(bias, bounds)


def _finished(builder: Builder, sums: Value, finish: _FloatFinish) -> Value:
    if not finish.bias.any() and finish.bounds == ops.UNBOUNDED:
        return sums
    return map_floats(builder, "ADD", sums, builder.constant(finish.bias), finish.bounds)


def _room(columns: int) -> int:
    """How many columns the engine reads of a matrix that has these."""
    return max(columns, engine.constant("max_float_lanes"))


def _widened(builder: Builder, array: Array) -> Array:
    *outer, columns = array.shape
    # Rows that lie a large power of two apart would all compete for a few sets of the cache.
    width = _room(columns) if columns % 128 else columns + 16
    builder.reserve(4 * math.prod(outer) * width)
    return np.pad(array, [*[(0, 0)] * len(outer), (0, width - columns)])


def _multiply(
    builder: Builder, rows: View, taps: Taps, weights: Value, finish: _FloatFinish, output: View
) -> None:
    """`rows` holds the first tap of each patch along its last axis, and `output` the patch's results.

    `weights` is a widened matrix, or one for each index of the axes of `output` before its last two.
    """
    *outer, columns = output.shape
    depth = rows.shape[-1]
    if taps.column_stride == 4 * depth:
        taps, depth = taps._replace(columns=1), depth * taps.columns
    starts = (
        replace(view, shape=view.shape[:-1], strides=view.strides[:-1]).broadcast(tuple(outer))
        for view in (output, rows, weights.view().select(len(weights.shape) - 2, range(1)))
    )
    macs = math.prod(output.shape) * taps.rows * taps.columns * depth
    builder.emit(
        FloatProductStep(
            tasks=min(builder.threads_for(macs // _MACS_PER_ELEMENT), math.prod(outer)),
            input=rows,
            weights=weights,
            bias=builder.constant(_widened(builder, finish.bias)),
            output=output,
            loops=loops(*starts),
            taps=taps,
            depth=depth,
            columns=columns,
            weight_columns=weights.shape[-1],
            low=finish.bounds[0],
            high=finish.bounds[1],
        )
    )


def _as_matrix(builder: Builder, part: Hashable, weights: Array) -> Value:
    """From [output channel, ...]."""
    return builder.table(("matrix", part), lambda: _widened(builder, weights.reshape(len(weights), -1).T))


def _dense(builder: Builder, x: Value, weights: Array, finish: _FloatFinish) -> Value:
    """The rows of x times the transpose of a constant."""
    channels, depth = weights.shape
    rows = x.size // depth
    if channels == 1:
        # One column would leave a vector's lanes idle. A fold fills them with rows.
        column = builder.table("column", lambda: weights.T)
        sums = fold(builder, "ADD", View(x, (rows, 1), (depth, 1)), Taps(1, depth, 0, 4), column)
        return _finished(builder, sums, finish)
    y = x.like((rows, channels))
    _multiply(
        builder, x.reshaped(rows, depth).view(), Taps(), _as_matrix(builder, None, weights), finish, y.view()
    )
    return y


def _per_channel(builder: Builder, x: Value, window: Window, weights: Array, finish: _FloatFinish) -> Value:
    """For weights [y, x, output channel], where each input channel feeds consecutive outputs."""
    channels = weights.shape[2]
    if channels > window.channels:
        repeated = x.reshaped(x.size, 1).view().broadcast((x.size, channels // window.channels))
        x = builder.gather(repeated).reshaped(*x.shape[:3], channels)
    table = builder.table("taps", lambda: weights.reshape(-1, channels))
    sums = fold(builder, "ADD", *patches(builder, x, window._replace(channels=channels)), table)
    return _finished(builder, sums, finish)


def convolution(node: Node, operator: ops.Convolution) -> None:
    builder, x, weights = node.builder, node.input(0, FLOAT), node.weights(1, FLOAT)
    window, shape = slide(operator, x.shape, weights.shape[1:3]), node.shapes[0]
    finish, groups = _finish_of(node, operator.bounds, shape[3]), x.shape[3] // weights.shape[3]
    if isinstance(operator, ops.DepthwiseConvolution):
        node.alias(_per_channel(builder, x, window, weights[0], finish))
    elif groups > 1 and weights.shape[3] == 1:
        node.alias(_per_channel(builder, x, window, weights[..., 0].transpose(1, 2, 0), finish))
    elif groups == 1 and all(axis == (axis.size, axis.size, 1, 1, 1, 0) for axis in (window.y, window.x)):
        node.alias(_dense(builder, x, weights[:, 0, 0], finish))
    else:
        (rows, taps), y = patches(builder, x, window), node.result(FLOAT)
        inputs, outputs = weights.shape[3], shape[3] // groups
        for group in range(groups):
            own = slice(group * outputs, (group + 1) * outputs)
            _multiply(
                builder,
                rows.select(3, range(group * inputs, (group + 1) * inputs)),
                taps,
                _as_matrix(builder, (group, groups), weights[own]),
                finish._replace(bias=finish.bias[own]),
                y.view().select(3, range(own.start, own.stop)),
            )


def transposed(node: Node, operator: ops.TransposedConvolution) -> None:
    builder, x, weights = node.builder, node.input(2, FLOAT), node.weights(1, FLOAT)
    y = node.result(FLOAT)
    forward, finish = (
        slide(operator, y.shape, weights.shape[1:3]),
        _finish_of(node, operator.bounds, y.shape[3], 3),
    )
    for (rows, row_taps, down), (columns, column_taps, across) in phases(forward):
        if row_taps and column_taps:
            part = weights[:, row_taps][:, :, column_taps]
        else:
            part = np.zeros((len(weights), down.kernel, across.kernel, x.shape[3]), np.float32)
        starts, taps = patches(builder, x, Window(y.shape[0], down, across, x.shape[3]))
        matrix = _as_matrix(builder, (row_taps, column_taps), part)
        _multiply(builder, starts, taps, matrix, finish, y.view().select(1, rows).select(2, columns))


def _multiply_computed(builder: Builder, a: Value, b: Value, finish: _FloatFinish, y: Value) -> None:
    columns = b.shape[-1]
    if _room(columns) > columns:
        wide = b.like((*b.shape[:-1], _room(columns)))
        builder.copy(scalar(builder, 0).view().broadcast(wide.shape), wide.view())
        builder.copy(b.view(), wide.view().select(len(b.shape) - 1, range(columns)))
        b = wide
    _multiply(builder, a.view(), Taps(), b, finish, y.view())


def fully_connected(node: Node, operator: ops.FullyConnected) -> None:
    builder, x, (channels, depth) = node.builder, node.input(0, FLOAT), node.operands.shapes[1]
    finish, rows = _finish_of(node, operator.bounds, channels), x.size // depth
    if node.declared(1).data is not None:
        node.alias(_dense(builder, x, node.weights(1, FLOAT), finish))
    else:
        weights, y = matrices(builder, node.input(1, FLOAT), transposed=True), node.result(FLOAT)
        _multiply_computed(builder, x.reshaped(rows, depth), weights, finish, y.reshaped(rows, channels))


def matmul(node: Node, operator: ops.MatMul) -> None:
    builder = node.builder
    a = matrices(builder, node.input(0, FLOAT), operator.transpose_a)
    finish = _finish_of(node, ops.UNBOUNDED, node.shapes[0][-1])
    if node.declared(1).data is not None and len(node.operands.shapes[1]) == 2:
        weights = node.weights(1, FLOAT)
        node.alias(_dense(builder, a, weights if operator.transpose_b else weights.T, finish))
    else:
        b = matrices(builder, node.input(1, FLOAT), operator.transpose_b)
        _multiply_computed(builder, a, b, finish, node.result(FLOAT))
