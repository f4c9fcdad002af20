"""Passes that fold an operation into the one after it."""

import numpy as np
from msgspec.structs import replace

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import RANGES, Scaling
from tensord_drivers.model.description import ABSENT, Operation
from tensord_drivers.model.sizes import axes_of
from tensord_drivers.passes.rewriting import Draft, as_pass
from tensord_shm.specs import DYNAMIC


@as_pass
def fold_pads(draft: Draft, operation: Operation) -> Operation | None:
    """Zeros around an image become the padding of the convolution that reads it."""
    operator = operation.operator
    if not isinstance(operator, ops.Convolution) or not (pad := draft.producers.get(operation.inputs[0])):
        return None
    if type(pad.operator) is not ops.Pad or pad.inputs[2:] not in ((), (ABSENT,)):
        return None
    image, padded, weights = (draft.tensors[index] for index in (pad.inputs[0], *operation.inputs[:2]))
    amounts = draft.integers(pad.inputs[1])
    if amounts is None or any(amounts[:2] + amounts[6:]) or image.quantization != padded.quantization:
        return None
    if operator.padding == "same" and DYNAMIC in (*padded.shape[1:3], *weights.shape):
        return None
    (top, bottom), (left, right) = operator.margins(padded.shape, weights.shape[1:3])
    margins = (top + amounts[2], bottom + amounts[3]), (left + amounts[4], right + amounts[5])
    return replace(
        operation, operator=replace(operator, padding=margins), inputs=(pad.inputs[0], *operation.inputs[1:])
    )


def transpose_order(draft: Draft, operation: Operation | None) -> tuple[int, ...] | None:
    """None unless the operation is a Transpose by a constant."""
    if operation is None or not isinstance(operation.operator, ops.Transpose):
        return None
    order = draft.integers(operation.inputs[1])
    return order and axes_of(order, len(order))


@as_pass
def merge_transposes(draft: Draft, operation: Operation) -> Operation | None:
    """Models converted from NCHW transpose back and forth around every operator."""
    if not (order := transpose_order(draft, operation)):
        return None
    source = operation.inputs[0]
    if earlier := transpose_order(draft, draft.producers.get(source)):
        source, order = draft.producers[source].inputs[0], tuple(earlier[axis] for axis in order)
    if order == tuple(range(len(order))):
        return replace(operation, operator=ops.Identity(), inputs=(source,))
    return replace(operation, inputs=(source, draft.add_constant(np.array(order, np.int32))))


@as_pass
def drop_idle_bounds(draft: Draft, operation: Operation) -> Operation | None:
    """LiteRT's QUANTIZE wraps around for very large floats, so a careful file limits them first. Ours saturates."""
    if not isinstance(operation.operator, ops.Quantize):
        return None
    (source,), y = operation.inputs, draft.tensors[operation.outputs[0]]
    while (bounding := draft.producers.get(source)) and bounding.operator in _BOUNDING:
        bound = draft.tensors[bounding.inputs[1]]
        if bound.dtype != "float32" or bound.shape or bound.data is None or bound.sparse:
            break
        scaling = Scaling.of(y.dtype, y.quantization)
        steps, (low, high) = float(bound.array) / float(scaling.scale) + scaling.zero_point, RANGES[y.dtype]
        if not (steps < low + 0.25 if bounding.operator == _BOUNDING[0] else steps > high - 0.25):
            break
        source = bounding.inputs[0]
    return replace(operation, inputs=(source,))


_BOUNDING = ops.Binary("MAXIMUM"), ops.Binary("MINIMUM")
