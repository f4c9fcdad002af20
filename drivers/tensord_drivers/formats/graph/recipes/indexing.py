"""Operations that pick by index, or make tensors from sizes and indices."""

from tensord_drivers.formats.graph import layout
from tensord_drivers.formats.graph.builder import (
    FLOAT,
    Builder,
    Node,
    NoLoweringError,
    Recipe,
    Value,
    fixed_shape,
    integers,
    real,
)
from tensord_drivers.formats.graph.encodings import (
    as_indices,
    cast,
    convert,
    known_integer,
    movable,
    promote,
    scalar_like,
    to_float,
    to_index,
)
from tensord_drivers.formats.graph.recipes.movement import index_vector
from tensord_drivers.formats.tflite.sizes import ShapeError, axis_of, of_rank


def _gather(b: Builder, node: Node) -> Value:
    x, indices = movable(b, node.inputs[0]), to_index(b, node.inputs[1], "the indices")
    return b.emit("GATHER", x, indices, axis=axis_of(known_integer(b, node.inputs[2], "the axis"), x.rank))


def _gather_nd(b: Builder, node: Node) -> Value:
    return b.emit("GATHER_ND", movable(b, node.inputs[0]), to_index(b, node.inputs[1], "the indices"))


def _scatter_nd(b: Builder, node: Node) -> Value:
    indices, (updates,) = to_index(b, node.inputs[0], "the indices"), promote(b, node.inputs[1])
    return b.emit(
        "SCATTER_ND", indices, updates, index_vector(b, node.inputs[2], "the shape"), to=updates.encoding
    )


def _one_hot(b: Builder, node: Node) -> Value:
    indices, depth = to_index(b, node.inputs[0], "the indices"), known_integer(b, node.inputs[1], "the depth")
    on, off = (layout.scalar(b, x, "each of on and off") for x in promote(b, *node.inputs[2:]))
    axis = axis_of(node["axis"], indices.rank + 1)
    return b.emit("ONE_HOT", indices, integers(depth), on, off, to=on.encoding, axis=axis)


def _filled(b: Builder, shape: Value, value: Value) -> Value:
    return b.emit("FILL", index_vector(b, shape, "the shape"), value, to=value.encoding)


def _fill(b: Builder, node: Node) -> Value:
    (value,) = promote(b, node.inputs[0])
    return _filled(b, node.inputs[1], layout.scalar(b, value, "the value"))


def _constant_of_shape(b: Builder, node: Node) -> Value:
    if node["data_type"] not in (None, node.target.dtype):
        raise ShapeError(f"data_type is {node['data_type']}, but the output is {node.target.dtype}")
    (zero,) = promote(b, real(0) if node.target.is_real else cast(b, integers(0), node.target))
    return convert(b, _filled(b, node.inputs[0], scalar_like(zero, float(node["value"]))), node.target)


def _range(b: Builder, node: Node) -> Value:
    """NNRt gives it an input that has no part in the result."""
    start, limit, delta = node["start"], node["limit"], node["delta"]
    if delta == 0 or not range(start, limit, delta):
        raise ShapeError(f"there is nothing from {start} to {limit} in steps of {delta}")
    if max(abs(start), abs(limit), abs(limit - start) + abs(delta)) >= 2**31:
        raise NoLoweringError("TFLite counts in int32, so the range must span less than 2**31")
    steps = b.emit("RANGE", integers(start), integers(limit), integers(delta))
    return cast(b, steps, FLOAT if node.target.is_real else node.target)


def _detection_post_process(b: Builder, node: Node) -> list[Value]:
    boxes, scores, anchors = (to_float(b, x) for x in node.inputs)
    _, count, columns = of_rank(fixed_shape(scores, "the scores"), 3, "the scores")
    if (boxes.shape, scores.shape[0], anchors.shape) != ((1, count, 4), 1, (count, 4)):
        raise ShapeError("it takes boxes [1, n, 4], scores [1, n, classes] and anchors [n, 4]")
    if columns - node["num_classes"] not in (0, 1):
        raise ShapeError("the scores must have num_classes columns, or one more in front for the background")
    if node["input_size"] not in (None, count):
        raise ShapeError(f"input_size must be the number of boxes, {count}")
    if not 0 < node["nms_iou_threshold"] <= 1:
        raise ShapeError("nms_iou_threshold must be above 0 and at most 1")
    if node["out_quantized"] != (node.target.quantization is not None):
        raise ShapeError("out_quantized must say whether the output boxes have quantization")
    if node["max_classes_per_detection"] > 1:
        raise NoLoweringError(
            "TFLite leaves part of its outputs unwritten unless max_classes_per_detection is 1"
        )
    same_names = (
        "max_detections", "max_classes_per_detection", "detections_per_class", "num_classes",
        "use_regular_nms", "nms_score_threshold", "nms_iou_threshold",
    )  # fmt: skip
    options = {tag: node[tag] for tag in same_names}
    options.update(zip(("y_scale", "x_scale", "h_scale", "w_scale"), node["scale"], strict=True))
    return b.emit_many(
        "CUSTOM:TFLite_Detection_PostProcess", [boxes, scores, anchors], [FLOAT] * 4, **options
    )


RECIPES: dict[str, Recipe] = {
    "CONSTANT_OF_SHAPE": _constant_of_shape,
    "DETECTION_POST_PROCESS": _detection_post_process,
    "FILL": _fill,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "ONE_HOT": _one_hot,
    "RANGE": _range,
    "RANK": lambda b, node: as_indices(b, integers(node.inputs[0].rank), node.target),
    "SCATTER_ND": _scatter_nd,
    "SHAPE": lambda b, node: as_indices(b, layout.shape_of(b, node.inputs[0]), node.target),
    "SPARSE_TO_DENSE": _scatter_nd,
}
