"""Reductions, and the normalisations and rankings that are built on them."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensord_drivers.formats import layout
from tensord_drivers.formats.builder import INT32, Encoding, GraphBuilder, Operand, integers, real
from tensord_drivers.formats.graph.call import GraphOperation, GraphRecipe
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
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import MalformedError
from tensord_drivers.model.sizes import agree, axes_of, axis_of


def mean(b: GraphBuilder, x: Operand, axes: Sequence[int], target: Encoding, *, keep_dims: bool) -> Operand:
    count = math.prod(x.shape[axis] for axis in axes)
    if stays_quantized(target, x, dtypes=EIGHT_BITS) and can_sum(x.encoding, count):
        return b.reduce("MEAN", x, integers(axes), to=target, keep_dims=keep_dims)
    return b.reduce("MEAN", *promote(b, x), integers(axes), keep_dims=keep_dims)


def _reduced_axes(b: GraphBuilder, call: GraphOperation) -> Sequence[int]:
    x, given = call.inputs
    axes = axes_of(known_integers(b, given, "the axis"), x.rank)
    return range(min(axes), x.rank) if call.attributes.get("reduce_to_end") else axes


def _coefficient(call: GraphOperation) -> float:
    """NNRt's builders leave 0 there to mean that there is none."""
    return float(call.attributes.get("coeff") or 1)


def _reduce(op: ops.ReduceFunction, b: GraphBuilder, call: GraphOperation) -> Operand:
    x, axes, coefficient = call.inputs[0], _reduced_axes(b, call), _coefficient(call)
    if op == "MEAN" and coefficient == 1:
        return mean(b, x, axes, call.target, keep_dims=call["keep_dims"])
    return affine(
        b, b.reduce(op, *promote(b, x), integers(axes), keep_dims=call["keep_dims"]), coefficient, 0
    )


def _sum_of_squares(b: GraphBuilder, x: Operand, axes: Sequence[int], *, keep_dims: bool) -> Operand:
    return b.reduce("SUM", b.unary("SQUARE", x), integers(axes), keep_dims=keep_dims)


def _reduce_l2(b: GraphBuilder, call: GraphOperation) -> Operand:
    squares = _sum_of_squares(
        b, to_float(b, call.inputs[0]), _reduced_axes(b, call), keep_dims=call["keep_dims"]
    )
    return affine(b, b.unary("SQRT", squares), _coefficient(call), 0)


def _reduce_all(b: GraphBuilder, call: GraphOperation) -> Operand:
    if _coefficient(call) != 1:
        raise MalformedError("a truth value cannot be scaled, so coeff must be 1")
    axes = integers(_reduced_axes(b, call))
    return b.reduce("REDUCE_ALL", to_bool(b, call.inputs[0]), axes, keep_dims=call["keep_dims"])


def _l2_normalize(b: GraphBuilder, call: GraphOperation) -> Operand:
    x = to_float(b, call.inputs[0])
    squares = _sum_of_squares(b, x, axes_of(call["axis"] or range(x.rank), x.rank), keep_dims=True)
    factor = b.unary("RSQRT", b.binary("MAXIMUM", squares, real(call["epsilon"])))
    return b.binary("MUL", x, factor, bounds=call.bounds)


def _standardize(b: GraphBuilder, x: Operand, axes: Sequence[int], epsilon: float) -> Operand:
    centred = b.binary("SUB", x, b.reduce("MEAN", x, integers(axes), keep_dims=True))
    variance = b.reduce("MEAN", b.unary("SQUARE", centred), integers(axes), keep_dims=True)
    return b.binary("MUL", centred, b.unary("RSQRT", affine(b, variance, 1, epsilon)))


