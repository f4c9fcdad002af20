"""From an untrusted TFLite file to the description."""

import copy
import math
import struct
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers

from tensord_drivers.formats.tflite import schema
from tensord_drivers.formats.tflite.flatbuffer import Flatbuffer, Table
from tensord_drivers.formats.tflite.operators import from_tflite, subgraphs_named
from tensord_drivers.formats.tflite.schema import (
    BUFFER,
    METADATA,
    MODEL,
    OPERATOR,
    OPERATOR_CODE,
    QUANTIZATION,
    SIGNATURE,
    SUBGRAPH,
    TENSOR,
    TENSOR_MAP,
)
from tensord_drivers.model.description import ABSENT, EntryPoint, Model, Operation, Origin, Subgraph, Tensor
from tensord_shm.errors import InvalidArgumentError, InvalidModelError, UnsupportedModelError
from tensord_shm.specs import DYNAMIC, ITEM_SIZES, QuantParams, Shape

_MAX_RANK = 32
_MAX_DECODED_OPTIONS = 4096
"""Bytes. Longer custom options hold a compiled program, not attributes."""


def is_tflite(data: bytes | memoryview) -> bool:
    return bytes(data[4:8]) == schema.IDENTIFIER


def read_model(data: memoryview) -> Model:
    """Read a file, or raise InvalidModelError. Constants are views of `data`.

    An operation's origin is named as TFLite's builtin, "CUSTOM:Name", or "BUILTIN_n" if it is newer than the
    schema. Dtypes are the schema's, in lower case.
    """
    try:
        return _TfliteReader(data).model()
    except InvalidModelError as error:
        raise damaged(error) from None


def read_metadata_buffer(data: memoryview, name: str) -> memoryview | None:
    """The buffer that the file's metadata lists under a name."""
    try:
        return _TfliteReader(data).metadata_buffer(name)
    except InvalidModelError as error:
        raise damaged(error) from None


def damaged(cause: Exception) -> InvalidModelError:
    return InvalidModelError(f"the TFLite file is damaged: {cause}. Download or convert it again")


def _check_index(index: int, count: int, what: str) -> int:
    if not 0 <= index < count:
        raise InvalidModelError(f"it refers to {what} {index}, but has {count}")
    return index


