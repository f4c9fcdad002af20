"""The TFLite models that OpenVINO takes without complaint and runs wrongly, by LiteRT's reference kernels."""

import math

from tensord_drivers.formats.tflite import survey
from tensord_drivers.formats.tflite.reader import read_model
from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import ABSENT, Operation, Subgraph, Tensor
from tensord_shm.errors import UnsupportedModelError
from tensord_shm.specs import DYNAMIC


def checked_entry(data: memoryview) -> survey.SurveyedEntry:
    """The model's one entry, or UnsupportedModelError."""
    model = read_model(data)
    entry, *others = survey.entries(model)
    # The frontend reads the main subgraph alone, and forgets a variable tensor's value after each run.
    if others or entry.point.subgraph or survey.is_stateful(model):
        raise UnsupportedModelError(
            "OpenVINO runs no TFLite model with state or several signatures; use litert"
        )
    graph = entry.graph
    used = {index for step in graph.operations for index in (*step.inputs, *step.outputs) if index != ABSENT}
    if len({graph.tensors[index].name for index in used}) < len(used):
        raise UnsupportedModelError(
            "OpenVINO would mix up the model's tensors, as some share a name; use litert"
        )
    # The frontend sees through a conversion, and computes on what went into it.
    origins = {
        index: graph.tensors[step.inputs[0]]
        for step in graph.operations
        if isinstance(step.operator, ops.Cast | ops.Dequantize) and step.inputs
        for index in step.outputs
    }
    steps = (step for step in graph.operations if step.inputs and step.outputs)
    if wrong := {step.origin.kind for step in steps if _is_wrong(graph, step, origins.get(step.inputs[0]))}:
        raise UnsupportedModelError(f"OpenVINO computes {', '.join(sorted(wrong))} wrongly here; use litert")
    return entry


def _is_wrong(graph: Subgraph, operation: Operation, origin: Tensor | None) -> bool:
    """`origin` is what the first input was converted from, if it was."""
    x, y = graph.tensors[operation.inputs[0]], graph.tensors[operation.outputs[0]]
    operator = operation.operator
    match operation.origin.kind:
        case "DIV" | "TRANSPOSE_CONV" if getattr(operator, "bounds", None) != ops.UNBOUNDED:
            return True  # The bounds are dropped.
        case "CONV_2D" | "TRANSPOSE_CONV":
            return y.dtype == "int16"
        case "LOG_SOFTMAX":  # It is taken along the second axis, not the last.
            return len(y.shape) != 2
        case "PRELU":  # So is a vector of slopes that could fit the second axis.
            slopes = graph.tensors[operation.inputs[-1]].shape
            if len(x.shape) <= 2 or len(slopes) != 1 or slopes == (1,):
                return False
            return x.shape[1] == slopes[0] or DYNAMIC in (x.shape[1], slopes[0])
        case "PAD":
            return _is_padded_wrongly(origin or x) and (origin is not None or abs(math.prod(x.shape)) == 1)
        case "SPACE_TO_BATCH_ND":
            return _is_padded_wrongly(origin or x)
        case "REDUCE_MAX" | "REDUCE_MIN":  # No result is above -1.
            return (origin or x).dtype == "int8"
        case "RESIZE_NEAREST_NEIGHBOR" if isinstance(operator, ops.Resize) and operator.half_pixel_centers:
            # It rounds positions another way, which comes to the same when enlarging by whole factors.
            sides = zip(x.shape[1:3], y.shape[1:3], strict=False)
            return len(y.shape) != 4 or any(min(old, new) < 1 or new % old for old, new in sides)
        case "SCATTER_ND":  # Repeated indices are not added up.
            return True
    return False


def _is_padded_wrongly(tensor: Tensor) -> bool:
    """Whether it matters that OpenVINO fills in the dtype's lowest value where the zero point belongs."""
    lowest = -128 if tensor.dtype == "int8" else 0
    return tensor.quantization is not None and tensor.quantization.zero_points[0] != lowest
