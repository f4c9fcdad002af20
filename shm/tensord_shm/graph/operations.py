"""The operations that a built graph can hold: OpenHarmony NNRt's, under its names and attribute tags."""

import contextlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensord_shm.specs import MAX_PORTS

DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64",
)  # fmt: skip
"""In NNRt's order, which numbers them from 1."""

REQUIRED: Any = object()
"""In place of a default."""

_INT16, _INT32 = 2**15, 2**31
_FLOAT32_MAX = 3.4028235e38


@dataclass(frozen=True)
class Attribute:
    parse: Callable[[Any], Any]
    """From any accepted spelling of a value to the stored one. Raises TypeError or ValueError."""
    wanted: str
    """What `parse` accepts, for a message."""
    default: Any


@dataclass(frozen=True)
class OperationType:
    inputs: range
    outputs: range = range(1, 2)
    attributes: Mapping[str, Attribute] = field(default_factory=dict)

    def tag(self, name: str) -> str | None:
        """Underscores do not count, since NNRt has both `activationtype` and `activation_type`."""
        bare = name.replace("_", "")
        return next((tag for tag in self.attributes if tag.replace("_", "") == bare), None)


def _flattened(value: Any, depth: int = 2) -> list[Any]:
    """Scalars, lists, lists of pairs and numpy's forms of them all become flat lists."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        return [value]
    if not depth or len(value) > MAX_PORTS:
        raise ValueError
    return [scalar for item in value for scalar in _flattened(item, depth - 1)]


def _scalar(value: Any) -> Any:
    (scalar,) = _flattened(value)
    return scalar


def _bounded(value: Any, least: int, most: int = _INT32 - 1) -> int:
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError
    return number


def _at_least(least: int) -> str:
    return "" if least == -_INT32 else f" of at least {least}"


def _integer(default: Any = REQUIRED, *, least: int = -_INT32) -> Attribute:
    return Attribute(lambda value: _bounded(_scalar(value), least), f"an integer{_at_least(least)}", default)


def _integers(default: Any = REQUIRED, *, count: int | None = None, least: int = -_INT32) -> Attribute:
    """Where there must be `count`, one stands for all."""

    def parse(value: Any) -> tuple[int, ...]:
        numbers = tuple(_bounded(item, least) for item in _flattened(value))
        if count is None or len(numbers) == count:
            return numbers
        (number,) = numbers
        return (number,) * count

    return Attribute(parse, f"{f'1 or {count} ' if count else ''}integers{_at_least(least)}", default)


def _window(default: Any) -> Attribute:
    """A height and a width, which TFLite's kernels keep in 16 bits."""
    pair = _integers(count=2).parse
    wanted = f"1 or 2 integers from 1 to {_INT16 - 1}"
    return Attribute(
        lambda value: tuple(_bounded(size, 1, _INT16 - 1) for size in pair(value)), wanted, default
    )


def _real(default: Any = REQUIRED, *, least: float = -math.inf, finite: bool = True) -> Attribute:
    def parse(value: Any) -> float | str:
        number = float(_scalar(value))
        overflows = abs(number) > _FLOAT32_MAX
        if not number >= least or (finite and overflows):
            raise ValueError
        # JSON has no infinity, and float() reads these strings.
        return str(math.copysign(math.inf, number)) if overflows else number

    bound = "" if least == -math.inf else f" of at least {least}"
    return Attribute(parse, f"a {'finite ' if finite else ''}number{bound}", default)


def _positive_reals(count: int) -> Attribute:
    def parse(value: Any) -> tuple[float, ...]:
        numbers = tuple(map(float, _flattened(value)))
        if len(numbers) != count or not all(0 < number < _FLOAT32_MAX for number in numbers):
            raise ValueError
        return numbers

    return Attribute(parse, f"{count} positive numbers", REQUIRED)


def _flag(default: Any = False) -> Attribute:
    return Attribute(lambda value: bool((False, True).index(_scalar(value))), "True or False", default)


def _choice(names: Sequence[str], default: Any, *, first: int = 0) -> Attribute:
    """A name, or NNRt's number for it."""

    def parse(value: Any) -> str:
        value = _scalar(value)
        with contextlib.suppress(TypeError):
            if 0 <= (position := operator.index(value) - first) < len(names):
                return names[position]
        # The second is how numpy's dtypes and scalar types spell themselves.
        return names[names.index(str(getattr(value, "__name__", value)).lower())]

    return Attribute(parse, "one of " + ", ".join(map(repr, names)), default)


