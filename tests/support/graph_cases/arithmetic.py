"""Elementwise operations, reductions and normalisations."""

import math
from functools import partial

import numpy as np

from tests.support.graph_cases.draw import Case, Fixed, Weights, fixed

erf = np.vectorize(math.erf, otypes=[float])


def unary(function, low=-4, high=4, integers=False):
    def generate(draw):
        dtype = draw.dtype("int32", "int64", "int8") if integers else "float32"
        return Case([draw.numbers(draw.shape(0), dtype, low, high)], function)

    return generate


def pair(draw, dtype, low=-4):
    shape = draw.shape(0)
    return [
        draw.numbers(draw.broadcastable(shape), dtype),
        draw.numbers(draw.broadcastable(shape), dtype, low),
    ]


def binary(function, low=-4):
    return lambda draw: Case(pair(draw, draw.dtype(), low), function)


def fused(function, tag, low=-4):
    def generate(draw):
        name, activate = draw.activation()
        dtype = draw.dtype("int32", "int16")
        return Case(
            pair(draw, dtype, low), lambda x, y: activate(function(x, y)).astype(x.dtype), {tag: name}
        )

    return generate


def divide(x, y):
    return x / y if x.dtype.kind == "f" else np.trunc(x / y).astype(x.dtype)


def logical(function):
    return lambda draw: Case(pair(draw, draw.choice(["bool", "bool", "int32"]))[: function.nin], function)


def eltwise(draw):
    mode = draw.integer(0, 2)
    return Case(pair(draw, draw.dtype()), [np.multiply, np.add, np.maximum][mode], {"mode": mode})


def bias_add(draw):
    shape = draw.shape(2)
    return Case([draw.floats(shape), draw.floats(shape[-1:])], np.add)


def scale(draw):
    shape, (name, activate) = draw.shape(), draw.activation()
    start = draw.integer(0, len(shape) - 1)
    stop = draw.integer(start + 1, len(shape))
    view = shape[start:stop] + (1,) * (len(shape) - stop)
    parameters = [Weights(draw.floats(shape[start:stop])) for _ in range(draw.integer(1, 2))]

    def oracle(x, factor, bias=None):
        return activate(x * factor.reshape(view) + (0 if bias is None else bias.reshape(view)))

    axis = {} if stop == len(shape) and draw.flag() else {"axis": start - len(shape) * draw.flag()}
    return Case([draw.floats(shape), *parameters], oracle, {"activationtype": name, **axis})


def power(draw):
    shape, factor, shift = draw.shape(), draw.real(0.5, 2), draw.real(0, 1)
    inputs = [draw.floats(shape, 0.5, 3), draw.floats(draw.broadcastable(shape), -2, 2)]
    return Case(inputs, lambda x, y: (factor * x + shift) ** y, {"scale": factor, "shift": shift})


def exp(draw):
    base, factor, shift = draw.choice([-1, 2, 0.5]), draw.real(-1, 1), draw.real(-1, 1)
    attributes = {"base": base, "scale": factor, "shift": shift}
    return Case(
        [draw.floats(draw.shape())],
        lambda x: (math.e if base < 0 else base) ** (factor * x + shift),
        attributes,
    )


def gelu(draw):
    approximate = draw.flag()

    def oracle(x):
        if approximate:
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return x / 2 * (1 + erf(x / math.sqrt(2)))

    return Case([draw.floats(draw.shape())], oracle, {"approximate": approximate})


def clip(draw):
    x = draw.numbers(draw.shape(), draw.dtype())
    bounds = draw.choice([{"min": -1}, {"max": 2}, {"min": 1, "max": 3}, {"min": -math.inf, "max": 0}])
    return Case([x], lambda x: np.clip(x / 1, bounds.get("min"), bounds.get("max")).astype(x.dtype), bounds)


def leaky_relu(draw):
    slope = draw.choice([0, 0.1, 0.75, 2, -0.5])
    return Case(
        [draw.floats(draw.shape())], lambda x: np.where(x < 0, slope * x, x), {"negative_slope": slope}
    )


def prelu(draw):
    shape = draw.shape()
    slopes = draw.floats(shape[-1:] if draw.flag() else (1,), -1, 1)
    return Case([draw.floats(shape), slopes], lambda x, slopes: np.where(x < 0, slopes * x, x))


def select(draw):
    shape, dtype = draw.shape(), draw.dtype()
    condition = draw.numbers(draw.choice([shape, shape[:1], ()]), "bool", 0, 1)
    view = condition.shape + (1,) * (len(shape) - condition.ndim)
    inputs = [condition, draw.numbers(shape, dtype), draw.numbers(shape, dtype)]
    return Case(inputs, lambda condition, x, y: np.where(condition.reshape(view), x, y))


