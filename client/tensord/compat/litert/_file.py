"""What the Interpreter tells of a TFLite file beyond its ports: every tensor, by its index, and the signatures.

This does without the package `tflite`, since a program may well have a module of its own by that name.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flatbuffers.table import Table
from numpy.typing import NDArray

from tensord_shm.specs import DYNAMIC, Shape

_IDENTIFIER = b"TFL3"
# The positions of fields in the schema's tables.
_MODEL_SUBGRAPHS, _MODEL_BUFFERS, _MODEL_SIGNATURES = 2, 4, 7
_GRAPH_TENSORS, _GRAPH_INPUTS, _GRAPH_OUTPUTS = 0, 1, 2
_SHAPE, _TYPE, _BUFFER, _NAME, _QUANTIZATION, _IS_VARIABLE, _SPARSITY, _SHAPE_SIGNATURE = range(8)
_SCALES, _ZERO_POINTS, _QUANTIZED_DIMENSION = 2, 3, 6
_SIGNATURE_INPUTS, _SIGNATURE_OUTPUTS, _SIGNATURE_KEY, _SIGNATURE_SUBGRAPH = 0, 1, 2, 4
_PORT_NAME, _PORT_TENSOR = 0, 1
_BUFFER_DATA, _BUFFER_OFFSET, _BUFFER_SIZE = 0, 1, 2

_DTYPES: dict[int, type[np.generic]] = {
    0: np.float32, 1: np.float16, 2: np.int32, 3: np.uint8, 4: np.int64, 5: np.bytes_, 6: np.bool_, 7: np.int16,
    8: np.complex64, 9: np.int8, 10: np.float64, 11: np.complex128, 12: np.uint64, 15: np.uint32, 16: np.uint16,
    17: np.int8,
}  # fmt: skip
"""By the schema's number. Any other, such as a resource, is an object."""


class _FileTable:
    def __init__(self, data: memoryview, position: int) -> None:
        """`position` is that of the offset which leads to the table."""
        self._data = data
        self._table = Table(data, position + struct.unpack_from("<I", data, position)[0])

    def position(self, field: int) -> int:
        """0 if the field is absent."""
        offset: int = self._table.Offset(4 + 2 * field)
        return offset and self._table.Pos + offset

    def scalar(self, field: int, code: str) -> int:
        position = self.position(field)
        return position and struct.unpack_from(f"<{code}", self._data, position)[0]

    def array(self, field: int, dtype: str) -> NDArray[Any]:
        start, count = self._vector(field)
        return np.frombuffer(self._data, dtype, count, start)

    def integers(self, field: int) -> tuple[int, ...]:
        return tuple(self.array(field, "<i4").tolist())

    def string(self, field: int) -> str:
        return self.array(field, "u1").tobytes().decode(errors="replace")

    def table(self, field: int) -> _FileTable | None:
        return _FileTable(self._data, position) if (position := self.position(field)) else None

    def tables(self, field: int) -> Iterator[_FileTable]:
        start, count = self._vector(field)
        return (_FileTable(self._data, start + 4 * index) for index in range(count))

    def _vector(self, field: int) -> tuple[int, int]:
        if not (position := self.position(field)):
            return 0, 0
        offset = position - self._table.Pos
        return self._table.Vector(offset), self._table.VectorLen(offset)


class FileTensor:
    def __init__(self, index: int, table: _FileTable) -> None:
        self.index = index
        self.name = table.string(_NAME)
        self.dtype = _DTYPES.get(table.scalar(_TYPE, "b"), np.object_)
        self.shape: Shape = table.integers(_SHAPE)
        self.shape_signature: Shape = table.integers(_SHAPE_SIGNATURE)
        """With DYNAMIC sizes. Empty in many files that have none."""
        self.is_variable = bool(table.scalar(_IS_VARIABLE, "B"))
        self.table = table

    def takes(self, shape: Shape) -> bool:
        """Whether the file allows for this shape."""
        allowed = self.shape_signature or self.shape
        return len(shape) == len(allowed) and all(
            a in (DYNAMIC, n) for a, n in zip(allowed, shape, strict=True)
        )

    def details(self, shape: Shape) -> dict[str, Any]:
        """As the Interpreter gives them while the tensor has this shape."""
        scales, zero_points, axis = np.zeros(0, np.float32), np.zeros(0, np.int32), 0
        if (table := self.table.table(_QUANTIZATION)) and table.array(_SCALES, "<f4").size:
            scales = table.array(_SCALES, "<f4").copy()
            zero_points = np.resize(table.array(_ZERO_POINTS, "<i8").astype(np.int32), scales.shape)
            axis = table.scalar(_QUANTIZED_DIMENSION, "i")
        return {
            "name": self.name,
            "index": self.index,
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(self.shape_signature or shape, np.int32),
            "dtype": self.dtype,
            "quantization": (scales.item(), zero_points.item()) if scales.size == 1 else (0.0, 0),
            "quantization_parameters": {
                "scales": scales,
                "zero_points": zero_points,
                "quantized_dimension": axis,
                "block_size": 0,
            },
            "sparsity_parameters": {},
        }