def _type(inputs: int | range, outputs: int | range = 1, /, **attributes: Attribute) -> OperationType:
    counts = [count if isinstance(count, range) else range(count, count + 1) for count in (inputs, outputs)]
    return OperationType(counts[0], counts[1], attributes)


_MANY = range(1, MAX_PORTS + 1)
_WITH_BIAS = range(2, 4)
_ACTIVATION = _choice(("none", "relu", "relu6"), "none")
_DTYPE = _choice(DTYPES, None, first=1)
_ONES = _window((1, 1))
_PADDING = {"pad_mode": _choice(("same", "valid"), None), "pad": _integers(None, count=4, least=0)}
_CONVOLUTION = {"strides": _ONES, "dilation": _ONES, **_PADDING, "activation_type": _ACTIVATION}
_POOL = _type(
    1,
    kernel_size=_window(None),
    stride=_ONES,
    **_PADDING,
    round_mode=_choice(("floor", "ceil"), "floor"),
    **{"global": _flag()},
    activation_type=_ACTIVATION,
)
_REDUCTION = _type(2, keep_dims=_flag(), reduce_to_end=_flag(), coeff=_real(1.0))
_MASK = _integer(0, least=0)

_UNARY = (
    "ABS", "CEIL", "COS", "ERF", "FLOOR", "HARD_SIGMOID", "HSWISH", "LOG", "LOGICAL_NOT", "NEG", "RANK",
    "RECIPROCAL", "RELU", "RELU6", "ROUND", "RSQRT", "SHAPE", "SIGMOID", "SIN", "SQRT", "SQUARE", "SWISH",
    "TANH",
)  # fmt: skip
_BINARY = (
    "BIAS_ADD", "EQUAL", "EXPAND_DIMS", "FILL", "GATHER_ND", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL",
    "LOGICAL_AND", "LOGICAL_OR", "MAXIMUM", "MINIMUM", "MOD", "NOT_EQUAL", "PRELU", "RESHAPE",
    "SQUARED_DIFFERENCE", "TRANSPOSE",
)  # fmt: skip
_TERNARY = ("GATHER", "SCATTER_ND", "SELECT", "SPARSE_TO_DENSE", "WHERE")

