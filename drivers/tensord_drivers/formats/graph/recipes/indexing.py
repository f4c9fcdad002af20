"""Operations that pick by index, or make tensors from sizes and indices."""

from tensord_drivers.formats import layout
from tensord_drivers.formats.builder import (
    FLOAT,
    GraphBuilder,
    Operand,
    fixed_shape,
    integers,
    real,
    scalar_like,
)
from tensord_drivers.formats.graph.call import GraphOperation, GraphRecipe
from tensord_drivers.formats.graph.encodings import (
    as_indices,
    cast,
    convert,
    known_integer,
    movable,
    promote,
    to_float,
    to_index,
)
from tensord_drivers.formats.graph.recipes.movement import index_vector
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError
from tensord_drivers.model.sizes import axis_of, of_rank


def _gather(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, indices = movable(b, call.inputs[0]), to_index(b, call.inputs[1], "the indices")
    return b.emit(ops.Gather(axis_of(known_integer(b, call.inputs[2], "the axis"), x.rank)), x, indices)


def _gather_nd(b: GraphBuilder, call: GraphOperation) -> Operand:
    return b.emit(ops.GatherNd(), movable(b, call.inputs[0]), to_index(b, call.inputs[1], "the indices"))


def _scatter_nd(b: GraphBuilder, call: GraphOperation) -> Operand:
    indices, (updates,) = to_index(b, call.inputs[0], "the indices"), promote(b, call.inputs[1])
    return b.emit(
        ops.ScatterNd(), indices, updates, index_vector(b, call.inputs[2], "the shape"), to=updates.encoding
    )


def _one_hot(b: GraphBuilder, call: GraphOperation) -> Operand:
    indices, depth = to_index(b, call.inputs[0], "the indices"), known_integer(b, call.inputs[1], "the depth")
    on, off = (layout.scalar(b, x, "each of on and off") for x in promote(b, *call.inputs[2:]))
    axis = axis_of(call["axis"], indices.rank + 1)
    return b.emit(ops.OneHot(axis), indices, integers(depth), on, off, to=on.encoding)


def _filled(b: GraphBuilder, shape: Operand, value: Operand) -> Operand:
    return b.emit(ops.Fill(), index_vector(b, shape, "the shape"), value, to=value.encoding)


def _fill(b: GraphBuilder, call: GraphOperation) -> Operand:
    (value,) = promote(b, call.inputs[0])
    return _filled(b, call.inputs[1], layout.scalar(b, value, "the value"))


def _constant_of_shape(b: GraphBuilder, call: GraphOperation) -> Operand:
    if call["data_type"] not in (None, call.target.dtype):
        raise MalformedError(f"data_type is {call['data_type']}, but the output is {call.target.dtype}")
    (zero,) = promote(b, real(0) if call.target.is_real else cast(b, integers(0), call.target))
    return convert(b, _filled(b, call.inputs[0], scalar_like(zero, float(call["value"]))), call.target)


def _range(b: GraphBuilder, call: GraphOperation) -> Operand:
    """NNRt gives it an input that has no part in the result."""
    start, limit, delta = call["start"], call["limit"], call["delta"]
    if delta == 0 or not range(start, limit, delta):
        raise MalformedError(f"there is nothing from {start} to {limit} in steps of {delta}")
    if max(abs(start), abs(limit), abs(limit - start) + abs(delta)) >= 2**31:
        raise UnsupportedOperationError("TFLite counts in int32, so the range must span less than 2**31")
    steps = b.emit(ops.Range(), integers(start), integers(limit), integers(delta))
    return cast(b, steps, FLOAT if call.target.is_real else call.target)


def _detection_post_process(b: GraphBuilder, call: GraphOperation) -> list[Operand]:
    boxes, scores, anchors = (to_float(b, x) for x in call.inputs)
    _, count, columns = of_rank(fixed_shape(scores, "the scores"), 3, "the scores")
    if (boxes.shape, scores.shape[0], anchors.shape) != ((1, count, 4), 1, (count, 4)):
        raise MalformedError("it takes boxes [1, n, 4], scores [1, n, classes] and anchors [n, 4]")
    if columns - call["num_classes"] not in (0, 1):
        raise MalformedError(
            "the scores must have num_classes columns, or one more in front for the background"
        )
    if call["input_size"] not in (None, count):
        raise MalformedError(f"input_size must be the number of boxes, {count}")
    if not 0 < call["nms_iou_threshold"] <= 1:
        raise MalformedError("nms_iou_threshold must be above 0 and at most 1")
    if call["out_quantized"] != (call.target.quantization is not None):
        raise MalformedError("out_quantized must say whether the output boxes have quantization")
    if call["max_classes_per_detection"] > 1:
        raise UnsupportedOperationError(
            "TFLite leaves part of its outputs unwritten unless max_classes_per_detection is 1"
        )
    same_names = (
        "max_detections", "max_classes_per_detection", "detections_per_class", "num_classes",
        "use_regular_nms", "nms_score_threshold", "nms_iou_threshold",
    )  # fmt: skip
    options = {tag: call[tag] for tag in same_names}
    options.update(zip(("y_scale", "x_scale", "h_scale", "w_scale"), call["scale"], strict=True))
    return b.emit_many(ops.DetectionPostProcess(**options), [boxes, scores, anchors], [FLOAT] * 4)


RECIPES: dict[str, GraphRecipe] = {
    "CONSTANT_OF_SHAPE": _constant_of_shape,
    "DETECTION_POST_PROCESS": _detection_post_process,
    "FILL": _fill,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "ONE_HOT": _one_hot,
    "RANGE": _range,
    "RANK": lambda b, call: as_indices(b, integers(call.inputs[0].rank), call.target),
    "SCATTER_ND": _scatter_nd,
    "SHAPE": lambda b, call: as_indices(b, layout.shape_of(b, call.inputs[0]), call.target),
    "SPARSE_TO_DENSE": _scatter_nd,
}
