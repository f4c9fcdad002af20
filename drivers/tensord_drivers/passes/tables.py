"""Turns each function of one quantized tensor into a table, and a chain of them into one table."""

import math

import numpy as np
from msgspec.structs import replace

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import QUANTIZED, Scaling, function_of
from tensord_drivers.model.description import Operation, Subgraph
from tensord_drivers.model.refusals import UnsupportedOperationError
from tensord_drivers.passes.rewriting import Draft, as_pass, rewritten

MAX_TABLE_BYTES = 64 << 20


def tabulate(graph: Subgraph) -> Subgraph:
    """One table serves if each operand is a scalar or a function of the same tensor, as in x * sigmoid(x).

    The parts of a concatenation get tables that bring them to its scale.
    """
    spent = 0

    def as_lookup(draft: Draft, operation: Operation) -> Operation | None:
        nonlocal spent
        *inputs, y = tensors = [draft.tensors[index] for index in (*operation.inputs, *operation.outputs)]
        if not all(
            tensor.dtype in QUANTIZED and tensor.quantization and not tensor.sparse for tensor in tensors
        ):
            return None
        *scalings, result = (Scaling.of(tensor.dtype, tensor.quantization) for tensor in tensors)
        sources, operands = set(), []
        for index, tensor, scaling in zip(operation.inputs, inputs, scalings, strict=True):
            earlier = draft.producers.get(index)
            if len(inputs) > 1 and tensor.data is not None and math.prod(tensor.shape) == 1:
                operands.append(tensor.array.ravel().astype(np.int64) - scaling.zero_point)
            elif earlier and isinstance(earlier.operator, ops.Lookup):
                sources.add(earlier.inputs[0])
                operands.append(
                    np.frombuffer(earlier.operator.table, tensor.dtype).astype(np.int64) - scaling.zero_point
                )
            else:
                sources.add(index)
                operands.append(scaling.every_value())
        if len(sources) != 1 or len(draft.tensors[min(sources)].shape) != len(y.shape):
            return None
        if (function := function_of(operation.operator, scalings, result)) is None:
            return None
        if spent > MAX_TABLE_BYTES:
            raise UnsupportedOperationError(f"its tables would take more than {MAX_TABLE_BYTES:,} bytes")
        table = (function(*operands) + result.zero_point).astype(y.dtype).tobytes()
        spent += len(table)
        return replace(operation, operator=ops.Lookup(table), inputs=tuple(sources))

    def rescaled(draft: Draft, join: Operation, part: int) -> int:
        wanted = draft.tensors[join.outputs[0]].quantization
        if draft.tensors[part].quantization == wanted:
            return part
        result = draft.add_tensor(replace(draft.tensors[part], quantization=wanted, data=None))
        if lookup := as_lookup(draft, replace(join, inputs=(part,), outputs=(result,))):
            draft.add_operation(lookup)
        return result if lookup else part

    def rule(draft: Draft, operation: Operation) -> Operation | None:
        if isinstance(operation.operator, ops.Concatenate):
            return replace(
                operation, inputs=tuple(rescaled(draft, operation, part) for part in operation.inputs)
            )
        return as_lookup(draft, operation) if isinstance(operation.operator, ops.Elementwise) else None

    return rewritten(graph, rule)


@as_pass
def look_up_before_enlarging(draft: Draft, lookup: Operation) -> Operation | None:
    """A table gives the same whether pixels are repeated before it or after, and there are fewer before."""
    resize = draft.producers.get(lookup.inputs[0]) if isinstance(lookup.operator, ops.Lookup) else None
    if not (resize and isinstance(resize.operator, ops.Resize) and resize.operator.function == "NEAREST"):
        return None
    small, large, y = (draft.tensors[index] for index in (resize.inputs[0], *resize.outputs, *lookup.outputs))
    if (small.dtype, small.quantization) != (large.dtype, large.quantization):
        return None
    if math.prod(small.usual_shape) >= math.prod(large.usual_shape):
        return None
    between = draft.add_tensor(replace(small, dtype=y.dtype, quantization=y.quantization, data=None))
    draft.add_operation(replace(lookup, inputs=resize.inputs[:1], outputs=(between,)))
    return replace(resize, inputs=(between, *resize.inputs[1:]), outputs=lookup.outputs)
