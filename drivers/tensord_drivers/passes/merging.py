"""Puts together again what an exporter took apart."""

import numpy as np
from msgspec.structs import replace

from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import ABSENT, Operation, Tensor
from tensord_drivers.passes.rewriting import Draft, as_pass
from tensord_shm.specs import QuantParams

_CHANNEL_AXES = (3, -1)


@as_pass
def merge_split_convolutions(draft: Draft, join: Operation) -> Operation | None:
    """A split into single channels, a convolution of each and their concatenation are one depthwise convolution.

    Exporters write a grouped convolution that way for runtimes that have none.
    """
    if not isinstance(join.operator, ops.Concatenate) or join.operator.axis not in _CHANNEL_AXES:
        return None
    parts = [draft.producers[index] for index in join.inputs if index in draft.producers]
    if len(parts) < max(len(join.inputs), 2) or type(parts[0].operator) is not ops.Convolution:
        return None
    if any(
        part.operator != parts[0].operator or len(part.inputs) != 3 or ABSENT in part.inputs for part in parts
    ):
        return None
    split = draft.producers.get(parts[0].inputs[0])
    if not split or not isinstance(split.operator, ops.EvenSplit):
        return None
    axis, source = draft.integers(split.inputs[0]) or (0,), split.inputs[1]
    if axis[0] not in _CHANNEL_AXES or split.outputs != tuple(part.inputs[0] for part in parts):
        return None
    if draft.tensors[source].shape[3:] != (len(parts),):
        return None
    if not (_alike(draft, source, *split.outputs) and _alike(draft, *join.outputs, *join.inputs)):
        return None
    weights = _joined([draft.tensors[part.inputs[1]] for part in parts], "int8")
    biases = _joined([draft.tensors[part.inputs[2]] for part in parts], "int32")
    if weights is None or biases is None:
        return None
    return replace(
        join, operator=parts[0].operator, inputs=(source, draft.add_tensor(weights), draft.add_tensor(biases))
    )


def _alike(draft: Draft, *indices: int) -> bool:
    first, *others = (draft.tensors[index] for index in indices)
    return all((other.dtype, other.quantization) == (first.dtype, first.quantization) for other in others)


def _joined(constants: list[Tensor], dtype: str) -> Tensor | None:
    """Symmetric constants of one shape, along their first axis, where each channel keeps its scale."""
    shape = constants[0].shape
    scales: list[float] = []
    for each in constants:
        if each.data is None or each.sparse or (each.dtype, each.shape) != (dtype, shape) or not shape:
            return None
        if (
            (own := each.quantization) is None
            or any(own.zero_points)
            or (len(own.scales) > 1 and own.axis != 0)
        ):
            return None
        scales += own.scales * (shape[0] // len(own.scales))
    quantization = QuantParams(tuple(scales), (0,) * len(scales), np.iinfo(dtype).bits, axis=0)
    return Tensor.constant(np.concatenate([each.array for each in constants]), quantization)
