"""DETECTION_POST_PROCESS, whose outputs are defined only up to the number of detections."""

from types import SimpleNamespace

import numpy as np

from tests.support.graph_cases.draw import Draw
from tests.support.graphs import Sketch


def overlap(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def suppressed(boxes, candidates, threshold, limit):
    """Of (score, class, box index), the best that overlap no better one."""
    kept = []
    for candidate in sorted(candidates, reverse=True):
        if all(overlap(boxes[candidate[2]], boxes[other[2]]) <= threshold for other in kept):
            kept.append(candidate)
    return kept[:limit]


def detection_trial(seed):
    draw, count, classes, regular = Draw(seed), 24, 3, bool(seed % 2)
    most, per_class, iou, least = (
        draw.integer(3, 9),
        draw.integer(1, 3),
        draw.real(0.2, 0.6),
        draw.real(0.5, 0.95),
    )
    scale, anchors = draw.floats(4, 5, 10), draw.floats((count, 4), 0.2, 0.8)
    codes, scores = draw.floats((1, count, 4)), draw.floats((1, count, classes + draw.flag()), 0, 1)
    sketch = Sketch()
    outputs = [
        sketch.graph.add_tensor("float32", shape) for shape in [(1, most, 4), (1, most), (1, most), (1,)]
    ]
    sketch.graph.add_operation(
        "DETECTION_POST_PROCESS",
        [sketch.input(codes.shape), sketch.input(scores.shape), sketch.constant(anchors)],
        outputs,
        input_size=count,
        scale=scale,
        nms_iou_threshold=iou,
        nms_score_threshold=least,
        max_detections=most,
        detections_per_class=per_class,
        num_classes=classes,
        use_regular_nms=regular,
    )
    graph, feeds = sketch.finish(*outputs), [codes, scores]

    centres = codes[0, :, :2] / scale[:2] * anchors[:, 2:] + anchors[:, :2]
    halves = np.exp(codes[0, :, 2:] / scale[2:]) * anchors[:, 2:] / 2
    boxes, scores = np.hstack([centres - halves, centres + halves]), scores[0, :, -classes:]
    passing = [(score, c, i) for (i, c), score in np.ndenumerate(scores) if score >= least]
    if regular:
        by_class = [
            suppressed(boxes, [p for p in passing if p[1] == c], iou, per_class) for c in range(classes)
        ]
        expected = sorted((p for kept in by_class for p in kept), reverse=True)[:most]
    else:
        expected = suppressed(boxes, [p for p in passing if p[0] == scores[p[2]].max()], iou, most)

    def check(found):
        assert found[3] == [len(expected)]
        np.testing.assert_allclose(
            found[0][0, : len(expected)], [boxes[i] for _, _, i in expected], atol=1e-5
        )
        assert list(zip(found[2][0], found[1][0], strict=True))[: len(expected)] == [p[:2] for p in expected]

    return SimpleNamespace(graph=graph, feeds=feeds, check=check)
