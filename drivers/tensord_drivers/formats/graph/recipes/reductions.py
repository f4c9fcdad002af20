"""Reductions, and the normalisations and rankings that are built on them."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensord_drivers.formats.graph import layout
from tensord_drivers.formats.graph.builder import (
    INT32,
    Builder,
    Encoding,
    Node,
    Recipe,
    Value,
    integers,
    real,
)
from tensord_drivers.formats.graph.encodings import (
    EIGHT_BITS,
    as_indices,
    can_sum,
    known_integer,
    known_integers,
    movable,
    promote,
    to_bool,
    to_float,
)
from tensord_drivers.formats.graph.recipes.elementwise import (
    affine,
    bounded_activation,
    check_per_channel,
    stays_quantized,
)
from tensord_drivers.formats.tflite.sizes import ShapeError, agree, axes_of, axis_of


def mean(b: Builder, x: Value, axes: Sequence[int], target: Encoding, *, keep_dims: bool) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    if stays_quantized(target, x, dtypes=EIGHT_BITS) and can_sum(x.encoding, count):
        return b.emit("MEAN", x, integers(axes), to=target, keep_dims=keep_dims)
    return b.emit("MEAN", *promote(b, x), integers(axes), keep_dims=keep_dims)


def _reduced_axes(b: Builder, node: Node) -> Sequence[int]:
    x, given = node.inputs
    axes = axes_of(known_integers(b, given, "the axis"), x.rank)
    return range(min(axes), x.rank) if node.attributes.get("reduce_to_end") else axes


def _coefficient(node: Node) -> float:
    """NNRt's builders leave 0 there to mean that there is none."""
    return float(node.attributes.get("coeff") or 1)


def _reduce(op: str, b: Builder, node: Node) -> Value:
    x, axes, coefficient = node.inputs[0], _reduced_axes(b, node), _coefficient(node)
    if op == "MEAN" and coefficient == 1:
        return mean(b, x, axes, node.target, keep_dims=node["keep_dims"])
    return affine(b, b.emit(op, *promote(b, x), integers(axes), keep_dims=node["keep_dims"]), coefficient, 0)


def _sum_of_squares(b: Builder, x: Value, axes: Sequence[int], *, keep_dims: bool) -> Value:
    return b.emit("SUM", b.emit("SQUARE", x), integers(axes), keep_dims=keep_dims)


def _reduce_l2(b: Builder, node: Node) -> Value:
    squares = _sum_of_squares(
        b, to_float(b, node.inputs[0]), _reduced_axes(b, node), keep_dims=node["keep_dims"]
    )
    return affine(b, b.emit("SQRT", squares), _coefficient(node), 0)


def _reduce_all(b: Builder, node: Node) -> Value:
    if _coefficient(node) != 1:
        raise ShapeError("a truth value cannot be scaled, so coeff must be 1")
    axes = integers(_reduced_axes(b, node))
    return b.emit("REDUCE_ALL", to_bool(b, node.inputs[0]), axes, keep_dims=node["keep_dims"])


def _l2_normalize(b: Builder, node: Node) -> Value:
    x = to_float(b, node.inputs[0])
    squares = _sum_of_squares(b, x, axes_of(node["axis"] or range(x.rank), x.rank), keep_dims=True)
    factor = b.emit("RSQRT", b.emit("MAXIMUM", squares, real(node["epsilon"])))
    return b.emit("MUL", x, factor, fused_activation_function=node.activation)


