"""The protocol's requests, tensors and errors. Nothing here knows of HTTP servers or of the daemon."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

import tensord
from tensord import InvalidArgumentError
from tensord_shm.specs import MAX_PORTS, MAX_RANK, Priority

HEADER_LENGTH = "inference-header-content-length"
"""The HTTP header that says where a body's JSON ends and its binary tensors begin."""
VERSION = "1"
"""Of every model."""
DATATYPES = {
    np.dtype(name): name.upper().replace("FLOAT", "FP")
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905
}

_JSON_PIECE_BYTES = 1 << 18

_T = TypeVar("_T")
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(max_length=1024)]


class RegionPlacement(msgspec.Struct, frozen=True):
    """The parameters that put a tensor in shared memory."""

    shared_memory_region: Name | None = None
    shared_memory_byte_size: Count | None = None
    shared_memory_offset: Count = 0


class InputParameters(RegionPlacement, frozen=True):
    binary_data_size: Count | None = None


class OutputParameters(RegionPlacement, frozen=True):
    binary_data: bool | None = None
    classification: Count = 0


class RequestInput(msgspec.Struct, frozen=True):
    name: Name
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...], Meta(max_length=MAX_RANK)]
    datatype: Name
    parameters: InputParameters = InputParameters()
    data: msgspec.Raw = msgspec.Raw()
    """Left as text until the model has accepted the shape."""


class RequestOutput(msgspec.Struct, frozen=True):
    name: Name
    parameters: OutputParameters = OutputParameters()


class Parameters(msgspec.Struct, frozen=True):
    priority: Count = 0
    timeout: Count = 0
    """Microseconds, or 0 for the default."""
    binary_data_output: bool = False
    sequence_id: int | str = 0

    def level(self) -> Priority:
        """The protocol's 0 is the default, and 1 the highest."""
        return "high" if self.priority == 1 else "medium" if self.priority in (0, 2) else "low"


class InferenceRequest(msgspec.Struct, frozen=True):
    inputs: Annotated[tuple[RequestInput, ...], Meta(max_length=MAX_PORTS)]
    outputs: Annotated[tuple[RequestOutput, ...], Meta(max_length=MAX_PORTS)] = ()
    id: Name | None = None
    parameters: Parameters = Parameters()


def decode(text: memoryview, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(text[3:] if bytes(text[:3]) == codecs.BOM_UTF8 else text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidArgumentError(f"cannot read the request: {error}") from None


def split(body: memoryview, header_length: str | None) -> tuple[memoryview, memoryview]:
    """The JSON, and the binary tensors after it."""
    if header_length is not None and not re.fullmatch("[0-9]{1,19}", header_length):
        raise InvalidArgumentError(f"{HEADER_LENGTH} must be a number of bytes, not {header_length!r:.40}")
    length = int(header_length or len(body))
    if length > len(body):
        raise InvalidArgumentError(f"{HEADER_LENGTH} is {length}, but the body has only {len(body)} bytes")
    return body[:length], body[length:]


def raw_request(inputs: tuple[tensord.Port, ...], nbytes: int) -> InferenceRequest:
    """What a body without JSON means: all of it is the only input, and all outputs are binary."""
    if len(inputs) != 1 or inputs[0].shape.count(-1) > 1:
        raise InvalidArgumentError(
            "a request without JSON needs a model with one input, of which at most one axis is dynamic"
        )
    (port,) = inputs
    fixed = max(abs(math.prod(port.shape)) * port.dtype.itemsize, 1)
    shape = tuple(nbytes // fixed if side == -1 else side for side in port.shape)
    tensor = RequestInput(port.name, shape, datatype_of(port), InputParameters(binary_data_size=nbytes))
    return InferenceRequest((tensor,), parameters=Parameters(binary_data_output=True))


def datatype_of(port: tensord.Port) -> str:
    if port.dtype not in DATATYPES:
        raise tensord.UnsupportedModelError(f"the protocol has no datatype for {port.name!r}, a {port.dtype}")
    return DATATYPES[port.dtype]


def flatten(tensor: RequestInput) -> bytes:
    """The text of its values, between commas. Raises unless there are as many as the shape says."""
    text = bytes(tensor.data)
    if not text.startswith(b"["):
        raise InvalidArgumentError(f"the data of input {tensor.name!r} must be an array")
    flat = text.translate(None, b"[] \t\r\n")
    count = flat.count(b",") + 1 if flat.strip(b",") else 0
    if count != (needed := math.prod(tensor.shape)):
        raise InvalidArgumentError(
            f"input {tensor.name!r} has {count} values, but its shape {list(tensor.shape)} needs {needed}"
        )
    return flat if count else b""


def read_json(name: str, flat: bytes, target: NDArray[Any]) -> None:
    """Fill a flat array with what `flatten` gave. No value is rounded to an integer, or wrapped to fit."""
    kind = target.dtype.kind
    decoder = _VALUE_DECODERS[kind]
    filled = 0
    for piece in _pieces(flat):
        try:
            values = decoder.decode(b"[%b]" % piece)
            if kind in "iu":
                limits = np.iinfo(target.dtype)
                if min(values) < limits.min or max(values) > limits.max:
                    raise OverflowError(f"the range is {limits.min} to {limits.max}")
            with np.errstate(over="raise"):
                target[filled : filled + len(values)] = np.array(values, _WIDEST[kind]).astype(target.dtype)
        except (msgspec.DecodeError, ArithmeticError, ValueError) as error:
            reason = str(error).partition(" - at")[0]
            raise InvalidArgumentError(
                f"input {name!r} has a value that is no {DATATYPES[target.dtype]}: {reason}"
            ) from None
        filled += len(values)
    if filled != target.size:
        raise InvalidArgumentError(f"the data of input {name!r} has an empty array in it")


def write_json(array: NDArray[Any]) -> msgspec.Raw:
    values = array.ravel().tolist()
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        return msgspec.Raw(json.dumps(values))  # NaN and Infinity, which tritonclient reads, and not null.
    return msgspec.Raw(msgspec.json.encode(values))


def _pieces(flat: bytes) -> Iterator[bytes]:
    """As Python objects, values take many times the room of their text, so only few are that at a time."""
    start = 0
    while start < len(flat):
        end = flat.find(b",", start + _JSON_PIECE_BYTES)
        end = len(flat) if end < 0 else end
        yield flat[start:end]
        start = end + 1


_WIDEST = {"b": np.bool_, "i": np.int64, "u": np.uint64, "f": np.float64}
_VALUE_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "b": msgspec.json.Decoder(list[bool]),
    "i": msgspec.json.Decoder(list[int]),
    "u": msgspec.json.Decoder(list[int]),
    "f": msgspec.json.Decoder(list[float]),
}
