"""From the description to a TFLite file."""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
import tflite
from flatbuffers import flexbuffers

from tensord_drivers.formats.tflite import schema
from tensord_drivers.formats.tflite.operators import to_tflite
from tensord_drivers.model.description import Operation, Subgraph, Tensor
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.specs import ALIGNMENT, DYNAMIC, QuantParams

MAX_CONSTANT_BYTES = 2**31 - 2**26
"""A flatbuffer ends at 2 GiB, and the tables need room too."""

_OLDEST_VERSIONS = {"BROADCAST_TO": 2}
"""Kernels choose their path by dtypes and options, so each operator states the oldest version that exists."""

_LAST_ONE_BYTE_CODE = 127


def write_model(*graphs: Subgraph) -> bytes:
    """A file with these subgraphs. An option that an opaque operator leaves out takes its default."""
    constant_bytes = sum(
        memoryview(t.data).nbytes + ALIGNMENT for graph in graphs for t in graph.tensors if t.data is not None
    )
    if constant_bytes > MAX_CONSTANT_BYTES:
        raise InvalidArgumentError(f"{constant_bytes:,} bytes of constants do not fit a TFLite file's 2 GiB")
    return _Writer(constant_bytes + 1024).model(graphs)


class _Writer:
    """A flatbuffer is built from the leaves up. Each method returns the offset of what it wrote."""

    def __init__(self, expected_bytes: int) -> None:
        self._builder = flatbuffers.Builder(expected_bytes)
        self._codes: dict[str, int] = {}
        self._buffers = [self._table("Buffer")]

    def _subgraph(self, graph: Subgraph, name: str) -> int:
        return self._table(
            "SubGraph",
            tensors=self._tables([self._tensor(tensor) for tensor in graph.tensors]),
            operators=self._tables(
                [self._operator(operation, graph.tensors) for operation in graph.operations]
            ),
            inputs=graph.inputs,
            outputs=graph.outputs,
            name=name,
        )

    def model(self, graphs: Sequence[Subgraph]) -> bytes:
        subgraphs = [self._subgraph(graph, str(index or "main")) for index, graph in enumerate(graphs)]
        root = self._table(
            "Model",
            version=schema.VERSION,
            operator_codes=self._tables([self._operator_code(name) for name in self._codes]),
            subgraphs=self._tables(subgraphs),
            buffers=self._tables(self._buffers),
            description="tensord",
        )
        self._builder.Finish(root, schema.IDENTIFIER)
        return bytes(memoryview(self._builder.Bytes)[self._builder.Head() :])

    def _tensor(self, tensor: Tensor) -> int:
        code = schema.enum_values("TensorType").get(tensor.dtype.upper())
        if code is None or tensor.sparse:
            kind = "sparse" if tensor.sparse else tensor.dtype
            raise InvalidArgumentError(f"cannot write the {kind} tensor {tensor.name!r} to a TFLite file")
        return self._table(
            "Tensor",
            shape=tensor.default_shape or [1 if size == DYNAMIC else size for size in tensor.shape],
            shape_signature=tensor.shape if DYNAMIC in tensor.shape else None,
            type=code,
            buffer=0 if tensor.data is None else self._buffer(tensor.data),
            name=tensor.name,
            quantization=self._quantization(tensor.quantization, len(tensor.shape)),
            is_variable=tensor.variable,
            has_rank=True,
        )

    def _buffer(self, data: bytes | memoryview) -> int:
        """Returns the buffer's index."""
        elements = bytes(data)
        self._builder.Prep(ALIGNMENT, len(elements))
        self._buffers.append(self._table("Buffer", data=self._builder.CreateByteVector(elements)))
        return len(self._buffers) - 1

    def _quantization(self, parameters: QuantParams | None, rank: int) -> int | None:
        if parameters is None:
            return None
        return self._table(
            "QuantizationParameters",
            scale=np.array(parameters.scales, "<f4"),
            zero_point=np.array(parameters.zero_points, "<i8"),
            quantized_dimension=(parameters.axis or 0) % max(rank, 1),
        )

    def _operator(self, operation: Operation, tensors: Sequence[Tensor]) -> int:
        name, options = to_tflite(operation, tensors)
        return self._table(
            "Operator",
            opcode_index=self._codes.setdefault(name, len(self._codes)),
            inputs=operation.inputs,
            outputs=operation.outputs,
            intermediates=operation.intermediates or None,
            **self._options(name, options),
        )

    def _options(self, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields of the Operator table that hold the options."""
        if name.startswith(schema.CUSTOM_PREFIX):
            raw = options.get(schema.RAW_OPTIONS)
            return {"custom_options": bytes(flexbuffers.Dumps(options) if raw is None else raw)}
        field, table, number = schema.options_of(name) or ("", "", 0)
        known = schema.fields(table) if table else {}
        if unknown := options.keys() - known.keys():
            raise InvalidArgumentError(f"{name} has no option {min(unknown)!r}; it has {list(known)}")
        return {field: self._table(table, **options), f"{field}_type": number} if table else {}

    def _operator_code(self, name: str) -> int:
        custom = name.startswith(schema.CUSTOM_PREFIX)
        code = schema.enum_values("BuiltinOperator").get("CUSTOM" if custom else name)
        if code is None:
            raise InvalidArgumentError(f"TFLite has no operator {name!r}")
        return self._table(
            "OperatorCode",
            deprecated_builtin_code=min(code, _LAST_ONE_BYTE_CODE),
            builtin_code=code,
            custom_code=name.removeprefix(schema.CUSTOM_PREFIX) if custom else None,
            version=_OLDEST_VERSIONS.get(name, 1),
        )

    def _table(self, table: str, /, **values: Any) -> int:
        encoded = {field: self._encode(field, value) for field, value in values.items() if value is not None}
        getattr(tflite, f"{table}Start")(self._builder)
        for field, value in encoded.items():
            getattr(tflite, f"{table}Add{schema.fields(table)[field]}")(self._builder, value)
        return int(self._builder.EndObject())

    def _encode(self, field: str, value: Any) -> Any:
        """A vector is int32 unless it comes as an array."""
        if isinstance(value, tuple | list | np.ndarray):
            return self._builder.CreateNumpyVector(np.asarray(value, getattr(value, "dtype", "<i4")))
        if field in schema.ENUM_OF_OPTION:
            choices = schema.enum_values(schema.ENUM_OF_OPTION[field])
            if value not in choices:
                raise InvalidArgumentError(f"{value!r} is not one of {list(choices)}")
            return choices[value]
        return self._builder.CreateString(value) if isinstance(value, str | bytes) else value

    def _tables(self, offsets: Sequence[int]) -> int:
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())