OPERATIONS: Mapping[str, OperationType] = {
    **dict.fromkeys(_UNARY, _type(1)),
    **dict.fromkeys(_BINARY, _type(2)),
    **dict.fromkeys(_TERNARY, _type(3)),
    **dict.fromkeys(("ADD", "DIV", "SUB"), _type(2, activationtype=_ACTIVATION)),
    **dict.fromkeys(("AVG_POOL", "MAX_POOL"), _POOL),
    **{f"REDUCE_{kind}": _REDUCTION for kind in ("ALL", "L2", "MAX", "MEAN", "MIN", "PROD", "SUM")},
    "ALL": _type(2, keep_dims=_flag()),
    "ARG_MAX": _type(
        1, axis=_integer(-1), keepdims=_flag(), top_k=_integer(1, least=1), out_max_value=_flag()
    ),
    "ASSERT": _type(2, summarize=_integer(0)),
    "BATCH_NORM": _type(5, epsilon=_real(1e-4, least=0)),
    "BATCH_TO_SPACE_ND": _type(
        1, blocksize=_integers(count=2, least=1), crops=_integers((0, 0, 0, 0), count=4, least=0)
    ),
    "BROADCAST_TO": _type(1, shape=_integers(least=1)),
    "CAST": _type(range(1, 3)),
    "CLIP": _type(1, min=_real("-inf", finite=False), max=_real("inf", finite=False)),
    "CONCAT": _type(_MANY, axis=_integer(0)),
    "CONSTANT_OF_SHAPE": _type(1, data_type=_DTYPE, value=_real(0.0, finite=False)),
    "CONV2D": _type(_WITH_BIAS, **_CONVOLUTION, group=_integer(1, least=1)),
    "CONV2D_TRANSPOSE": _type(
        _WITH_BIAS,
        **_CONVOLUTION,
        group=_integer(1, least=1),
        output_paddings=_integers((0, 0), count=2, least=0),
    ),
    "CROP": _type(2, axis=_integer(0), offset=_integers((0,), least=0)),
    "DEPTH_TO_SPACE": _type(1, block_size=_integer(least=1), mode=_choice(("dcr", "crd"), "dcr")),
    "DEPTHWISE_CONV2D_NATIVE": _type(_WITH_BIAS, **_CONVOLUTION),
    "DETECTION_POST_PROCESS": _type(
        3,
        4,
        input_size=_integer(None),
        scale=_positive_reals(4),
        nms_iou_threshold=_real(least=0),
        nms_score_threshold=_real(0.0),
        max_detections=_integer(least=1),
        detections_per_class=_integer(100, least=1),
        max_classes_per_detection=_integer(1, least=1),
        num_classes=_integer(least=1),
        use_regular_nms=_flag(),
        out_quantized=_flag(),
    ),
    "ELTWISE": _type(2, mode=_choice(("prod", "sum", "max"), "prod")),
    "EXP": _type(1, base=_real(-1.0), scale=_real(1.0), shift=_real(0.0)),
    "FLATTEN": _type(1, axis=_integer(1)),
    "FULL_CONNECTION": _type(
        _WITH_BIAS,
        axis=_integer(None),
        use_axis=_flag(None),
        has_bias=_flag(None),
        activationtype=_ACTIVATION,
    ),
    "GELU": _type(1, approximate=_flag()),
    "INSTANCE_NORM": _type(3, epsilon=_real(0.0, least=0)),
    "L2_NORMALIZE": _type(1, axis=_integers((0,)), epsilon=_real(1e-6, least=0), activation_type=_ACTIVATION),
    "LAYER_NORM": _type(
        3,
        begin_norm_axis=_integer(1),
        begin_param_axis=_integer(None),
        epsilon=_real(1e-7, least=0),
        elementwise_affine=_flag(True),
    ),
    "LEAKY_RELU": _type(1, negative_slope=_real(0.0)),
    "LOG_SOFTMAX": _type(1, axis=_integer(0)),
    "LRN": _type(
        1,
        depth_radius=_integer(least=0),
        bias=_real(),
        alpha=_real(),
        beta=_real(),
        norm_region=_choice(("across_channels",), "across_channels"),
    ),
    "LSTM": _type(
        6,
        3,
        **dict.fromkeys(("bidirectional", "has_bias"), _flag()),
        **dict.fromkeys(
            ("input_size", "hidden_size", "num_layers", "num_directions", "proj_size"), _integer(0)
        ),
        **dict.fromkeys(("dropout", "zoneout_cell", "zoneout_hidden"), _real(0.0)),
    ),
    "MATMUL": _type(2, transpose_a=_flag(), transpose_b=_flag(), activation_type=_ACTIVATION),
    "MUL": _type(2, activation_type=_ACTIVATION),
    "ONE_HOT": _type(4, axis=_integer(-1)),
    "PAD": _type(
        2,
        constant_value=_real(0.0, finite=False),
        padding_mode=_choice(("constant", "reflect", "symmetric"), "constant"),
    ),
    "POW": _type(2, scale=_real(1.0), shift=_real(0.0)),
    "QUANT_DTYPE_CAST": _type(1, src_t=_DTYPE, dst_t=_DTYPE, axis=_integer(None)),
    "RANGE": _type(range(2), start=_integer(0), limit=_integer(), delta=_integer(1)),
    "RESIZE_BILINEAR": _type(
        1,
        new_height=_integer(least=1),
        new_width=_integer(least=1),
        preserve_aspect_ratio=_flag(),
        coordinate_transform_mode=_choice(("asymmetric", "align_corners", "half_pixel"), "asymmetric"),
        exclude_outside=_flag(),
    ),
    "SCALE": _type(_WITH_BIAS, axis=_integer(None), activationtype=_ACTIVATION),
    "SLICE": _type(3, axes=_integers(None)),
    "SOFTMAX": _type(1, axis=_integer(-1)),
    "SPACE_TO_BATCH_ND": _type(
        1, block_shape=_integers(count=2, least=1), paddings=_integers((0, 0, 0, 0), count=4, least=0)
    ),
    "SPACE_TO_DEPTH": _type(1, block_size=_integer(least=1)),
    "SPLIT": _type(
        1, _MANY, axis=_integer(0), output_num=_integer(None, least=1), size_splits=_integers((), least=-1)
    ),
    "SQUEEZE": _type(1, axis=_integers(())),
    "STACK": _type(_MANY, axis=_integer(0)),
    "STRIDED_SLICE": _type(
        4, begin_mask=_MASK, end_mask=_MASK, ellipsis_mask=_MASK, new_axis_mask=_MASK, shrink_axis_mask=_MASK
    ),
    "TILE": _type(2, dims=_integers(None)),
    "TOP_K": _type(2, 2, sorted=_flag(True), axis=_integer(-1)),
    "UNSQUEEZE": _type(1, axis=_integers()),
    "UNSTACK": _type(1, _MANY, axis=_integer(0)),
}
