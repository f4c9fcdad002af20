"""Moving values between dtypes and quantizations. Constants are converted here and now."""

import msgspec
import numpy as np

from tensord_drivers.formats.builder import (
    BOOL,
    FLOAT,
    INT32,
    Encoding,
    GraphBuilder,
    Operand,
    constant,
    integers,
    quantized,
    real,
)
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError
from tensord_drivers.model.sizes import is_known
from tensord_shm.specs import ITEM_SIZES, QuantParams

EIGHT_BITS = ("int8", "uint8")
KERNEL_DTYPES = (*EIGHT_BITS, "int16")

_LARGEST_FLOAT32_IN_INT32 = 2**31 - 128


def has_kernels(encoding: Encoding, dtypes: tuple[str, ...] = KERNEL_DTYPES) -> bool:
    """Whether TFLite's integer kernels take activations that are encoded so."""
    q = encoding.quantization
    if q is None or q.axis is not None or encoding.dtype not in dtypes:
        return False
    return encoding.dtype != "int16" or q.zero_points == (0,)


def can_sum(encoding: Encoding, count: int) -> bool:
    """Whether so many stored integers surely fit the 32 bits in which kernels add them up."""
    return is_known([count]) and bool(count * 2 ** (8 * ITEM_SIZES[encoding.dtype]) <= 2**31)


def scale_of(encoding: Encoding) -> float:
    assert encoding.quantization is not None
    return encoding.quantization.scales[0]


def with_sign_of(encoding: Encoding, dtype: str) -> Encoding:
    """The same reals in the other 8-bit dtype."""
    q = encoding.quantization
    if q is None or {encoding.dtype, dtype} != set(EIGHT_BITS):
        return encoding
    shift = 128 if dtype == "uint8" else -128
    return quantized(dtype, q.scales, tuple(point + shift for point in q.zero_points), q.axis)


def cast(b: GraphBuilder, x: Operand, to: Encoding) -> Operand:
    """Convert the stored numbers, whatever they stand for."""
    if x.encoding == to:
        return x
    if (array := x.array) is not None:
        return b.derive((x, "cast", to), array.size, lambda: constant(array, to))
    if "uint64" in (x.dtype, to.dtype):
        raise UnsupportedOperationError("TFLite cannot convert from or to uint64")
    return b.emit(ops.Cast(), x, to=to)


def to_float(b: GraphBuilder, x: Operand) -> Operand:
    """The reals that a float or quantized tensor stands for."""
    if not x.encoding.is_real:
        raise MalformedError(f"an operand is plain {x.dtype}, but must be a float or have quantization")
    if x.quantization is not None:
        return dequantize(b, x, x.quantization)
    _refuse_wide(x)
    return cast(b, x, FLOAT)


def dequantize(b: GraphBuilder, x: Operand, q: QuantParams) -> Operand:
    if (array := x.array) is not None:
        return b.derive((x, "dequantize", q), array.size, lambda: real(q.dequantize(array)))
    if has_kernels(x.encoding):
        return b.emit(ops.Dequantize(), x, to=FLOAT)
    scales, zero_points = _along_axis(q, x.rank)
    return b.binary("MUL", b.binary("SUB", cast(b, x, FLOAT), zero_points), scales)


def convert(b: GraphBuilder, x: Operand, to: Encoding) -> Operand:
    """The same numbers in another encoding, rounded and saturated if that is quantized."""
    q = to.quantization
    if x.encoding == to:
        return x
    if q is None:
        return cast(b, to_float(b, x) if x.quantization else x, to)
    if x.array is not None:
        reals = to_float(b, x).array
        assert reals is not None
        return b.derive(
            (x, "quantize", to), reals.size, lambda: constant(q.quantize(np.nan_to_num(reals)), to)
        )
    if _can_requantize(x.encoding, to):
        return b.emit(ops.Quantize(), x, to=to)
    if has_kernels(to):
        return b.emit(ops.Quantize(), _clamp_for(b, to_float(b, x), to), to=to)
    scales, zero_points = _along_axis(q, x.rank)
    steps = b.binary("ADD", b.unary("ROUND", b.binary("DIV", to_float(b, x), scales)), zero_points)
    return cast(b, _saturate(b, steps, q), to)


def _can_requantize(source: Encoding, to: Encoding) -> bool:
    """Whether an integer kernel does it. That multiplies by the ratio of the scales in 32 bits, and wraps."""
    if not has_kernels(source) or not has_kernels(to) or {source.dtype, to.dtype} == {"uint8", "int16"}:
        return False
    return bool(scale_of(source) / scale_of(to) * 2 ** (8 * ITEM_SIZES[source.dtype]) < 2**30)


