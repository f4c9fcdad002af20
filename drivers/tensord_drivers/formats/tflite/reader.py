"""From an untrusted TFLite file to the graph form."""

import math
import struct
from typing import Any

import msgspec
from flatbuffers import flexbuffers

from tensord_drivers.formats.tflite import schema
from tensord_drivers.formats.tflite.flatbuffer import Flatbuffer, Table
from tensord_shm.errors import InvalidArgumentError, InvalidModelError
from tensord_shm.graph import ABSENT, GraphForm, Operation, Tensor
from tensord_shm.specs import DYNAMIC, ITEM_SIZES, QuantParams, Shape

_MAX_RANK = 32
_MAX_DECODED_OPTIONS = 4096
"""Bytes. Longer custom options hold a compiled program, not attributes."""

_MODEL = schema.slots("Model")
_CODE = schema.slots("OperatorCode")
_BUFFER = schema.slots("Buffer")
_SUBGRAPH = schema.slots("SubGraph")
_TENSOR = schema.slots("Tensor")
_QUANTIZATION = schema.slots("QuantizationParameters")
_OPERATOR = schema.slots("Operator")
_SIGNATURE = schema.slots("SignatureDef")
_TENSOR_MAP = schema.slots("TensorMap")
_METADATA = schema.slots("Metadata")


