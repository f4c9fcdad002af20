"""Reading and writing metadata, whatever the format."""

import importlib.util
from typing import NamedTuple

from tensord_drivers.formats.metadata import tflite
from tensord_drivers.formats.metadata.endings import GraphFacts
from tensord_drivers.formats.onnx import looks_like_onnx
from tensord_drivers.formats.tflite.reader import is_tflite
from tensord_drivers.interface import ModelSource
from tensord_shm.errors import Error
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import Metadata


class FileFacts(NamedTuple):
    statements: tuple[tuple[str, Statement], ...] = ()
    """Each with where it comes from, the strongest first."""
    graph: GraphFacts = GraphFacts({})


def read_facts(source: ModelSource) -> FileFacts:
    """A file in another format tells nothing, and nor does one that only its runtime can read."""
    try:
        if is_tflite(source.data):
            return FileFacts(tuple(tflite.read_statements(source.data)), tflite.read_graph(source.data))
        if looks_like_onnx(source) and importlib.util.find_spec("onnx"):
            from tensord_drivers.formats.metadata import onnx
            from tensord_drivers.formats.onnx.files import parse

            model = parse(source)
            return FileFacts(tuple(onnx.read_statements(model)), onnx.read_graph(model))
    except Error:
        pass
    return FileFacts()


def with_metadata(data: bytes, metadata: Metadata) -> bytes:
    """A TFLite or ONNX file that says all this itself, over whatever else it says. Other runtimes still run it."""
    if is_tflite(data):
        return tflite.with_metadata(data, metadata)
    from tensord_drivers.formats.metadata import onnx

    return onnx.with_metadata(data, metadata)