class _TfliteReader:
    def __init__(self, data: memoryview) -> None:
        if not is_tflite(data):
            raise InvalidModelError("it does not start with TFLite's identifier")
        self._file = Flatbuffer(memoryview(data).cast("B"))
        self._root = self._file.root()
        version = self._root.scalar(MODEL.version, "I")
        if version != schema.VERSION:
            raise InvalidModelError(f"its schema version is {version}, not {schema.VERSION}")
        self._buffers = [self._buffer(table) for table in self._root.tables(MODEL.buffers)]
        self._names = [_operator_name(table) for table in self._root.tables(MODEL.operator_codes)]

    def model(self) -> Model:
        if self._root.tables(MODEL.external_buffer_groups):  # A runtime would open the files that these name.
            raise UnsupportedModelError("the model keeps weights in other files; convert it to a single file")
        tables = self._root.tables(MODEL.subgraphs)
        if not tables:
            raise InvalidModelError("it has no subgraph")
        subgraphs = tuple(self._subgraph(table, len(tables)) for table in tables)
        entries = tuple(self._entry_point(t, subgraphs) for t in self._root.tables(MODEL.signature_defs))
        return Model(subgraphs=subgraphs, entry_points=entries or (main_entry_point(subgraphs[0]),))

    def _entry_point(self, signature: Table, subgraphs: tuple[Subgraph, ...]) -> EntryPoint:
        """The subgraph has the ports, and the signature only names them.

        In files whose layers were rewritten after export, a signature still points at what is now an inner tensor.
        """
        position = _check_index(signature.scalar(SIGNATURE.subgraph_index, "I"), len(subgraphs), "subgraph")
        graph = subgraphs[position]
        self._file.spend(len(graph.inputs) + len(graph.outputs))

        names, stale = [], False
        for slot, indices in ((SIGNATURE.inputs, graph.inputs), (SIGNATURE.outputs, graph.outputs)):
            given = defaultdict(list)
            for port in reversed(signature.tables(slot)):
                given[port.scalar(TENSOR_MAP.tensor_index, "I")].append(port.string(TENSOR_MAP.name))
            stale |= given.keys() != set(indices)
            names.append(_unique(given[i].pop() if given[i] else graph.tensors[i].name for i in indices))
        return EntryPoint(signature.string(SIGNATURE.signature_key), position, names[0], names[1], stale)

    def metadata_buffer(self, name: str) -> memoryview | None:
        for entry in self._root.tables(MODEL.metadata):
            if entry.string(METADATA.name) == name:
                index = entry.scalar(METADATA.buffer, "I")
                return self._buffers[_check_index(index, len(self._buffers), "buffer")]
        return None

    def _buffer(self, table: Table) -> memoryview:
        return self._stored(table, BUFFER.data, BUFFER.offset, BUFFER.size)

    def _stored(self, table: Table, inline_slot: int, offset_slot: int, size_slot: int) -> memoryview:
        """Bytes that lie inside the flatbuffer or, as in files over 2 GiB, after it."""
        offset = table.scalar(offset_slot, "Q")
        if offset > 1:  # Converters write 1 as a placeholder.
            return self._file.slice(offset, table.scalar(size_slot, "Q"))
        return table.blob(inline_slot)

    def _subgraph(self, table: Table, subgraph_count: int) -> Subgraph:
        tensors = [self._tensor(index, t) for index, t in enumerate(table.tables(SUBGRAPH.tensors))]
        operators = enumerate(table.tables(SUBGRAPH.operators))
        operations = [self._operation(i, t, len(tensors), subgraph_count) for i, t in operators]
        return Subgraph(
            tensors=tensors,
            operations=operations,
            origins=tuple(operation.origin for operation in operations),
            inputs=_tensor_indices(table, SUBGRAPH.inputs, len(tensors)),
            outputs=_tensor_indices(table, SUBGRAPH.outputs, len(tensors)),
        )

    def _tensor(self, index: int, table: Table) -> Tensor:
        name = table.string(TENSOR.name)
        try:
            code = table.scalar(TENSOR.type, "b")
            dtype = schema.enum_names("TensorType").get(code, f"type_{code}").lower()
            stored, declared = _shapes(table)
            sparse = table.has(TENSOR.sparsity)
            data = self._constant(table.scalar(TENSOR.buffer, "I"))
            if data is not None and not sparse and dtype in ITEM_SIZES:
                nbytes = math.prod(stored) * ITEM_SIZES[dtype]
                if len(data) < nbytes:
                    raise InvalidModelError(
                        f"its shape {stored} takes {nbytes} bytes, but it has {len(data)}"
                    )
                data, declared = data[:nbytes], stored
            return Tensor(
                dtype=dtype,
                shape=declared,
                default_shape=stored if DYNAMIC in declared else None,
                name=name,
                quantization=_quantization(table.table(TENSOR.quantization), dtype, stored),
                data=data,
                variable=table.scalar(TENSOR.is_variable, "?", False),
                sparse=sparse,
            )
        except (InvalidModelError, InvalidArgumentError) as error:
            raise InvalidModelError(f"tensor {index} ({name[:80]!r}): {error}") from None

    def _constant(self, buffer: int) -> memoryview | None:
        if buffer == 0:  # By convention empty, and some writers leave it out.
            return None
        return self._buffers[_check_index(buffer, len(self._buffers), "buffer")] or None

    def _operation(self, position: int, table: Table, tensor_count: int, subgraph_count: int) -> Operation:
        code = table.scalar(OPERATOR.opcode_index, "I")
        name = self._names[_check_index(code, len(self._names), "operator code")]
        custom = name.startswith(schema.CUSTOM_PREFIX)
        options = self._custom_options(table) if custom else self._builtin_options(table, name)
        for index in subgraphs_named(name, options):
            _check_index(index, subgraph_count, "subgraph")
        return Operation(
            from_tflite(name, options),
            inputs=_tensor_indices(table, OPERATOR.inputs, tensor_count, optional=True),
            outputs=_tensor_indices(table, OPERATOR.outputs, tensor_count),
            origin=Origin(position, name),
            intermediates=_tensor_indices(table, OPERATOR.intermediates, tensor_count),
        )

    def _builtin_options(self, operator: Table, name: str) -> dict[str, Any]:
        """As in TFLite, options of another operator count as none."""
        if (expected := schema.options_of(name)) is None:
            return {}
        field, kind, number = expected
        table = operator.table(OPERATOR[field])
        if table is None or operator.scalar(OPERATOR[f"{field}_type"], "B") != number:
            return {}
        options: dict[str, Any] = {}
        generated = getattr(tflite, kind)()
        generated.Init(self._file.data, table.position)
        for option, accessor in schema.fields(kind).items():
            vector = getattr(generated, f"{accessor}AsNumpy", None)
            try:
                value = (vector or getattr(generated, accessor))()
            except (struct.error, ValueError, TypeError):  # Generated code leaves bounds to struct and numpy.
                raise InvalidModelError(f"the option {option} of {name} lies outside the file") from None
            if isinstance(value, np.ndarray | bytes):
                self._file.spend(np.asarray(value).nbytes)
                options[option] = copy.copy(value)
            elif enum := schema.ENUM_OF_OPTION.get(option):
                options[option] = schema.enum_names(enum).get(value, f"UNKNOWN_{value}")
            elif not vector:
                options[option] = value
        return options

    def _custom_options(self, table: Table) -> dict[str, Any]:
        encoded = self._stored(
            table,
            OPERATOR.custom_options,
            OPERATOR.large_custom_options_offset,
            OPERATOR.large_custom_options_size,
        )
        if not encoded:
            return {}
        decoded = self._flat_map(bytes(encoded)) if len(encoded) <= _MAX_DECODED_OPTIONS else None
        return {schema.RAW_OPTIONS: encoded} if decoded is None else decoded

    def _flat_map(self, encoded: bytes) -> dict[str, Any] | None:
        """Nested values are not decoded: they can share children, and so take exponential time."""
        self._file.spend(len(encoded))
        decoded = {}
        room = len(encoded)
        try:
            entries = flexbuffers.GetRoot(encoded).AsMap
            if len(entries) > room:
                return None
            for key, value in zip(entries.Keys, entries.Values, strict=True):
                if value.IsTypedVector and not value.IsString:
                    room -= len(value.AsTypedVector)
                elif not (value.IsNumeric or value.IsBool or value.IsString):
                    return None
                if room < 0:
                    return None
                decoded[key.AsKey] = value.Value
        except (ValueError, TypeError, LookupError, OverflowError, struct.error):
            return None  # The format of the options is the operator's own choice.
        return decoded


