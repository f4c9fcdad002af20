"""From an untrusted ONNX model to the description.

Nodes are described as they stand: float operators between Quantize and Dequantize, and each convolution between
transposes to NHWC and back. The operators of the QOperator form become the same. Passes do the rest.
"""

import math
from collections.abc import Iterable

import numpy as np
import onnx

from tensord_drivers.formats.builder import FLOAT, Emitted, Encoding, Operand
from tensord_drivers.formats.onnx.nodes import READERS
from tensord_drivers.formats.onnx.nodes.reading import FoldingBuilder, Named, Reading, tensor_constant
from tensord_drivers.formats.onnx.shapes import TensorType, real_inputs
from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import MAX_OPERATIONS, EntryPoint, Model, Origin
from tensord_drivers.model.refusals import (
    MISFIT_ERRORS,
    MalformedError,
    RefusalError,
    UnsupportedOperationError,
)
from tensord_drivers.model.sizes import with_unknowns
from tensord_shm.errors import InvalidModelError, UnsupportedModelError
from tensord_shm.specs import ITEM_SIZES

_SPARE_CONSTANT_BYTES = 256 << 20
_FIRST_OPSET = 10
"""The first that has quantization."""
_DOMAINS = {"": "", "ai.onnx": "", "com.microsoft": "com.microsoft."}


def is_quantized(model: onnx.ModelProto) -> bool:
    """Whether any activation has a scale that was fixed ahead of time. A quick look."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return any(
        node.op_type.startswith(("QLinear", "QGemm"))
        or (node.op_type in ("QuantizeLinear", "DequantizeLinear") and not constants.issuperset(node.input))
        for node in model.graph.node
    )


def origins(model: onnx.ModelProto) -> tuple[Origin, ...]:
    """A node without a name goes by that of its first output."""
    return tuple(
        Origin(position, node.op_type, str(node.name) or next(iter(node.output), ""))
        for position, node in enumerate(model.graph.node)
    )


def read_model(model: onnx.ModelProto) -> Model:
    """A node that cannot be described becomes opaque, with the reason. The model must have all its data inside."""
    graph = model.graph
    opset = max((each.version for each in model.opset_import if _DOMAINS.get(each.domain) == ""), default=0)
    if opset < _FIRST_OPSET:
        raise UnsupportedModelError(
            f"the model has operator set {opset}; convert it to {_FIRST_OPSET} or later"
        )
    if len(graph.node) > MAX_OPERATIONS:
        raise UnsupportedModelError(f"the model has more than {MAX_OPERATIONS:,} nodes")
    reader = _OnnxReader(model, opset)
    inputs = [reader.add_input(value) for value in real_inputs(graph)]
    for origin, node in zip(all_origins := origins(model), graph.node, strict=True):
        reader.add_node(origin, node)
    subgraph = reader.builder.subgraph(inputs, [reader.output(value.name) for value in graph.output])
    subgraph.origins = all_origins
    entry = EntryPoint("", 0, _names(real_inputs(graph)), _names(graph.output))
    return Model(subgraphs=(subgraph,), entry_points=(entry,))


def _names(values: Iterable[onnx.ValueInfoProto]) -> tuple[str, ...]:
    return tuple(value.name for value in values)


class _OnnxReader:
    def __init__(self, model: onnx.ModelProto, opset: int) -> None:
        self.builder = FoldingBuilder(_SPARE_CONSTANT_BYTES + 8 * model.ByteSize())
        self._opset = opset
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._sparse = {tensor.values.name for tensor in model.graph.sparse_initializer}
        self._values: dict[str, Named] = {}
        self._unknown: set[str] = set()
        """The outputs of nodes that were refused, of which not even the rank is known."""

    def add_input(self, value: onnx.ValueInfoProto) -> Operand:
        kind = TensorType.of(value)
        if kind.shape is None or kind.dtype not in ITEM_SIZES or max(kind.shape, default=0) >= 2**31:
            raise UnsupportedModelError(
                f"the input {value.name[:80]!r} is no numeric tensor of a stated rank"
            )
        operand = Operand(Encoding(kind.dtype), with_unknowns(kind.shape), name=value.name)
        self._values[value.name] = Named(operand)
        return operand

    def output(self, name: str) -> Operand:
        try:
            return self._value(name).resolved(self.builder)
        except RefusalError as refusal:
            raise InvalidModelError(
                f"the ONNX file is damaged at its output {name[:80]!r}: {refusal}"
            ) from None

    def _value(self, name: str) -> Named:
        if name in self._sparse:
            raise UnsupportedOperationError("it has a sparse constant")
        if name not in self._values:
            if name not in self._initializers:
                raise MalformedError(f"it reads {name[:80]!r} before anything has written it")
            self._values[name] = Named(tensor_constant(self._initializers[name]))
        return self._values[name]

    def add_node(self, origin: Origin, node: onnx.NodeProto) -> None:
        self.builder.origin = origin
        try:
            with np.errstate(all="ignore"):
                results = self._read(node)
        except RefusalError as refusal:
            results = self._opaque(node, refusal.detached())
        except MISFIT_ERRORS as error:
            cause = f"its attributes or operands are not as the standard has them: {str(error)[:200]!r}"
            results = self._opaque(node, MalformedError(cause))
        for name, result in zip(node.output, results, strict=False):
            self._values[name] = result

    def _read(self, node: onnx.NodeProto) -> list[Named]:
        reader = READERS.get(f"{_DOMAINS.get(node.domain, '?')}{node.op_type}")
        if reader is None:
            raise UnsupportedOperationError("")
        if not self._unknown.isdisjoint(node.input):
            raise MalformedError("it follows a node that was refused")  # That one gets the blame.
        if again := [name for name in node.output if name in self._values or name in self._initializers]:
            raise MalformedError(f"it writes {again[0][:80]!r}, which already has a value")
        wanted = len(node.output) - next((i for i, name in enumerate(reversed(node.output)) if name), 0)
        inputs = [self._value(name) if name else None for name in node.input]
        attributes = {attribute.name: attribute for attribute in node.attribute}
        result = reader(self.builder, Reading(self.builder, inputs, attributes, wanted, self._opset))
        results = result if isinstance(result, list) else [result]
        if len(results) != wanted:
            raise UnsupportedOperationError(f"it has {wanted} outputs, not {len(results)}")
        named = [each if isinstance(each, Named) else Named(each) for each in results]
        for name, (operand, _) in zip(node.output, named, strict=False):
            operand.name = operand.name or name
            if math.prod(operand.shape) == 0 and operand.array is None:
                raise UnsupportedOperationError("its result is empty")
        return named

    def _opaque(self, node: onnx.NodeProto, refusal: RefusalError) -> list[Named]:
        inputs = [self._values[name].operand for name in node.input if name in self._values]
        outputs = [Operand(FLOAT, (), name=name) for name in node.output]
        operator = ops.Opaque(node.op_type, refusal=refusal)
        self.builder.operators.append(Emitted(operator, inputs, outputs, self.builder.origin))
        self._unknown.update(name for name in node.output if name)
        return [Named(output) for output in outputs]