def where(draw):
    shape, dtype = draw.shape(), draw.dtype()
    choices = [draw.numbers(draw.broadcastable(shape), dtype) for _ in range(2)]
    return Case([draw.numbers(draw.broadcastable(shape), "bool", 0, 1), *choices], np.where)


def cast(draw):
    numbers = {"bool": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint8": 6, "uint16": 7, "uint32": 8}
    source, target = draw.choice(numbers), draw.choice(numbers)
    if not draw.floats_only and draw.flag():
        source, target = draw.choice([("float32", target), (source, "float32")])
    named = [fixed([numbers.get(target, 11)])] if draw.flag() else []
    return Case([draw.numbers(draw.shape(), source, 0, 100), *named], lambda x, *_: x.astype(target))


def reduction(function, dtypes=("int32", "int64"), scaled=True, bound=4):
    def generate(draw):
        shape, dtype = draw.shape(), draw.dtype(*dtypes)
        axes, keep, to_end = draw.axes(len(shape)), draw.flag(), draw.flag()
        coeff = draw.choice([1, 1, 2]) if scaled else 1
        reduced = range(min(axis % len(shape) for axis in axes), len(shape)) if to_end else axes

        def oracle(x, _):
            result = function(x, axis=tuple(reduced), keepdims=keep)
            return (result * coeff).astype(x.dtype) if scaled else result

        x = draw.numbers(shape, dtype, -bound, bound)
        return Case([x, fixed(axes)], oracle, {"keep_dims": keep, "reduce_to_end": to_end, "coeff": coeff})

    return generate


def norm(x, axis, keepdims):
    return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))


def all_nonzero(draw):
    shape, keep = draw.shape(), draw.flag()
    axes = draw.axes(len(shape))
    x = draw.numbers(shape, draw.choice(["bool", "int32"]))
    return Case([x, fixed(axes)], lambda x, _: np.all(x, tuple(axes), keepdims=keep), {"keep_dims": keep})


def softmax(finish, draw):
    shape = draw.shape()
    axis = draw.axis(len(shape))
    return Case(
        [draw.floats(shape)], lambda x: finish(np.exp(x) / np.exp(x).sum(axis, keepdims=True)), {"axis": axis}
    )


def standardized(x, axes, epsilon):
    return (x - x.mean(tuple(axes), keepdims=True)) / np.sqrt(x.var(tuple(axes), keepdims=True) + epsilon)


def batch_norm(draw):
    shape, epsilon = draw.shape(2), draw.real(0, 0.5)
    parameters = [draw.floats(shape[-1:], low, 2) for low in (-2, -2, -2, 0.5)]
    if draw.flag():
        parameters = map(Fixed, parameters)

    def oracle(x, scale, offset, mean, variance):
        return (x - mean) / np.sqrt(variance + epsilon) * scale + offset

    return Case([draw.floats(shape), *parameters], oracle, {"epsilon": epsilon})


def layer_norm(draw):
    shape, epsilon, affine = draw.shape(2), draw.real(0.01, 0.5), draw.integer(0, 3) > 0
    first, first_parameter = draw.axis(len(shape)), draw.axis(len(shape))

    def oracle(x, gamma, beta):
        result = standardized(x, range(first % x.ndim, x.ndim), epsilon)
        return result * gamma + beta if affine else result

    attributes = {"begin_norm_axis": first, "epsilon": epsilon, "elementwise_affine": affine}
    if draw.flag():
        attributes["begin_param_axis"] = first_parameter
    return Case(
        [draw.floats(shape), *(draw.floats(shape[first_parameter:]) for _ in "gb")], oracle, attributes
    )


def instance_norm(draw):
    shape, epsilon = draw.shape(3), draw.real(0.01, 0.5)
    view = (-1,) + (1,) * (len(shape) - 2)

    def oracle(x, scale, bias):
        return standardized(x, range(2, x.ndim), epsilon) * scale.reshape(view) + bias.reshape(view)

    return Case(
        [draw.floats(shape), draw.floats(shape[1]), draw.floats(shape[1])], oracle, {"epsilon": epsilon}
    )


def l2_normalize(draw):
    shape, epsilon, (name, activate) = draw.shape(), draw.choice([1e-6, 9]), draw.activation()
    axes = draw.axes(len(shape))

    def oracle(x):
        return activate(x / np.maximum(norm(x, tuple(axes), True), math.sqrt(epsilon)))

    return Case([draw.floats(shape)], oracle, {"axis": axes, "epsilon": epsilon, "activation_type": name})


