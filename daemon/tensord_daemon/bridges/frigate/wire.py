"""The messages of Frigate's ZMQ detector. Nothing here knows of sockets or models."""

import math
import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensord import InvalidArgumentError

ROWS, COLUMNS = 20, 6
"""Of a result."""
MAX_HEADER_BYTES = 4096

Row = tuple[float, float, Sequence[float]]
"""Class, score, and (ymin, xmin, ymax, xmax) as fractions of the frame."""
_ROW = struct.Struct(f"<{COLUMNS}f")

ModelType = Literal["ssd", "yologeneric", "yolox", "yolonas", "dfine", "rfdetr"]
_Side = Annotated[int, msgspec.Meta(ge=1, le=8192)]


class FrameKind(msgspec.Struct, frozen=True):
    """All that a frame's header says. It names no model and no layout."""

    shape: tuple[_Side, _Side, _Side, _Side]
    dtype: Literal["uint8", "float32"]
    model_type: ModelType = "ssd"


class Check(NamedTuple):
    name: str


class Upload(NamedTuple):
    name: str
    data: memoryview


class FrigateFrame(NamedTuple):
    kind: FrameKind
    pixels: NDArray[Any]


class Counts(msgspec.Struct):
    """Since the bridge started."""

    frames: int = 0
    failed: int = 0
    late: int = 0
    """Replies, of any kind, that came after Frigate had stopped waiting."""


class _Header(msgspec.Struct):
    model_request: bool = False
    model_data: bool = False
    model_name: str = ""


_HEADER = msgspec.json.Decoder(_Header)
_KIND = msgspec.json.Decoder(FrameKind)


def parse(parts: Sequence[memoryview]) -> Check | Upload | FrigateFrame:
    if not 1 <= len(parts) <= 2 or len(parts[0]) > MAX_HEADER_BYTES:
        raise InvalidArgumentError(
            f"a request is a JSON header of at most {MAX_HEADER_BYTES} bytes, and perhaps one part of data"
        )
    data = parts[1] if len(parts) == 2 else memoryview(b"")
    try:
        header = _HEADER.decode(parts[0])
        if header.model_request:
            return Check(header.model_name)
        if header.model_data:
            return Upload(header.model_name, data)
        kind = _KIND.decode(parts[0])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidArgumentError(f"the header is not that of a check, upload or frame: {error}") from None
    needed = math.prod(kind.shape) * np.dtype(kind.dtype).itemsize
    if len(data) != needed:
        raise InvalidArgumentError(f"a {kind.dtype} frame {kind.shape} has {needed} bytes, not {len(data)}")
    return FrigateFrame(kind, np.frombuffer(data, kind.dtype).reshape(kind.shape))


def check_reply(check: Check, counts: Counts) -> list[bytes]:
    """Always "not available", as only that makes Frigate send its file."""
    reply = {"model_available": False, "model_loaded": False, "model_name": check.name, "counts": counts}
    return [msgspec.json.encode(reply)]


def upload_reply(upload: Upload, counts: Counts, error: str = "") -> list[bytes]:
    reply = {"model_saved": not error, "model_loaded": not error, "model_name": upload.name, "counts": counts}
    return [msgspec.json.encode(reply | {"error": error} if error else reply)]


def pack_rows(rows: Sequence[Row]) -> bytes:
    """The reply to a frame: up to ROWS rows, and then zeros."""
    packed = b"".join(_ROW.pack(index, score, *box) for index, score, box in rows)
    return packed.ljust(ROWS * _ROW.size, b"\0")


def error_reply(error: str) -> list[bytes]:
    """No detections. Frigate ignores the reason, but it fails on a result of any other shape."""
    header = {"shape": (ROWS, COLUMNS), "dtype": "float32", "error": error}
    return [msgspec.json.encode(header), pack_rows([])]
