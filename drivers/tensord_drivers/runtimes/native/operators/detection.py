"""SSD's detection post-process."""

from typing import Any

from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.operators.unary import to_reals
from tensord_drivers.runtimes.native.steps.records import Detection
from tensord_drivers.runtimes.native.steps.values import BYTES, Value, require

_BOX_BYTES, _CANDIDATE_BYTES = 16, 12


def _reals(node: Node, position: int, rank: int) -> Value:
    """An input as floats in the engine's own memory, where no client can change them."""
    x = node.input(position, (*BYTES, "float32"), rank)
    if x.dtype == "float32":
        return node.builder.gather(x.view())
    reals = Value.allocate(x.shape, "float32")
    to_reals(node.builder, x, reals)
    return reals


def post_process(node: Node) -> None:
    node.expect(3, outputs=4)
    encodings, scores, anchors = _reals(node, 0, 3), _reals(node, 1, 3), _reals(node, 2, 2)
    boxes, classes = anchors.shape[0], node.setting("num_classes")
    require(
        encodings.shape[:2] == scores.shape[:2] == (1, boxes)
        and encodings.shape[2] >= anchors.shape[1] == 4
        and scores.shape[2] - classes in (0, 1),
        f"its inputs {encodings.shape}, {scores.shape} and {anchors.shape} do not fit {classes} classes",
    )
    overlap = node.attribute("nms_iou_threshold", 0.0)
    require(0 < overlap <= 1, f"its nms_iou_threshold is {overlap}")
    most, per_detection = node.setting("max_detections"), node.setting("max_classes_per_detection")
    per_class = bool(node.attribute("use_regular_nms"))
    capacity = most * per_detection
    shapes = {"boxes": (1, capacity, 4), "classes": (1, capacity), "scores": (1, capacity), "count": (1,)}
    outputs: dict[str, Any] = {
        f"output_{name}": node.result(shape, ("float32",), position)
        for position, (name, shape) in enumerate(shapes.items())
    }
    node.builder.emit(
        Detection(
            scratch_bytes=boxes * _BOX_BYTES + (boxes + most + 1) * _CANDIDATE_BYTES,
            encodings=encodings,
            scores=scores,
            anchors=anchors,
            box_count=boxes,
            encoding_size=encodings.shape[2],
            score_count=scores.shape[2],
            class_count=classes,
            max_detections=most,
            classes_per_detection=per_detection,
            detections_per_class=node.setting("detections_per_class", 100) if per_class else most,
            score_threshold=node.attribute("nms_score_threshold", 0.0),
            overlap_threshold=overlap,
            divisors=[node.attribute(f"{axis}_scale", 0.0) for axis in "yxhw"],
            per_class=per_class,
            **outputs,
        )
    )