def _standardize(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    centred = b.emit("SUB", x, b.emit("MEAN", x, integers(axes), keep_dims=True))
    variance = b.emit("MEAN", b.emit("SQUARE", centred), integers(axes), keep_dims=True)
    return b.emit("MUL", centred, b.emit("RSQRT", affine(b, variance, 1, epsilon)))


def _layer_norm(b: Builder, node: Node) -> Value:
    x, gamma, beta = (to_float(b, value) for value in node.inputs)
    result = _standardize(b, x, range(axis_of(node["begin_norm_axis"], x.rank), x.rank), node["epsilon"])
    if not node["elementwise_affine"]:
        return result
    start = -gamma.rank if node["begin_param_axis"] is None else node["begin_param_axis"]
    agree(agree(gamma.shape, beta.shape), x.shape[axis_of(start, x.rank) :])
    return b.emit("ADD", b.emit("MUL", result, gamma), beta)


def _instance_norm(b: Builder, node: Node) -> Value:
    x, scale, bias = (to_float(b, value) for value in node.inputs)
    if x.rank < 3:
        raise ShapeError(f"the input must be [batch, channels, ...], not {x.shape}")
    check_per_channel(x, 1, scale, "the scale")
    check_per_channel(x, 1, bias, "the bias")
    scaled = b.emit(
        "MUL", _standardize(b, x, range(2, x.rank), node["epsilon"]), layout.aligned(b, scale, 1, x.rank)
    )
    return b.emit("ADD", scaled, layout.aligned(b, bias, 1, x.rank))


def _batch_norm(b: Builder, node: Node) -> Value:
    x, *parameters = (to_float(b, value) for value in node.inputs)
    for parameter, what in zip(parameters, ("scale", "offset", "mean", "variance"), strict=True):
        check_per_channel(x, -1, parameter, f"the {what}")
    arrays = [parameter.array for parameter in parameters if parameter.array is not None]
    if len(arrays) < len(parameters):
        scale, offset, centre, variance = parameters
        factor = b.emit("MUL", scale, b.emit("RSQRT", affine(b, variance, 1, node["epsilon"])))
        return b.emit("ADD", b.emit("MUL", b.emit("SUB", x, centre), factor), offset)
    scales, offsets, centres, variances = (array.astype(np.float64) for array in arrays)
    if not np.all(variances + node["epsilon"] > 0):
        raise ShapeError("each variance, plus epsilon, must be positive")
    key = (*parameters, node["epsilon"])
    with np.errstate(invalid="ignore"):
        factors = scales / np.sqrt(variances + node["epsilon"])
        shift = b.derive((key, "shift"), factors.size, lambda: real(offsets - centres * factors))
    return b.emit(
        "ADD", b.emit("MUL", x, b.derive((key, "factor"), factors.size, lambda: real(factors))), shift
    )


def _softmax(b: Builder, node: Node) -> list[Value]:
    x = movable(b, node.inputs[0])
    axis = axis_of(node["axis"], x.rank)
    return layout.along_last_axis(
        b, x, axis, lambda rows: [bounded_activation(b, "SOFTMAX", rows, node.target, beta=1.0)]
    )


def _log_softmax(b: Builder, node: Node) -> Value:
    """Spelled out, since OpenVINO applies TFLite's operator to axis 1 whatever the rank."""
    x = to_float(b, node.inputs[0])
    axis = integers([axis_of(node["axis"], x.rank)])
    shifted = b.emit("SUB", x, b.emit("REDUCE_MAX", x, axis, keep_dims=True))
    return b.emit("SUB", shifted, b.emit("LOG", b.emit("SUM", b.emit("EXP", shifted), axis, keep_dims=True)))


def _largest(b: Builder, x: Value, axis: int, k: int) -> list[Value]:
    """The values, in descending order, and their indices."""
    return layout.along_last_axis(
        b, x, axis, lambda rows: b.emit_many("TOPK_V2", [rows, integers(k)], [rows.encoding, INT32])
    )


def _top_k(b: Builder, node: Node) -> list[Value]:
    x = movable(b, node.inputs[0])
    axis = axis_of(node["axis"], x.rank)
    values, indices = _largest(b, x, axis, known_integer(b, node.inputs[1], "k"))
    if not node["sorted"]:
        values, indices = (b.emit("REVERSE_V2", result, integers([axis])) for result in (values, indices))
    return [values, as_indices(b, indices, node.targets[1])]


def _arg_max(b: Builder, node: Node) -> Value:
    x = movable(b, node.inputs[0])
    axis = axis_of(node["axis"], x.rank)
    if node["top_k"] > 1:
        values, indices = _largest(b, x, axis, node["top_k"])
        return values if node["out_max_value"] else as_indices(b, indices, node.target)
    if node["out_max_value"]:
        return b.emit("REDUCE_MAX", *promote(b, x), integers([axis]), keep_dims=node["keepdims"])
    if x.dtype in ("int16", "int64"):  # ARG_MAX has no kernels for these.
        kept = _largest(b, x, axis, 1)[1]
        indices = kept if node["keepdims"] else b.emit("SQUEEZE", kept, squeeze_dims=[axis])
    else:
        encoding = node.target if node.target == Encoding("int64") else INT32
        indices = b.emit("ARG_MAX", x, integers(axis), to=encoding, output_type=encoding.dtype.upper())
        indices = layout.with_new_axes(b, indices, [axis] if node["keepdims"] else [])
    return as_indices(b, indices, node.target)


RECIPES: dict[str, Recipe] = {
    **{op: partial(_reduce, op) for op in ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")},
    "ALL": _reduce_all,
    "ARG_MAX": _arg_max,
    "BATCH_NORM": _batch_norm,
    "INSTANCE_NORM": _instance_norm,
    "L2_NORMALIZE": _l2_normalize,
    "LAYER_NORM": _layer_norm,
    "LOG_SOFTMAX": _log_softmax,
    "REDUCE_ALL": _reduce_all,
    "REDUCE_L2": _reduce_l2,
    "REDUCE_MEAN": partial(_reduce, "MEAN"),
    "REDUCE_SUM": partial(_reduce, "SUM"),
    "SOFTMAX": _softmax,
    "TOP_K": _top_k,
}
