"""Keeps the images of a model that was written for NCHW in NHWC, from one convolution to the next."""

import numpy as np
from msgspec.structs import replace

from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import ABSENT, Operation, Tensor
from tensord_drivers.passes.folding import transpose_order
from tensord_drivers.passes.rewriting import Draft, as_pass
from tensord_shm.specs import DYNAMIC

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


@as_pass
def delay_transposes(draft: Draft, operation: Operation) -> Operation | None:
    """Move each transpose to NCHW behind the operations that do not mind the order of axes.

    It then meets the transpose to NHWC before the next convolution, and `merge_transposes` removes both.
    """
    if shuffled := _shuffled_in_nhwc(draft, operation):
        return shuffled
    of_any_input = isinstance(operation.operator, ops.Elementwise | ops.Concatenate)
    data = operation.inputs if of_any_input else operation.inputs[:1]
    if not any(transpose_order(draft, draft.producers.get(index)) == TO_NCHW for index in data):
        return None
    tensors = [draft.tensors[index] for index in data]
    if not all(_can_move(tensor) for tensor in tensors) or not (moved := _in_nhwc(draft, operation)):
        return None
    operator, parameters = moved
    inputs = (*(_to_nhwc(draft, operation, index) for index in data), *parameters)
    if isinstance(operator, ops.Reduce) and not operator.keep_dims:
        return replace(operation, inputs=inputs)
    outputs = tuple(draft.add_tensor(_permuted(draft.tensors[index])) for index in operation.outputs)
    draft.add_operation(replace(operation, operator=operator, inputs=inputs, outputs=outputs))
    order = draft.add_constant(TO_NCHW)
    return draft.add_all(
        Operation(ops.Transpose(), (new, order), (old,), operation.origin)
        for new, old in zip(outputs, operation.outputs, strict=True)
    )


def _shuffled_in_nhwc(draft: Draft, last: Operation) -> Operation | None:
    """ShuffleNets mix their channels by a Reshape into groups, a Transpose of those, and a Reshape back."""
    swap = draft.producers.get(last.inputs[0]) if isinstance(last.operator, ops.Reshape) else None
    if swap is None or transpose_order(draft, swap) != (0, 2, 1, 3, 4):
        return None
    first = draft.producers.get(swap.inputs[0])
    if first is None or not isinstance(first.operator, ops.Reshape):
        return None
    planes, grouped, result = (draft.tensors[i] for i in (first.inputs[0], swap.inputs[0], last.outputs[0]))
    if transpose_order(draft, draft.producers.get(first.inputs[0])) != TO_NCHW or DYNAMIC in grouped.shape:
        return None
    batch, groups, members, height, width = grouped.shape
    if not planes.shape == result.shape == (batch, groups * members, height, width):
        return None
    x, pixels = _to_nhwc(draft, last, first.inputs[0]), batch * height * width
    for operator, argument, shape in (
        (ops.Reshape(), (pixels, groups, members), (pixels, groups, members)),
        (ops.Transpose(), (0, 2, 1), (pixels, members, groups)),
        (ops.Reshape(), _permuted(result).shape, _permuted(result).shape),
    ):
        x = draft.add(
            last,
            operator,
            (x, draft.add_constant(argument)),
            replace(result, shape=shape, default_shape=None),
        )
    return replace(last, operator=ops.Transpose(), inputs=(x, draft.add_constant(TO_NCHW)))


def _can_move(tensor: Tensor) -> bool:
    one_scale = tensor.quantization is None or len(tensor.quantization.scales) == 1
    return one_scale and (len(tensor.shape) == 4 or (tensor.data is not None and len(tensor.shape) < 4))


def _in_nhwc(draft: Draft, operation: Operation) -> tuple[ops.Operator, list[int]] | None:
    """The operator for the other layout, and its inputs after the data. None if there is none."""
    operator, inputs = operation.operator, operation.inputs
    given = [draft.integers(index) for index in inputs[1:]]

    def reordered(values: tuple[int, ...]) -> int:
        return draft.add_constant(np.array(values, np.int64).reshape(4, -1)[list(TO_NHWC)].squeeze())

    match operator, given:
        case ops.Concatenate(axis), _:
            return replace(operator, axis=TO_NCHW[axis]), []
        case _ if isinstance(operator, ops.Elementwise) or type(operator) is ops.Identity:
            return operator, []
        case ops.Split(), [_, [axis]]:
            return operator, [inputs[1], draft.add_constant([TO_NCHW[axis]])]
        case ops.Pad(), [tuple(amounts), *_]:
            return operator, [reordered(amounts), *(index for index in inputs[2:] if index != ABSENT)]
        case ops.StridedSlice(0, 0, 0, 0, 0), _ if all(each and len(each) == 4 for each in given):
            return operator, [reordered(each) for each in given if each]
        # Without the height and the width, or without the channels, the other axes are in the same order.
        case ops.Reduce(), [tuple(axes)]:
            left = {0, 1, 2, 3} - {axis % 4 for axis in axes}
            if operator.keep_dims or 1 not in left or left <= {0, 1}:
                return operator, [draft.add_constant([TO_NCHW[axis] for axis in axes])]
    return None


def _permuted(tensor: Tensor) -> Tensor:
    shape, usual = (tuple(sizes[axis] for axis in TO_NHWC) for sizes in (tensor.shape, tensor.usual_shape))
    return replace(tensor, shape=shape, default_shape=usual)


def _to_nhwc(draft: Draft, user: Operation, index: int) -> int:
    tensor = draft.tensors[index]
    if transpose_order(draft, draft.producers.get(index)) == TO_NCHW:
        return draft.producers[index].inputs[0]
    if tensor.data is None:
        return draft.add(user, ops.Transpose(), (index, draft.add_constant(TO_NHWC)), _permuted(tensor))
    array = np.array(tensor.array, ndmin=4).transpose(TO_NHWC)
    return index if array.size == 1 else draft.add_constant(array, tensor.quantization)
