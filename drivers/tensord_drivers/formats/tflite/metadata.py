"""What a TFLite file says about itself: TFLite Support's metadata, and the zip archive appended to it."""

import io
import logging
import math
import zipfile
import zlib
from typing import Literal

from tensord_drivers.formats.tflite.flatbuffer import Flatbuffer, Table
from tensord_drivers.formats.tflite.reader import read_metadata_buffer
from tensord_shm.errors import InvalidModelError
from tensord_shm.specs import Metadata

MAX_LABEL_BYTES = 4 << 20
MAX_LABELS = 200_000
_MAX_ARCHIVE_BYTES = 32 << 20
_MAX_ARCHIVE_FILES = 1000
_MAX_CHANNELS = 64

# Slots and constants of the metadata schema, which no package that we depend on carries.
_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS = 2, 3
_TENSOR_CONTENT, _TENSOR_PROCESS_UNITS, _TENSOR_FILES = 3, 4, 6
_FILE_NAME, _FILE_TYPE = 0, 2
_LABEL_FILE_TYPES = (2, 3)
_UNION_TYPE, _UNION_VALUE = 0, 1
_NORMALIZATION, _NORMALIZATION_MEAN, _NORMALIZATION_STD = 1, 0, 1
_IMAGE, _IMAGE_COLOR_SPACE, _RGB = 2, 0, 1

_log = logging.getLogger(__name__)


def read_metadata(data: memoryview) -> Metadata:
    """The first input's normalisation and the first labels of an output.

    A model runs without either, so a part that is damaged or too large is logged and left out.
    """
    try:
        subgraph = _main_subgraph(data)
        if subgraph is None:
            return Metadata()
        inputs = subgraph.tables(_SUBGRAPH_INPUTS)
        mean, scale = _normalization(inputs[0]) if inputs else (None, None)
        channel_order = _channel_order(inputs[0]) if inputs else None
        label_file = _label_file(subgraph)
    except InvalidModelError as error:
        _log.warning("ignoring a model's metadata: %r", str(error))
        return Metadata()
    labels = _labels(data, label_file) if label_file else ()
    return Metadata(labels=labels, mean=mean, scale=scale, channel_order=channel_order)


def _main_subgraph(data: memoryview) -> Table | None:
    buffer = read_metadata_buffer(data, "TFLITE_METADATA")
    subgraphs = Flatbuffer(buffer).root().tables(_MODEL_SUBGRAPHS) if buffer else []
    return subgraphs[0] if subgraphs else None


def _member(union: Table | None, wanted: int) -> Table | None:
    return union.table(_UNION_VALUE) if union and union.scalar(_UNION_TYPE, "B") == wanted else None


def _normalization(tensor: Table) -> tuple[tuple[float, ...] | None, tuple[float, ...] | None]:
    for unit in tensor.tables(_TENSOR_PROCESS_UNITS):
        if options := _member(unit, _NORMALIZATION):
            mean, std = options.vector(_NORMALIZATION_MEAN, "f"), options.vector(_NORMALIZATION_STD, "f")
            counts_fit = all(1 <= len(values) <= _MAX_CHANNELS for values in (mean, std))
            if counts_fit and all(map(math.isfinite, mean + std)) and 0 not in std:
                return mean, tuple(1 / deviation for deviation in std)
            _log.warning("ignoring a model's normalisation, which is empty, infinite or divides by zero")
    return None, None


def _channel_order(tensor: Table) -> Literal["rgb"] | None:
    image = _member(tensor.table(_TENSOR_CONTENT), _IMAGE)
    return "rgb" if image and image.scalar(_IMAGE_COLOR_SPACE, "b") == _RGB else None


def _label_file(subgraph: Table) -> str | None:
    for output in subgraph.tables(_SUBGRAPH_OUTPUTS):
        for file in output.tables(_TENSOR_FILES):
            if file.scalar(_FILE_TYPE, "b") in _LABEL_FILE_TYPES:
                return file.string(_FILE_NAME)
    return None


def _labels(data: memoryview, name: str) -> tuple[str, ...]:
    """One for each line. A blank line inside the file holds the place of a class without a name."""
    try:
        content = _archived(bytes(data[-_MAX_ARCHIVE_BYTES:]), name)
    # zipfile reports damage through all of these, and encryption through RuntimeError.
    except (
        zipfile.BadZipFile,
        zlib.error,
        KeyError,
        ValueError,
        OverflowError,
        EOFError,
        RuntimeError,
    ) as error:
        _log.warning("ignoring a model's labels in %r: %r", name[:80], str(error)[:200])
        return ()
    return tuple(line.decode("utf-8-sig", "replace").strip() for line in content.rstrip().splitlines())


def _archived(tail: bytes, name: str) -> bytes:
    """An archive's directory comes last, so the end of the file is enough to read it."""
    if tail.count(b"PK\x01\x02") > _MAX_ARCHIVE_FILES:
        raise ValueError(f"the archive lists more than {_MAX_ARCHIVE_FILES} files")
    with zipfile.ZipFile(io.BytesIO(tail)) as archive:
        # zipfile bounds the output of no other method.
        if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is neither stored nor deflated")
        with archive.open(name) as file:
            content = file.read(MAX_LABEL_BYTES + 1)
    if len(content) > MAX_LABEL_BYTES or max(content.count(b"\n"), content.count(b"\r")) > MAX_LABELS:
        raise ValueError(f"it has more than {MAX_LABEL_BYTES:,} bytes or {MAX_LABELS:,} lines")
    return content