def _layer_norm(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, gamma, beta = (to_float(b, value) for value in call.inputs)
    result = _standardize(b, x, range(axis_of(call["begin_norm_axis"], x.rank), x.rank), call["epsilon"])
    if not call["elementwise_affine"]:
        return result
    start = -gamma.rank if call["begin_param_axis"] is None else call["begin_param_axis"]
    agree(agree(gamma.shape, beta.shape), x.shape[axis_of(start, x.rank) :])
    return b.binary("ADD", b.binary("MUL", result, gamma), beta)


def _instance_norm(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, scale, bias = (to_float(b, value) for value in call.inputs)
    if x.rank < 3:
        raise MalformedError(f"the input must be [batch, channels, ...], not {x.shape}")
    check_per_channel(x, 1, scale, "the scale")
    check_per_channel(x, 1, bias, "the bias")
    scaled = b.binary(
        "MUL", _standardize(b, x, range(2, x.rank), call["epsilon"]), layout.aligned(b, scale, 1, x.rank)
    )
    return b.binary("ADD", scaled, layout.aligned(b, bias, 1, x.rank))


def _batch_norm(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, *parameters = (to_float(b, value) for value in call.inputs)
    for parameter, what in zip(parameters, ("scale", "offset", "mean", "variance"), strict=True):
        check_per_channel(x, -1, parameter, f"the {what}")
    arrays = [parameter.array for parameter in parameters if parameter.array is not None]
    if len(arrays) < len(parameters):
        scale, offset, centre, variance = parameters
        factor = b.binary("MUL", scale, b.unary("RSQRT", affine(b, variance, 1, call["epsilon"])))
        return b.binary("ADD", b.binary("MUL", b.binary("SUB", x, centre), factor), offset)
    scales, offsets, centres, variances = (array.astype(np.float64) for array in arrays)
    if not np.all(variances + call["epsilon"] > 0):
        raise MalformedError("each variance, plus epsilon, must be positive")
    key = (*parameters, call["epsilon"])
    with np.errstate(invalid="ignore"):
        factors = scales / np.sqrt(variances + call["epsilon"])
        shift = b.derive((key, "shift"), factors.size, lambda: real(offsets - centres * factors))
    return b.binary(
        "ADD", b.binary("MUL", x, b.derive((key, "factor"), factors.size, lambda: real(factors))), shift
    )


def _softmax(b: GraphBuilder, call: GraphOperation) -> list[Operand]:
    x = movable(b, call.inputs[0])
    axis = axis_of(call["axis"], x.rank)
    return layout.along_last_axis(
        b, x, axis, lambda rows: [bounded_activation(b, ops.Softmax(), rows, call.target)]
    )


def _log_softmax(b: GraphBuilder, call: GraphOperation) -> Operand:
    """Spelled out, since OpenVINO applies TFLite's operator to axis 1 whatever the rank."""
    x = to_float(b, call.inputs[0])
    axis = integers([axis_of(call["axis"], x.rank)])
    shifted = b.binary("SUB", x, b.reduce("REDUCE_MAX", x, axis, keep_dims=True))
    return b.binary(
        "SUB", shifted, b.unary("LOG", b.reduce("SUM", b.unary("EXP", shifted), axis, keep_dims=True))
    )


def _largest(b: GraphBuilder, x: Operand, axis: int, k: int) -> list[Operand]:
    """The values, in descending order, and their indices."""
    return layout.along_last_axis(
        b, x, axis, lambda rows: b.emit_many(ops.TopK(), [rows, integers(k)], [rows.encoding, INT32])
    )


def _top_k(b: GraphBuilder, call: GraphOperation) -> list[Operand]:
    x = movable(b, call.inputs[0])
    axis = axis_of(call["axis"], x.rank)
    values, indices = _largest(b, x, axis, known_integer(b, call.inputs[1], "k"))
    if not call["sorted"]:
        values, indices = (b.emit(ops.Reverse(), result, integers([axis])) for result in (values, indices))
    return [values, as_indices(b, indices, call.targets[1])]


def _arg_max(b: GraphBuilder, call: GraphOperation) -> Operand:
    x = movable(b, call.inputs[0])
    axis = axis_of(call["axis"], x.rank)
    if call["top_k"] > 1:
        values, indices = _largest(b, x, axis, call["top_k"])
        return values if call["out_max_value"] else as_indices(b, indices, call.target)
    if call["out_max_value"]:
        return b.reduce("REDUCE_MAX", *promote(b, x), integers([axis]), keep_dims=call["keepdims"])
    if x.dtype in ("int16", "int64"):  # ARG_MAX has no kernels for these.
        kept = _largest(b, x, axis, 1)[1]
        indices = kept if call["keepdims"] else b.emit(ops.Squeeze((axis,)), kept)
    else:
        encoding = call.target if call.target == Encoding("int64") else INT32
        indices = b.emit(ops.ArgExtreme("ARG_MAX"), x, integers(axis), to=encoding)
        indices = layout.with_new_axes(b, indices, [axis] if call["keepdims"] else [])
    return as_indices(b, indices, call.target)


RECIPES: dict[str, GraphRecipe] = {
    "ALL": _reduce_all,
    "ARG_MAX": _arg_max,
    "BATCH_NORM": _batch_norm,
    "INSTANCE_NORM": _instance_norm,
    "L2_NORMALIZE": _l2_normalize,
    "LAYER_NORM": _layer_norm,
    "LOG_SOFTMAX": _log_softmax,
    "REDUCE_ALL": _reduce_all,
    "REDUCE_L2": _reduce_l2,
    "REDUCE_MAX": partial(_reduce, "REDUCE_MAX"),
    "REDUCE_MIN": partial(_reduce, "REDUCE_MIN"),
    "REDUCE_PROD": partial(_reduce, "REDUCE_PROD"),
    "REDUCE_MEAN": partial(_reduce, "MEAN"),
    "REDUCE_SUM": partial(_reduce, "SUM"),
    "SOFTMAX": _softmax,
    "TOP_K": _top_k,
}
