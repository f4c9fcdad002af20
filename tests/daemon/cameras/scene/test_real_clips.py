"""Crossings in real clips, from real detectors, against supervision's ByteTrack and LineZone."""

import itertools
from collections import Counter

import numpy as np
import pytest

from tensord_daemon.cameras.scene.scene import Scene
from tests.support import needs

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:The `ByteTrack`"),
]

SIZE = (768, 432)
VEHICLES = {"car", "bus", "truck", "cell phone"}  # From above, COCO's detectors take a car for any of these.


def detect(runtime, model, clip, labels):
    """The time and the detections of each picture."""
    av = pytest.importorskip("av")
    executor = runtime.compile(needs.corpus(f"detectors/{model}")).create_executor()
    frame = runtime.allocate_frame(*SIZE, "rgb")
    results = []
    with av.open(needs.corpus(f"video/{clip}")) as video:
        for picture in video.decode(video=0):
            frame.array[...] = picture.to_ndarray(format="rgb24")
            executor.set_input_frame(frame)
            executor.run()
            found = executor.detections(threshold=0.2)
            results.append((picture.time, [one for one in found if not labels or one.label in labels]))
    return results


def our_crossings(results, line):
    scene, counts = Scene(itertools.count(1), {}, {"line": line}), Counter()
    for time, detections in [*results, *((results[-1][0] + pause, []) for pause in (1, 2, 3, 4))]:
        found, faint = ([one for one in detections if (one.score >= 0.5) == clear] for clear in (True, False))
        counts.update(change.direction for change in scene.update(found, faint, time, SIZE)[1])
    return counts["right"] + counts["up"], counts["left"] + counts["down"]


def supervisions_crossings(results, line):
    supervision = pytest.importorskip("supervision")
    tracker = supervision.ByteTrack(frame_rate=10)
    ends = [supervision.Point(x * SIZE[0], y * SIZE[1]) for x, y in line]
    zone = supervision.LineZone(*ends, triggering_anchors=[supervision.Position.CENTER])
    for _, found in results:
        detections = supervision.Detections(
            np.array([one.box for one in found], float).reshape(-1, 4),
            confidence=np.array([one.score for one in found]),
            class_id=np.zeros(len(found), int),
        )
        zone.trigger(tracker.update_with_detections(detections.with_nms(0.7)))
    return zone.in_count, zone.out_count


@pytest.mark.parametrize(
    ("model", "clip", "labels", "line", "crossings", "at_the_edge"),
    [
        (
            "yolo11n_person_256_int8.tflite",
            "one-by-one-person-detection.mp4",
            None,
            ((0.75, 0), (0.75, 1)),
            (6, 0),
            # Five come in at the bottom just left of the first line, and all six leave just past the second.
            {((0.45, 0), (0.45, 1)): (5, 0), ((0.8, 0), (1, 0.9)): (6, 0)},
        ),
        (
            "yolov8n_416_int8.tflite",
            "car-detection.mp4",
            VEHICLES,
            ((0, 0.5), (1, 0.5)),
            (2, 2),
            {((0.1, 1), (0.8, 0.7)): (2, 2)},
        ),
    ],
    ids=["people", "cars"],
)
def test_crossings_are_the_same_at_two_results_a_second_as_at_the_clips_own_rate(
    runtime, model, clip, labels, line, crossings, at_the_edge
):
    results = detect(runtime, model, clip, labels)
    assert our_crossings(results, line) == supervisions_crossings(results, line) == crossings
    step = round(0.5 / (results[1][0] - results[0][0]))
    # These lie where objects come into view, and ByteTrack has no track of them yet.
    near_the_edge = [((0, y), (1, y)) for y in (0.7, 0.8, 0.9)]
    for each, expected in (dict.fromkeys([line, *near_the_edge], crossings) | at_the_edge).items():
        counts = [our_crossings(results[first::step], each) for first in range(step)]
        assert [our_crossings(results, each), *counts] == [expected] * (step + 1)
