"""A TFLite file as the objects of LiteRT's schema, which keep all that is in it, whether we know it or not."""

import copy
import io
import shutil
import zipfile
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import NDArray

from tensord_drivers.formats.metadata.tflite import MAX_MEMBER_BYTES
from tensord_shm.errors import UnsupportedModelError

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_LAST_ONE_BYTE_CODE = 127
_STALE_METADATA = (b"min_runtime_version", b"CONVERSION_METADATA", b"reduced_precision_support")
"""These describe the float file."""


class TfliteFile:
    """Of one subgraph. A tensor goes by its index, which only `serialized` changes."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._model: Any = flatbuffer_utils.read_model_from_bytearray(data)
        if len(self._model.subgraphs) != 1:
            raise UnsupportedModelError(
                "a model with several signatures, branches or loops cannot be quantized; export one plain graph"
            )
        self.graph: Any = self._model.subgraphs[0]

    def copy(self) -> "TfliteFile":
        """The copy shares the constants' bytes, which are never changed."""
        shared: dict[int, Any] = {id(buffer): buffer for buffer in self._model.buffers}
        return copy.deepcopy(self, shared)

    def kind(self, operator: Any) -> str:
        code = self._model.operatorCodes[operator.opcodeIndex]
        return str(_KINDS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "CUSTOM"))

    def name(self, index: int) -> str:
        return bytes(self.graph.tensors[index].name or b"").decode(errors="replace")

    def dtype(self, index: int) -> str:
        return str(_DTYPES[self.graph.tensors[index].type])

    def is_constant(self, index: int) -> bool:
        data = self._model.buffers[self.graph.tensors[index].buffer].data
        return data is not None and len(data) > 0

    def is_computed_float(self, index: int) -> bool:
        return index >= 0 and self.dtype(index) == "float32" and not self.is_constant(index)

    def array(self, index: int) -> NDArray[Any]:
        tensor = self.graph.tensors[index]
        data = self._model.buffers[tensor.buffer].data
        return np.frombuffer(data, self.dtype(index)).reshape(tensor.shape or ())

    def add_tensor(
        self, like: int, dtype: str, quantization: Any = None, data: NDArray[Any] | None = None
    ) -> int:
        tensor = copy.copy(self.graph.tensors[like])
        tensor.name = f"{self.name(like)}#{len(self.graph.tensors)}".encode()
        tensor.type, tensor.quantization, tensor.buffer = (
            getattr(schema.TensorType, dtype.upper()),
            quantization,
            0,
        )
        if data is not None:
            buffer = schema.BufferT()
            buffer.data = np.ascontiguousarray(data, dtype).reshape(-1).view(np.uint8)
            tensor.buffer = len(self._model.buffers)
            self._model.buffers.append(buffer)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def conversion(self, kind: str, source: int, target: int) -> Any:
        """A QUANTIZE or DEQUANTIZE, for the caller to put among the operators."""
        code = schema.OperatorCodeT()
        code.builtinCode, code.version = getattr(schema.BuiltinOperator, kind), 2
        code.deprecatedBuiltinCode = min(code.builtinCode, _LAST_ONE_BYTE_CODE)
        codes = self._model.operatorCodes
        if not any(vars(each) == vars(code) for each in codes):
            codes.append(code)
        operator = schema.OperatorT()
        operator.opcodeIndex = [vars(each) for each in codes].index(vars(code))
        operator.inputs, operator.outputs = [source], [target]
        return operator

    def forget_signatures(self) -> None:
        self._model.signatureDefs = None

    def serialized(self) -> bytes:
        """Without the tensors and constants that nothing uses. This object is of no further use."""
        self._drop_unused()
        file = io.BytesIO(flatbuffer_utils.convert_object_to_bytearray(self._model))
        if zipfile.is_zipfile(
            io.BytesIO(self._data)
        ):  # Labels and other metadata follow the model, as an archive.
            with zipfile.ZipFile(io.BytesIO(self._data)) as old, zipfile.ZipFile(file, "a") as new:
                for member in old.infolist():
                    if member.file_size <= MAX_MEMBER_BYTES:
                        with old.open(member) as source, new.open(copy.copy(member), "w") as target:
                            shutil.copyfileobj(source, target)
        return file.getvalue()

    def _drop_unused(self) -> None:
        model, graph = self._model, self.graph
        ports = [port for each in model.signatureDefs or () for port in (*each.inputs, *each.outputs)]
        lists = [graph.inputs, graph.outputs]
        for operator in graph.operators:
            lists += [operator.inputs or [], operator.outputs or [], operator.intermediates or []]
        used = sorted(
            {index for each in lists for index in each if index >= 0} | {p.tensorIndex for p in ports}
        )
        places = {old: new for new, old in enumerate(used)} | {-1: -1}
        for each in lists:
            each[:] = [places[index] for index in each]
        for port in ports:
            port.tensorIndex = places[port.tensorIndex]
        graph.tensors = [graph.tensors[index] for index in used]

        model.metadata = [each for each in model.metadata or () if each.name not in _STALE_METADATA]
        model.metadataBuffer = None
        holders = [*graph.tensors, *model.metadata]
        used = sorted({0, *(holder.buffer for holder in holders)})
        places = {old: new for new, old in enumerate(used)}
        for holder in holders:
            holder.buffer = places[holder.buffer]
        model.buffers = [model.buffers[index] for index in used]