def distinct(draw):
    """Values far enough apart that no dtype makes two equal."""
    shape = draw.shape(1, 3)
    return draw.rng.permutation(math.prod(shape)).reshape(shape).astype(draw.dtype()), draw.axis(len(shape))


def largest(x, axis, k):
    indices = np.flip(np.argsort(x, axis), axis).take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def top_k(draw):
    (x, axis), descending, index_dtype = distinct(draw), draw.flag(), draw.choice(["int32", "int64"])
    k = draw.integer(1, x.shape[axis])

    def oracle(x, _):
        values, indices = (part if descending else np.flip(part, axis) for part in largest(x, axis, k))
        return [values, indices.astype(index_dtype)]

    return Case([x, fixed(k)], oracle, {"axis": axis, "sorted": descending})


def arg_max(draw):
    (x, axis), keep, wants_values = distinct(draw), draw.flag(), draw.flag()
    k = 1 if draw.flag() else draw.integer(1, x.shape[axis])

    def oracle(x):
        result = largest(x, axis, k)[0 if wants_values else 1]
        return result if keep or k > 1 else result.squeeze(axis)

    return Case([x], oracle, {"axis": axis, "keepdims": keep, "top_k": k, "out_max_value": wants_values})


GENERATORS = {
    "ABS": unary(np.abs, integers=True),
    "ADD": fused(np.add, "activationtype"),
    "ALL": all_nonzero,
    "ARG_MAX": arg_max,
    "BATCH_NORM": batch_norm,
    "BIAS_ADD": bias_add,
    "CAST": cast,
    "CEIL": unary(np.ceil),
    "CLIP": clip,
    "COS": unary(np.cos),
    "DIV": fused(divide, "activationtype", low=1),
    "ELTWISE": eltwise,
    "EQUAL": binary(np.equal),
    "ERF": unary(erf),
    "EXP": exp,
    "FLOOR": unary(np.floor),
    "GELU": gelu,
    "GREATER": binary(np.greater),
    "GREATER_EQUAL": binary(np.greater_equal),
    "HARD_SIGMOID": unary(lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    "HSWISH": unary(lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "INSTANCE_NORM": instance_norm,
    "L2_NORMALIZE": l2_normalize,
    "LAYER_NORM": layer_norm,
    "LEAKY_RELU": leaky_relu,
    "LESS": binary(np.less),
    "LESS_EQUAL": binary(np.less_equal),
    "LOG": unary(np.log, 0.1),
    "LOG_SOFTMAX": partial(softmax, np.log),
    "LOGICAL_AND": logical(np.logical_and),
    "LOGICAL_NOT": logical(np.logical_not),
    "LOGICAL_OR": logical(np.logical_or),
    "MAXIMUM": binary(np.maximum),
    "MINIMUM": binary(np.minimum),
    "MOD": binary(np.fmod, low=1),
    "MUL": fused(np.multiply, "activation_type"),
    "NEG": unary(np.negative, integers=True),
    "NOT_EQUAL": binary(np.not_equal),
    "POW": power,
    "PRELU": prelu,
    "QUANT_DTYPE_CAST": unary(lambda x: x),
    "RECIPROCAL": unary(np.reciprocal, 0.25),
    "REDUCE_ALL": reduction(np.all, ["bool"], scaled=False),
    "REDUCE_L2": reduction(norm, ["float32"]),
    "REDUCE_MAX": reduction(np.max, ["int32", "int64", "int8"]),
    "REDUCE_MEAN": reduction(np.mean, ["float32"]),
    "REDUCE_MIN": reduction(np.min, ["int32", "int64", "int8"]),
    "REDUCE_PROD": reduction(np.prod, bound=1),
    "REDUCE_SUM": reduction(np.sum),
    "RELU": unary(lambda x: np.maximum(x, 0)),
    "RELU6": unary(lambda x: np.clip(x, 0, 6), high=9),
    "ROUND": unary(np.round),
    "RSQRT": unary(lambda x: x**-0.5, 0.25),
    "SCALE": scale,
    "SELECT": select,
    "SIGMOID": unary(lambda x: 1 / (1 + np.exp(-x)), -8, 8),
    "SIN": unary(np.sin),
    "SOFTMAX": partial(softmax, np.asarray),
    "SQRT": unary(np.sqrt, 0),
    "SQUARE": unary(np.square, integers=True),
    "SQUARED_DIFFERENCE": binary(lambda x, y: np.square(np.subtract(x, y))),
    "SUB": fused(np.subtract, "activationtype"),
    "SWISH": unary(lambda x: x / (1 + np.exp(-x))),
    "TANH": unary(np.tanh),
    "TOP_K": top_k,
    "WHERE": where,
}