@dataclass(frozen=True)
class FileSubgraph:
    tensors: list[FileTensor]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class FileSignature:
    key: str
    subgraph: int
    inputs: dict[str, int]
    """The tensors' indices, in the order of their names."""
    outputs: dict[str, int]


class ModelFile:
    """Raises ValueError for what is no TFLite file. As in LiteRT, the file may be deleted once this is made."""

    def __init__(self, source: Path | bytes) -> None:
        self._path = source.absolute() if isinstance(source, Path) else None
        try:
            self._data = self._map(source) if isinstance(source, Path) else memoryview(source)
            if self._data[4:8] != _IDENTIFIER:
                raise ValueError("it does not start with TFLite's identifier")
            root = _FileTable(self._data, 0)
            self._buffers = list(root.tables(_MODEL_BUFFERS))
            self.subgraphs = [_subgraph(table) for table in root.tables(_MODEL_SUBGRAPHS)]
            self.signatures = [_signature(table) for table in root.tables(_MODEL_SIGNATURES)]
            if len(self.subgraphs) <= max((signature.subgraph for signature in self.signatures), default=0):
                raise ValueError("it lacks a subgraph")
        except (OSError, ValueError, TypeError, struct.error) as error:
            raise ValueError(f"cannot read {self._path or 'the model'} as a TFLite file: {error}") from None

    def source(self) -> Path | memoryview:
        """The path, by which the daemon's status names the model, as long as it leads to the same file."""
        if self._path and self._path.exists() and os.path.samestat(self._path.stat(), self._stat):
            return self._path
        return self._data

    def with_shapes(self, subgraph: int, shapes: Mapping[int, Shape]) -> bytearray:
        """A copy of the file in which these tensors have these shapes, and no others."""
        file = bytearray(self._data)
        for index, shape in shapes.items():
            # Tensors may share a list of sizes, so a new one goes at the end of the file.
            file += bytes(-len(file) % 4)
            for field in (_SHAPE, _SHAPE_SIGNATURE):
                if position := self.subgraphs[subgraph].tensors[index].table.position(field):
                    struct.pack_into("<I", file, position, len(file) - position)
            file += struct.pack(f"<I{len(shape)}i", len(shape), *shape)
        return file

    def constant(self, tensor: FileTensor) -> NDArray[Any] | None:
        """The tensor's values, if the file holds them as a plain array."""
        number = tensor.table.scalar(_BUFFER, "I")
        if not 0 < number < len(self._buffers) or tensor.table.position(_SPARSITY):
            return None
        buffer = self._buffers[number]
        data = buffer.array(_BUFFER_DATA, "u1")
        if (offset := buffer.scalar(_BUFFER_OFFSET, "Q")) > 1:  # A large file has them after the flatbuffer.
            data = np.frombuffer(self._data, "u1", buffer.scalar(_BUFFER_SIZE, "Q"), offset)
        dtype = np.dtype(tensor.dtype)
        if dtype.kind in "OS" or data.size != dtype.itemsize * np.prod(tensor.shape):
            return None
        return data.view(dtype).reshape(tensor.shape)

    def _map(self, path: Path) -> memoryview:
        with path.open("rb") as file:
            self._stat = os.fstat(file.fileno())
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _subgraph(table: _FileTable) -> FileSubgraph:
    tensors = [FileTensor(index, each) for index, each in enumerate(table.tables(_GRAPH_TENSORS))]
    graph = FileSubgraph(tensors, table.integers(_GRAPH_INPUTS), table.integers(_GRAPH_OUTPUTS))
    if not all(0 <= index < len(tensors) for index in graph.inputs + graph.outputs):
        raise ValueError("a port refers to a tensor that it lacks")
    return graph


def _signature(table: _FileTable) -> FileSignature:
    inputs, outputs = (
        dict(sorted((port.string(_PORT_NAME), port.scalar(_PORT_TENSOR, "I")) for port in table.tables(side)))
        for side in (_SIGNATURE_INPUTS, _SIGNATURE_OUTPUTS)
    )
    return FileSignature(
        table.string(_SIGNATURE_KEY), table.scalar(_SIGNATURE_SUBGRAPH, "I"), inputs, outputs
    )
