"""The rows that LiteRT's detection post-process leaves unwritten, after those of the objects that it found.

They would hold what an earlier run left there, so the driver sets those tensors to zero before each run. That
works only for a tensor with memory of its own: an output that the C API has bound, or else an input.
"""

import struct
from collections.abc import Sequence

from tensord_drivers.adapters import MemoryFile
from tensord_drivers.formats.tflite.flatbuffer import Flatbuffer
from tensord_drivers.formats.tflite.schema import MODEL, SUBGRAPH
from tensord_drivers.model.description import Subgraph

_POST_PROCESS = "CUSTOM:TFLite_Detection_PostProcess"


def padded_tensors(graph: Subgraph) -> list[int]:
    return [index for step in graph.operations if step.origin.kind == _POST_PROCESS for index in step.outputs]


def with_padded_tensors_as_inputs(data: memoryview, subgraphs: Sequence[Subgraph]) -> MemoryFile:
    """A copy of the file in which no other tensor shares their memory, since none does with an input."""
    file = bytearray(data)
    for graph, table in zip(subgraphs, Flatbuffer(data).root().tables(MODEL.subgraphs), strict=True):
        if (padded := padded_tensors(graph)) and table.has(SUBGRAPH.inputs):
            # The new list goes at the end of the file, and the field that points to the list is redirected.
            file += bytes(-len(file) % 4)
            field, inputs = table.field_position(SUBGRAPH.inputs), (*graph.inputs, *padded)
            struct.pack_into("<I", file, field, len(file) - field)
            file += struct.pack(f"<I{len(inputs)}i", len(inputs), *inputs)
    return MemoryFile("tflite", memoryview(file))
