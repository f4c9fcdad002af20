"""What a TFLite file says about itself: TFLite Support's metadata, and the zip archive appended to it."""

import io
import logging
import math
import warnings
import zipfile
import zlib
from collections.abc import Hashable, Iterator
from typing import Literal

from tensord_drivers.formats.metadata import own, ultralytics
from tensord_drivers.formats.metadata.endings import GraphFacts, Producer, trace_ending
from tensord_drivers.formats.tflite.flatbuffer import Flatbuffer, Table
from tensord_drivers.formats.tflite.reader import read_metadata_buffer, read_model
from tensord_drivers.model import operators
from tensord_drivers.model.description import Operation, Subgraph
from tensord_shm.errors import InvalidArgumentError, InvalidModelError
from tensord_shm.labels import MAX_CLASSES, Labels, parse_labels
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import Metadata

MAX_MEMBER_BYTES = 4 << 20
_OWN_MEMBER = "tensord.json"
_ULTRALYTICS_MEMBERS = ("metadata.json", "temp_meta.txt", "meta.txt")
"""Its earlier releases list the second as a label file, which it is not. The third is YOLOv5's."""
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


def read_statements(data: memoryview) -> Iterator[tuple[str, Statement]]:
    """Each with where it comes from, the strongest first.

    A model runs without any, so a part that is damaged or too large is logged and left out.
    """
    tail = bytes(data[-_MAX_ARCHIVE_BYTES:])
    if content := _archived(tail, _OWN_MEMBER):
        yield own.ORIGIN, own.read(content)
    try:
        if subgraph := _main_subgraph(data):
            yield "TFLite's metadata", _statement(subgraph, tail)
    except InvalidModelError as error:
        _log.warning("ignoring a model's metadata: %r", str(error))
    for name in _ULTRALYTICS_MEMBERS:
        if content := _archived(tail, name):
            yield ultralytics.ORIGIN, ultralytics.from_text(content.decode("utf-8-sig", "replace"))


def with_metadata(data: bytes, metadata: Metadata) -> bytes:
    """The file with tensord's own metadata added to its archive, or in a new one."""
    file = io.BytesIO(data)
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Duplicate name")  # The later one is the one that is read.
        archive.writestr(zipfile.ZipInfo(_OWN_MEMBER), own.write(metadata))
    return file.getvalue()


def read_graph(data: memoryview) -> GraphFacts:
    model = read_model(data)
    entry = model.entry_points[0]
    graph = model.subgraphs[entry.subgraph]
    producers = graph.producers()
    steps: dict[Hashable, Producer] = {
        index: _step(operation, graph) for index, operation in producers.items()
    }
    names = zip(entry.output_names, graph.outputs, strict=False)
    last = [producers[index].operator for index in graph.outputs if index in producers]
    counts = [each.num_classes for each in last if isinstance(each, operators.DetectionPostProcess)]
    class_count = counts[0] if counts and 0 < counts[0] <= MAX_CLASSES else None
    return GraphFacts({name: trace_ending(steps, index) for name, index in names}, class_count)


def _step(operation: Operation, graph: Subgraph) -> Producer:
    computed = [index for index in operation.inputs if index >= 0 and graph.tensors[index].data is None]
    if not computed:
        return Producer("other")
    match operation.operator:
        case operators.Dequantize():
            quantization = graph.tensors[computed[0]].quantization
            return Producer("keeps", computed[0], max(quantization.scales) if quantization else 0)
        case operators.Identity() | operators.Transpose() | operators.Quantize():
            return Producer("keeps", computed[0])
        case operators.Binary(function="ADD") if len(computed) == 1:
            return Producer("keeps", computed[0], shifts=True)
        case operators.Softmax():
            return Producer("normalizes")
        case operators.Unary(function="LOGISTIC"):
            return Producer("squashes")
        case operators.FullyConnected() | operators.MatMul() | operators.Convolution():
            return Producer("weighs")
    return Producer("other")


def _statement(subgraph: Table, tail: bytes) -> Statement:
    """The first input's normalisation, and the first labels of an output."""
    inputs = subgraph.tables(_SUBGRAPH_INPUTS)
    mean, scale = _normalization(inputs[0]) if inputs else (None, None)
    name = _label_file(subgraph)
    return Statement(
        labels=_labels(tail, name) if name and name not in _ULTRALYTICS_MEMBERS else None,
        mean=mean,
        scale=scale,
        channel_order=_channel_order(inputs[0]) if inputs else None,
    )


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


def _labels(tail: bytes, name: str) -> Labels | None:
    try:
        return parse_labels(_archived(tail, name), f"{name[:80]} inside the model")
    except InvalidArgumentError as error:
        _log.warning("ignoring a model's labels: %r", str(error)[:300])
        return None


def _archived(tail: bytes, name: str) -> bytes:
    """Empty if there is no such member. An archive's directory comes last, so the file's end is enough."""
    try:
        return _extract(tail, name) if zipfile.is_zipfile(io.BytesIO(tail)) else b""
    except KeyError:
        return b""
    # zipfile reports damage through all of these, and encryption through RuntimeError.
    except (zipfile.BadZipFile, zlib.error, ValueError, OverflowError, EOFError, RuntimeError) as error:
        _log.warning("ignoring %r inside a model: %r", name[:80], str(error)[:200])
        return b""


def _extract(tail: bytes, name: str) -> bytes:
    if tail.count(b"PK\x01\x02") > _MAX_ARCHIVE_FILES:
        raise ValueError(f"the archive lists more than {_MAX_ARCHIVE_FILES} files")
    with zipfile.ZipFile(io.BytesIO(tail)) as archive:
        # zipfile bounds the output of no other method.
        if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is neither stored nor deflated")
        with archive.open(name) as file:
            content = file.read(MAX_MEMBER_BYTES + 1)
    if len(content) > MAX_MEMBER_BYTES:
        raise ValueError(f"it has more than {MAX_MEMBER_BYTES:,} bytes")
    return content