class TfliteSignature(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    subgraph: int
    inputs: dict[str, int]
    """From a port's name to its tensor in the subgraph, in the file's order."""
    outputs: dict[str, int]


class TfliteModel(msgspec.Struct, frozen=True, kw_only=True):
    """Every index is in range, and a dense constant of a dtype in ITEM_SIZES has exactly its shape's bytes.

    Operators are not checked against their tensors: arity, dtypes, shapes and order are the runtime's affair.
    """

    subgraphs: tuple[GraphForm, ...]
    """At least one."""
    signatures: tuple[TfliteSignature, ...]
    """Older files have none."""


def is_tflite(data: bytes | memoryview) -> bool:
    return bytes(data[4:8]) == schema.IDENTIFIER


def read_model(data: memoryview) -> TfliteModel:
    """Read a file, or raise InvalidModelError. Constants are views of `data`.

    An operation is named as TFLite's builtin, "CUSTOM:Name", or "BUILTIN_n" if it is newer than the schema.
    Attributes are the fields of the operator's options, with enums by name. A file may leave out the options,
    and then there are none: TFLite takes each to be zero. Dtypes are the schema's, in lower case.
    """
    try:
        return _Reader(data).model()
    except InvalidModelError as error:
        raise damaged(error) from None


def read_metadata_buffer(data: memoryview, name: str) -> memoryview | None:
    """The buffer that the file's metadata lists under a name."""
    try:
        return _Reader(data).metadata_buffer(name)
    except InvalidModelError as error:
        raise damaged(error) from None


def damaged(cause: Exception) -> InvalidModelError:
    return InvalidModelError(f"the TFLite file is damaged: {cause}. Download or convert it again")


def _check_index(index: int, count: int, what: str) -> int:
    if not 0 <= index < count:
        raise InvalidModelError(f"it refers to {what} {index}, but has {count}")
    return index


class _Reader:
    def __init__(self, data: memoryview) -> None:
        if not is_tflite(data):
            raise InvalidModelError("it does not start with TFLite's identifier")
        self._file = Flatbuffer(memoryview(data).cast("B"))
        self._root = self._file.root()
        version = self._root.scalar(_MODEL.version, "I")
        if version != schema.VERSION:
            raise InvalidModelError(f"its schema version is {version}, not {schema.VERSION}")
        self._buffers = [self._buffer(table) for table in self._root.tables(_MODEL.buffers)]
        self._names = [_operator_name(table) for table in self._root.tables(_MODEL.operator_codes)]

    def model(self) -> TfliteModel:
        subgraphs = tuple(self._subgraph(table) for table in self._root.tables(_MODEL.subgraphs))
        if not subgraphs:
            raise InvalidModelError("it has no subgraph")
        for subgraph in subgraphs:
            for operation in subgraph.operations:
                for name, value in operation.attributes.items():
                    if name.endswith("subgraph_index") and not operation.op.startswith(schema.CUSTOM_PREFIX):
                        _check_index(value, len(subgraphs), "subgraph")
        signatures = tuple(_signature(t, subgraphs) for t in self._root.tables(_MODEL.signature_defs))
        return TfliteModel(subgraphs=subgraphs, signatures=signatures)

    def metadata_buffer(self, name: str) -> memoryview | None:
        for entry in self._root.tables(_MODEL.metadata):
            if entry.string(_METADATA.name) == name:
                index = entry.scalar(_METADATA.buffer, "I")
                return self._buffers[_check_index(index, len(self._buffers), "buffer")]
        return None

    def _buffer(self, table: Table) -> memoryview:
        return self._stored(table, _BUFFER.data, _BUFFER.offset, _BUFFER.size)

    def _stored(self, table: Table, inline_slot: int, offset_slot: int, size_slot: int) -> memoryview:
        """Bytes that lie inside the flatbuffer or, as in files over 2 GiB, after it."""
        offset = table.scalar(offset_slot, "Q")
        if offset > 1:  # Converters write 1 as a placeholder.
            return self._file.slice(offset, table.scalar(size_slot, "Q"))
        return table.blob(inline_slot)

    def _subgraph(self, table: Table) -> GraphForm:
        tensors = [self._tensor(index, t) for index, t in enumerate(table.tables(_SUBGRAPH.tensors))]
        return GraphForm(
            tensors=tensors,
            operations=[self._operation(t, len(tensors)) for t in table.tables(_SUBGRAPH.operators)],
            inputs=_tensor_indices(table, _SUBGRAPH.inputs, len(tensors)),
            outputs=_tensor_indices(table, _SUBGRAPH.outputs, len(tensors)),
        )

    def _tensor(self, index: int, table: Table) -> Tensor:
        name = table.string(_TENSOR.name)
        try:
            code = table.scalar(_TENSOR.type, "b")
            dtype = schema.enum_names("TensorType").get(code, f"type_{code}").lower()
            stored, declared = _shapes(table)
            sparse = table.has(_TENSOR.sparsity)
            data = self._constant(table.scalar(_TENSOR.buffer, "I"))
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
                quantization=_quantization(table.table(_TENSOR.quantization), dtype, stored),
                data=data,
                variable=table.scalar(_TENSOR.is_variable, "?", False),
                sparse=sparse,
            )
        except (InvalidModelError, InvalidArgumentError) as error:
            raise InvalidModelError(f"tensor {index} ({name[:80]!r}): {error}") from None

    def _constant(self, buffer: int) -> memoryview | None:
        if buffer == 0:  # By convention empty, and some writers leave it out.
            return None
        return self._buffers[_check_index(buffer, len(self._buffers), "buffer")] or None

    def _operation(self, table: Table, tensor_count: int) -> Operation:
        code = table.scalar(_OPERATOR.opcode_index, "I")
        name = self._names[_check_index(code, len(self._names), "operator code")]
        if name.startswith(schema.CUSTOM_PREFIX):
            attributes = self._custom_options(table)
        else:
            attributes = _builtin_options(table, name)
        return Operation(
            op=name,
            inputs=_tensor_indices(table, _OPERATOR.inputs, tensor_count, optional=True),
            outputs=_tensor_indices(table, _OPERATOR.outputs, tensor_count),
            intermediates=_tensor_indices(table, _OPERATOR.intermediates, tensor_count),
            attributes=attributes,
        )

    def _custom_options(self, table: Table) -> dict[str, Any]:
        encoded = self._stored(
            table,
            _OPERATOR.custom_options,
            _OPERATOR.large_custom_options_offset,
            _OPERATOR.large_custom_options_size,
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
    code = max(table.scalar(_CODE.deprecated_builtin_code, "b"), table.scalar(_CODE.builtin_code, "i"))
    name = schema.enum_names("BuiltinOperator").get(code, f"BUILTIN_{code}")
    return schema.CUSTOM_PREFIX + table.string(_CODE.custom_code) if name == "CUSTOM" else name


def _tensor_indices(table: Table, slot: int, count: int, *, optional: bool = False) -> tuple[int, ...]:
    indices = table.vector(slot, "i")
    for index in indices:
        if not (optional and index == ABSENT):
            _check_index(index, count, "tensor")
    return indices


def _shapes(table: Table) -> tuple[Shape, Shape]:
    """The sizes that the file stores, and the same with DYNAMIC where they may change."""
    stored = table.vector(_TENSOR.shape, "i")
    if len(stored) > _MAX_RANK or min(stored, default=0) < DYNAMIC:
        raise InvalidModelError(f"{stored[:_MAX_RANK]} is not a shape")
    signature = table.vector(_TENSOR.shape_signature, "i")
    if len(signature) != len(stored):
        signature = stored
    declared = tuple(
        DYNAMIC if mark == DYNAMIC else size for mark, size in zip(signature, stored, strict=True)
    )
    return tuple(map(abs, stored)), declared


def _quantization(table: Table | None, dtype: str, shape: Shape) -> QuantParams | None:
    """None also for what QuantParams cannot say: block-wise schemes, and converters' scales of zero."""
    bits = dtype.removeprefix("u").removeprefix("int")
    if table is None or not bits.isdigit() or table.scalar(_QUANTIZATION.details_type, "B"):
        return None
    scales = table.vector(_QUANTIZATION.scale, "f")
    if not scales or 0.0 in scales:
        return None
    zero_points = table.vector(_QUANTIZATION.zero_point, "q")
    if len(zero_points) == 1:
        zero_points *= len(scales)
    axis = None
    if len(scales) > 1:
        # Some converters gave a bias the axis of its weights. A vector has only one that can be meant.
        axis = 0 if len(shape) == 1 else table.scalar(_QUANTIZATION.quantized_dimension, "i")
        if not 0 <= axis < len(shape) or shape[axis] != len(scales):
            raise InvalidModelError(f"{len(scales)} scales along axis {axis} do not fit the shape {shape}")
    return QuantParams(scales, zero_points, int(bits), axis, signed=not dtype.startswith("u"))


def _builtin_options(operator: Table, name: str) -> dict[str, Any]:
    expected = schema.options_of(name)
    if expected is None:
        return {}
    union, table_name = expected
    if union == "BuiltinOptions":
        type_slot, slot = _OPERATOR.builtin_options_type, _OPERATOR.builtin_options
    else:
        type_slot, slot = _OPERATOR.builtin_options2_type, _OPERATOR.builtin_options2
    table = operator.table(slot)
    # As in TFLite, options of another operator count as none.
    if table is None or operator.scalar(type_slot, "B") != schema.enum_values(union)[table_name]:
        return {}
    attributes = {}
    for attribute, field in schema.fields(table_name).items():
        if field.kind == "scalar":
            value = table.scalar(field.slot, field.code, field.default)
            attributes[attribute] = field.enum.get(value, f"UNKNOWN_{value}") if field.enum else value
        elif table.has(field.slot):
            is_vector = field.kind == "vector"
            attributes[attribute] = (
                table.vector(field.slot, field.code) if is_vector else table.string(field.slot)
            )
    return attributes


def _signature(table: Table, subgraphs: tuple[GraphForm, ...]) -> TfliteSignature:
    subgraph = _check_index(table.scalar(_SIGNATURE.subgraph_index, "I"), len(subgraphs), "subgraph")
    count = len(subgraphs[subgraph].tensors)

    def ports(slot: int) -> dict[str, int]:
        return {
            port.string(_TENSOR_MAP.name): _check_index(
                port.scalar(_TENSOR_MAP.tensor_index, "I"), count, "tensor"
            )
            for port in table.tables(slot)
        }

    return TfliteSignature(
        name=table.string(_SIGNATURE.signature_key),
        subgraph=subgraph,
        inputs=ports(_SIGNATURE.inputs),
        outputs=ports(_SIGNATURE.outputs),
    )
