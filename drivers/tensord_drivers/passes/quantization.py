"""From float operators between Dequantize and Quantize, as ONNX has them, to quantized operators.

Only what rounds as ONNX says is touched. In a TFLite file the floats are meant, and must be computed.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import BYTES, RANGES, Scaling, real_function
from tensord_drivers.model.description import Operation, Subgraph, Tensor
from tensord_drivers.model.operators import Array
from tensord_drivers.passes.rewriting import Draft, as_pass, rewritten
from tensord_shm.specs import QuantParams

_DEQUANTIZE, _QUANTIZE = ops.Dequantize(rounding="nearest_even"), ops.Quantize(rounding="nearest_even")
_MAX_DEPTH = 16
"""How many operations back a Quantize looks for the one to fold into."""


def _picks_elements(operation: Operation) -> bool:
    """Whether each element of the outputs is one of the first input's, or a zero, so that any scale serves."""
    match operation.operator:
        case ops.Pool(function) | ops.Resize(function) | ops.Reduce(function):
            return function in ("MAX", "NEAREST", "REDUCE_MAX", "REDUCE_MIN")
        case ops.Pad():
            return len(operation.inputs) == 2
    return isinstance(operation.operator, ops.Identity | ops.Transpose | ops.Slice | ops.Split | ops.Gather)


def _stored(draft: Draft, index: int) -> int | None:
    """The quantized tensor that a float one was made from, if it was."""
    producer = draft.producers.get(index)
    return producer.inputs[0] if producer and producer.operator == _DEQUANTIZE else None


def _stored_bytes(draft: Draft, index: int) -> int | None:
    """The same, if that is bytes of one scale."""
    if (source := _stored(draft, index)) is None:
        return None
    tensor = draft.tensors[source]
    return (
        source
        if tensor.dtype in BYTES and tensor.quantization and not tensor.quantization.scales[1:]
        else None
    )


def _like(tensor: Tensor, encoding: Tensor) -> Tensor:
    return replace(tensor, dtype=encoding.dtype, quantization=encoding.quantization)


@as_pass
def delay_dequantizing(draft: Draft, operation: Operation) -> Operation | None:
    """What only picks or moves elements does so before they become floats."""
    if not _picks_elements(operation) or (source := _stored_bytes(draft, operation.inputs[0])) is None:
        return None
    outputs = tuple(
        draft.add_tensor(_like(draft.tensors[i], draft.tensors[source])) for i in operation.outputs
    )
    draft.add_operation(replace(operation, inputs=(source, *operation.inputs[1:]), outputs=outputs))
    return draft.add_all(
        Operation(_DEQUANTIZE, (new,), (old,), operation.origin)
        for new, old in zip(outputs, operation.outputs, strict=True)
    )


@as_pass
def dequantize_constants(draft: Draft, operation: Operation) -> Operation | None:
    """For the operators that stay float although their weights are quantized."""
    if operation.operator != _DEQUANTIZE:
        return None
    tensor = draft.tensors[operation.inputs[0]]
    if tensor.data is None or tensor.quantization is None:
        return None
    reals = draft.add_constant(tensor.quantization.dequantize(tensor.array))
    return replace(operation, operator=ops.Identity(), inputs=(reals,))


def fold_quantize_pairs(graph: Subgraph) -> Subgraph:
    """Each Quantize becomes the quantized form of what it reads, with any activation fused.

    The float operations stay behind, and vanish unless something else reads them.
    """
    return rewritten(graph, _Folder().rule)