def _operator_name(table: Table) -> str:
    # Codes above 127 did not fit the first field, and old files lack the second.
    code = max(
        table.scalar(OPERATOR_CODE.deprecated_builtin_code, "b"),
        table.scalar(OPERATOR_CODE.builtin_code, "i"),
    )
    name = schema.enum_names("BuiltinOperator").get(code, f"BUILTIN_{code}")
    return schema.CUSTOM_PREFIX + table.string(OPERATOR_CODE.custom_code) if name == "CUSTOM" else name


def _tensor_indices(table: Table, slot: int, count: int, *, optional: bool = False) -> tuple[int, ...]:
    indices = table.vector(slot, "i")
    for index in indices:
        if not (optional and index == ABSENT):
            _check_index(index, count, "tensor")
    return indices


def _shapes(table: Table) -> tuple[Shape, Shape]:
    """The sizes that the file stores, and the same with DYNAMIC where they may change."""
    stored = table.vector(TENSOR.shape, "i")
    if len(stored) > _MAX_RANK or min(stored, default=0) < DYNAMIC:
        raise InvalidModelError(f"{stored[:_MAX_RANK]} is not a shape")
    signature = table.vector(TENSOR.shape_signature, "i")
    if len(signature) != len(stored):
        signature = stored
    declared = tuple(
        DYNAMIC if mark == DYNAMIC else size for mark, size in zip(signature, stored, strict=True)
    )
    return tuple(map(abs, stored)), declared


def _quantization(table: Table | None, dtype: str, shape: Shape) -> QuantParams | None:
    """None also for what QuantParams cannot say: block-wise schemes, and converters' scales of zero."""
    bits = dtype.removeprefix("u").removeprefix("int")
    if table is None or not bits.isdigit() or table.scalar(QUANTIZATION.details_type, "B"):
        return None
    scales = table.vector(QUANTIZATION.scale, "f")
    if not scales or 0.0 in scales:
        return None
    zero_points = table.vector(QUANTIZATION.zero_point, "q")
    if len(zero_points) == 1:
        zero_points *= len(scales)
    axis = None
    if len(scales) > 1:
        # Some converters gave a bias the axis of its weights. A vector has only one that can be meant.
        axis = 0 if len(shape) == 1 else table.scalar(QUANTIZATION.quantized_dimension, "i")
        if not 0 <= axis < len(shape) or shape[axis] != len(scales):
            raise InvalidModelError(f"{len(scales)} scales along axis {axis} do not fit the shape {shape}")
    return QuantParams(scales, zero_points, int(bits), axis, signed=not dtype.startswith("u"))


def main_entry_point(graph: Subgraph) -> EntryPoint:
    """For a file without signatures."""
    names = (_unique(graph.tensors[index].name for index in side) for side in (graph.inputs, graph.outputs))
    return EntryPoint("", 0, next(names), next(names))


def _unique(names: Iterable[str]) -> tuple[str, ...]:
    taken: dict[str, None] = {}
    for position, name in enumerate(names):
        while name in taken:
            name = f"{name}:{position}"
        taken[name] = None
    return tuple(taken)
