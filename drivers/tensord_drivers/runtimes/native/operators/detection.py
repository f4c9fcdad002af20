"""SSD's detection post-process."""

from typing import Any

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import BYTES
from tensord_drivers.model.refusals import require
from tensord_drivers.runtimes.native.node import Node, check_settings
from tensord_drivers.runtimes.native.operators.unary import to_reals
from tensord_drivers.runtimes.native.steps.records import DetectionStep
from tensord_drivers.runtimes.native.steps.values import Value

_BOX_BYTES, _CANDIDATE_BYTES = 16, 12


def _reals(node: Node, position: int, rank: int) -> Value:
    """An input as floats in the engine's own memory, where no client can change them."""
    x = node.input(position, (*BYTES, "float32"))
    require(len(x.shape) == rank, f"its input {position} has the shape {x.shape}, not {rank} dimensions")
    if x.dtype == "float32":
        return node.builder.gather(x.view())
    reals = Value.allocate(x.shape, "float32")
    to_reals(node.builder, x, reals)
    return reals


def post_process(node: Node, operator: ops.DetectionPostProcess) -> None:
    encodings, scores, anchors = _reals(node, 0, 3), _reals(node, 1, 3), _reals(node, 2, 2)
    boxes, classes = anchors.shape[0], operator.num_classes
    require(
        encodings.shape[:2] == scores.shape[:2] == (1, boxes)
        and encodings.shape[2] >= anchors.shape[1] == 4
        and scores.shape[2] - classes in (0, 1),
        f"its inputs {encodings.shape}, {scores.shape} and {anchors.shape} do not fit {classes} classes",
    )
    overlap, per_class = operator.nms_iou_threshold, bool(operator.use_regular_nms)
    require(0 < overlap <= 1, f"its nms_iou_threshold is {overlap}")
    most, per_detection = operator.max_detections, operator.max_classes_per_detection
    of_a_class = operator.detections_per_class if per_class else most
    check_settings(num_classes=classes, max_detections=most)
    check_settings(max_classes_per_detection=per_detection, detections_per_class=of_a_class)
    outputs: dict[str, Any] = {
        f"output_{name}": node.result(("float32",), position)
        for position, name in enumerate(("boxes", "classes", "scores", "count"))
    }
    node.builder.emit(
        DetectionStep(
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
            detections_per_class=of_a_class,
            score_threshold=operator.nms_score_threshold,
            overlap_threshold=overlap,
            divisors=(operator.y_scale, operator.x_scale, operator.h_scale, operator.w_scale),
            per_class=per_class,
            **outputs,
        )
    )