def _clamp_for(b: GraphBuilder, x: Operand, to: Encoding) -> Operand:
    """Limit floats to what a quantized encoding holds. QUANTIZE wraps beyond 2**31 steps, as for 1 / 0."""
    assert to.quantization is not None
    (scale,), (zero_point,), limits = to.quantization.scales, to.quantization.zero_points, np.iinfo(to.dtype)
    raised = b.binary("MAXIMUM", x, real(scale * (limits.min - zero_point)))
    return b.binary("MINIMUM", raised, real(scale * (limits.max - zero_point)))


def narrow(b: GraphBuilder, x: Operand, to: Encoding, num_bits: int) -> Operand:
    """Convert to a quantized encoding, and saturate to fewer bits than its dtype has."""
    assert to.quantization is not None
    limits = msgspec.structs.replace(to.quantization, num_bits=num_bits)
    stored = convert(b, x, to)
    if has_kernels(to):
        return _saturate(b, stored, limits)
    return cast(b, _saturate(b, cast(b, stored, INT32), limits), to)


def promote(b: GraphBuilder, *values: Operand) -> list[Operand]:
    """Operands in one dtype that TFLite computes in and that holds them all: float32, int32 or int64."""
    for value in values:
        _refuse_wide(value)
    if any(value.encoding.is_real for value in values):
        return [convert(b, value, FLOAT) for value in values]
    wide = any(value.dtype in ("int64", "uint32") for value in values)
    return [cast(b, value, Encoding("int64") if wide else INT32) for value in values]


def movable(b: GraphBuilder, x: Operand) -> Operand:
    """The tensor in an encoding that TFLite's operators for moving and ordering data all take."""
    if has_kernels(x.encoding) or (x.dtype in EIGHT_BITS and x.quantization is None):
        return x
    return promote(b, x)[0]


def alike(b: GraphBuilder, values: list[Operand], target: Encoding) -> list[Operand]:
    """Operands that are copied into one result, in one encoding. The result's saves a second rounding."""
    if has_kernels(target) and all(value.encoding.is_real for value in values):
        return [convert(b, value, target) for value in values]
    if all(value.encoding == values[0].encoding for value in values):
        return [movable(b, value) for value in values]
    return promote(b, *values)


def to_bool(b: GraphBuilder, x: Operand) -> Operand:
    """Whether each element is other than zero."""
    if x.dtype == "bool":
        return x
    (x,) = promote(b, x)
    return b.binary("NOT_EQUAL", x, constant(0, x.encoding), to=BOOL)


def to_index(b: GraphBuilder, x: Operand, what: str) -> Operand:
    """An operand that holds indices or sizes, as int32, and constant if its elements are known."""
    if x.encoding.is_real or x.dtype == "bool":
        raise MalformedError(f"{what} must be plain integers, not {x.encoding}")
    if (array := x.array) is not None:
        return b.derive((x, "index"), array.size, lambda: integers(array))
    if x.elements is not None and is_known(x.elements):
        return integers(np.reshape(x.elements, x.shape))
    return cast(b, x, INT32)


def as_indices(b: GraphBuilder, indices: Operand, target: Encoding) -> Operand:
    """A result that holds indices or sizes, which the graph may declare as int32 or int64."""
    if target not in (INT32, Encoding("int64")):
        raise MalformedError(f"its result is int32 or int64, not {target}")
    return cast(b, indices, target)


def known_integers(b: GraphBuilder, x: Operand, what: str) -> tuple[int, ...]:
    """The elements of an operand that decides the structure of the lowering."""
    index = to_index(b, x, what)
    if index.array is None:
        raise UnsupportedOperationError(f"{what} must be a constant")
    if index.elements is None:
        raise MalformedError(f"{what} must be a short list, not {index.array.size} integers")
    return index.elements


def known_integer(b: GraphBuilder, x: Operand, what: str) -> int:
    values = known_integers(b, x, what)
    if len(values) != 1:
        raise MalformedError(f"{what} must be one integer, not {len(values)}")
    return values[0]


def _refuse_wide(x: Operand) -> None:
    if x.dtype in ("float64", "uint64"):
        raise UnsupportedOperationError(f"TFLite does not compute in {x.dtype}; use float32 or int64")


def _along_axis(q: QuantParams, rank: int) -> tuple[Operand, Operand]:
    shape = () if q.axis is None else (-1, *[1] * (rank - 1 - q.axis))
    return real(np.reshape(q.scales, shape)), real(np.reshape(q.zero_points, shape))


def _saturate(b: GraphBuilder, stored: Operand, q: QuantParams) -> Operand:
    low = -(2 ** (q.num_bits - 1)) if q.signed else 0
    high = min(low + 2**q.num_bits - 1, _LARGEST_FLOAT32_IN_INT32)
    raised = b.binary("MAXIMUM", stored, constant(low, stored.encoding))
    return b.binary("MINIMUM", raised, constant(high, stored.encoding))