class _Folder:
    _draft: Draft

    def __init__(self) -> None:
        self._functions: dict[int, tuple[int, Array]] = {}
        """For a float tensor that is a function of one of bytes: that one, and the result for each byte."""
        self._done: dict[object, int] = {}

    def rule(self, draft: Draft, operation: Operation) -> Operation | None:
        self._draft = draft
        if operation.operator != _QUANTIZE:
            self._follow(operation)
            return None
        (x,), y = operation.inputs, draft.tensors[operation.outputs[0]]
        Scaling.of(y.dtype, y.quantization)
        result = self._quantized(operation, x, y, ops.UNBOUNDED, _MAX_DEPTH)
        return replace(operation, operator=ops.Identity(), inputs=(result,))

    def _follow(self, operation: Operation) -> None:
        """Notes the output's function, as for an activation that an exporter spelled out in many operators."""
        if (real := real_function(operation.operator)) is None or not isinstance(
            operation.operator, ops.Elementwise
        ):
            return
        sources, operands = set(), []
        for index in operation.inputs:
            if (constant := self._constant(index, most=1)) is not None:
                operands.append(constant.ravel())
            elif function := self._function(index):
                sources.add(function[0])
                operands.append(function[1])
            else:
                return
        (output,), tensors = operation.outputs, self._draft.tensors
        if len(sources) == 1 and len(tensors[min(sources)].shape) == len(tensors[output].shape):
            bounds = getattr(operation.operator, "bounds", ops.UNBOUNDED)
            # A double, once rounded, is the same float on every CPU, which single-precision libraries do not give.
            doubles = real(*(operand.astype(np.float64) for operand in operands))
            self._functions[output] = min(sources), doubles.clip(*bounds).astype(np.float32)

    def _function(self, index: int) -> tuple[int, Array] | None:
        if (source := _stored_bytes(self._draft, index)) is None:
            return self._functions.get(index)
        scaling = _scaling(self._draft.tensors[source])
        return source, scaling.every_value().astype(np.float32) * scaling.scale

    def _constant(self, index: int, most: float = math.inf) -> Array | None:
        """The reals that a float tensor holds, if they are known and no more than `most`."""
        stored = _stored(self._draft, index)
        tensor = self._draft.tensors[index if stored is None else stored]
        if tensor.data is None or math.prod(tensor.shape) > most:
            return None
        q = tensor.quantization
        return (tensor.array if q is None else q.dequantize(tensor.array)).astype(np.float32)

    def _quantized(
        self, quantize: Operation, index: int, like: Tensor, bounds: ops.Bounds, depth: int
    ) -> int:
        """A float tensor, clamped to `bounds` and quantized as `like` is."""
        key = index, like.dtype, like.quantization, bounds
        if key not in self._done:
            draft = self._draft
            y = _like(draft.tensors[index], like)
            result = self._folded(quantize, index, y, bounds, depth) if depth else None
            if result is None:
                result = self._clamped(quantize, draft.add(quantize, _QUANTIZE, (index,), y), bounds)
            self._done[key] = result
        return self._done[key]

    def _clamped(self, like: Operation, index: int, bounds: ops.Bounds) -> int:
        if bounds == ops.UNBOUNDED:
            return index
        return self._draft.add(
            like, ops.Clamp(bounds, rounding="nearest_even"), (index,), self._draft.tensors[index]
        )

    def _folded(
        self, quantize: Operation, index: int, y: Tensor, bounds: ops.Bounds, depth: int
    ) -> int | None:
        draft, scaling = self._draft, _scaling(y)
        producer = draft.producers.get(index)

        def rounded(reals: Array) -> Array:
            """In single precision, as the standard has it, since that decides near ties. NaN counts as least."""
            low, high = np.array(bounds, np.float32)
            steps = np.rint(np.fmax(reals, low).clip(max=high) / scaling.scale)
            return np.asarray((steps + scaling.zero_point).clip(*RANGES[y.dtype]), y.dtype)

        def earlier(indices: Sequence[int], bounds: ops.Bounds = bounds) -> list[int]:
            return [self._quantized(quantize, each, y, bounds, depth - 1) for each in indices]

        if (reals := self._constant(index)) is not None:
            return draft.add_constant(rounded(reals), y.quantization)
        if function := self._function(index):
            source, table = function[0], rounded(function[1])
            if (
                _scaling(draft.tensors[source]) == scaling
                and (table == scaling.every_value() + scaling.zero_point).all()
            ):
                return source
            return draft.add(producer or quantize, ops.Lookup(table.tobytes()), (source,), y)
        if producer is None or len(producer.outputs) > 1:
            return None
        # Rounding keeps the order of numbers, so it may come before whatever only picks among them.
        operator, inputs = producer.operator, producer.inputs
        if isinstance(operator, ops.Clamp):
            low, high = np.clip(operator.bounds, *bounds).tolist()
            return earlier(inputs, (low, high))[0]
        if isinstance(operator, ops.Concatenate):
            return draft.add(producer, operator, earlier(inputs), y)
        if type(operator) is ops.Pad:
            (x,), filler = earlier(inputs[:1], ops.UNBOUNDED), earlier(inputs[2:], ops.UNBOUNDED)
            return self._clamped(producer, draft.add(producer, operator, (x, inputs[1], *filler), y), bounds)
        if _picks_elements(producer) and not isinstance(operator, ops.Pad):
            return draft.add(producer, operator, (*earlier(inputs[:1]), *inputs[1:]), y)
        if (operands := self._operands(producer, y)) is None:
            return None
        operator = replace(operator, rounding="nearest_even")
        if hasattr(operator, "bounds"):
            return draft.add(producer, replace(operator, bounds=bounds), operands, y)
        return self._clamped(producer, draft.add(producer, operator, operands, y), bounds)

    def _operands(self, operation: Operation, y: Tensor) -> list[int] | None:
        """The inputs of the operation's quantized form, if it has one."""
        operator, inputs = operation.operator, list(operation.inputs)
        match operator:
            case ops.Convolution() | ops.FullyConnected():
                data, weighted = [0], True
            case ops.TransposedConvolution():
                data, weighted = [2], True
            case ops.Binary("ADD" | "SUB" | "MUL" | "PRELU" | "DIV" | "MAXIMUM" | "MINIMUM") | ops.MatMul():
                data, weighted = [0, 1], False
            case ops.Pool("AVERAGE") | ops.Reduce("MEAN" | "SUM") | ops.Resize("BILINEAR"):
                data, weighted = [0], False
            case _:
                return None
        if getattr(operator, "bounds", ops.UNBOUNDED) != ops.UNBOUNDED:
            return None
        for position in data:
            if (source := _stored_bytes(self._draft, inputs[position])) is None:
                return None
            inputs[position] = self._with_dtype(operation, source, y.dtype)
        x = self._draft.tensors[inputs[data[0]]]
        if isinstance(operator, ops.Resize) and _scaling(x) != _scaling(y):
            return None
        return self._with_weights(inputs, x, bias_at=data[0] // 2 + 2) if weighted else inputs

    def _with_dtype(self, user: Operation, index: int, dtype: str) -> int:
        """The same reals in signed or unsigned bytes. That costs the engine nothing."""
        tensor = self._draft.tensors[index]
        if tensor.dtype == dtype:
            return index
        _, scale, zero_point = _scaling(tensor)
        zero_point += RANGES[dtype][0] - RANGES[tensor.dtype][0]
        quantization = QuantParams((float(scale),), (zero_point,), signed=dtype == "int8")
        return self._draft.add(
            user, _QUANTIZE, (index,), replace(tensor, dtype=dtype, quantization=quantization)
        )

    def _with_weights(self, inputs: list[int], x: Tensor, bias_at: int) -> list[int] | None:
        """The weights must be constant bytes. A bias is brought to the scale of the sums of products."""
        draft = self._draft
        if (source := _stored(draft, inputs[1])) is None:
            return None
        weights, inputs[1] = draft.tensors[source], source
        if weights.data is None or weights.dtype not in BYTES or weights.quantization is None:
            return None
        if len(inputs) <= bias_at:
            return inputs
        scales = np.array(weights.quantization.scales, np.float32) * _scaling(x).scale
        stored = _stored(draft, inputs[bias_at])
        bias = draft.tensors[inputs[bias_at] if stored is None else stored]
        if bias.data is None or len(bias.shape) != 1 or len(scales) not in (1, *bias.shape):
            return None
        given = bias.quantization or QuantParams((1.0,), (0,))
        ratios = np.array(given.scales, np.float64) / scales
        ratios = np.where(
            np.abs(ratios - 1) < 1e-6, 1, ratios
        )  # Scales that a quantizer meant to be the same.
        steps = np.rint((bias.array - np.array(given.zero_points, np.float64)) * ratios)
        if not (np.abs(steps) < 2**31).all():
            return None
        return [*inputs[:bias_at], draft.add_constant(steps.astype(np.int32))]


def _scaling(tensor: Tensor) -> Scaling:
    return Scaling.of(tensor.dtype, tensor.quantization)
