"""Finds the float bounds that make no difference to a quantization that saturates, as ours does.

LiteRT's QUANTIZE wraps around for very large floats, so a careful file limits them first with MAXIMUM and
MINIMUM. Leaving those out lets the engine run such a file although it has no float kernels.
"""

from collections import Counter

import numpy as np

from tensord_drivers.runtimes.native.steps.values import RANGES
from tensord_shm.graph import ABSENT, GraphForm, Operation, Tensor


def idle_bounds(graph: GraphForm) -> set[int]:
    """The indices of the operations that may pass their first input on unchanged."""
    uses = Counter([*graph.outputs, *(index for operation in graph.operations for index in operation.inputs)])
    quantized_to: dict[int, Tensor] = {}  # For a float tensor that is used for nothing else.
    idle = set()
    for position, operation in reversed(list(enumerate(graph.operations))):
        if not operation.inputs or len(operation.outputs) != 1:
            continue
        source, result = operation.inputs[0], operation.outputs[0]
        if operation.op == "QUANTIZE":
            target = graph.tensors[result]
        elif result in quantized_to and _saturates_anyway(graph, operation, quantized_to[result]):
            target = quantized_to[result]
            idle.add(position)
        else:
            continue
        if uses[source] == 1:
            quantized_to[source] = target
    return idle


def _saturates_anyway(graph: GraphForm, operation: Operation, target: Tensor) -> bool:
    if operation.op not in ("MAXIMUM", "MINIMUM") or len(operation.inputs) != 2 or ABSENT in operation.inputs:
        return False
    bound, q = graph.tensors[operation.inputs[1]], target.quantization
    if bound.dtype != "float32" or bound.shape or bound.data is None or len(bound.data) != 4:
        return False
    if q is None or len(q.scales) != 1 or target.dtype not in RANGES:
        return False
    steps = float(np.frombuffer(bound.data, np.float32)[0]) / q.scales[0] + q.zero_points[0]
    low, high = RANGES[target.dtype]
    return steps < low + 0.25 if operation.op == "MAXIMUM" else steps > high - 0.25
