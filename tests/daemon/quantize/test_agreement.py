"""How two models' answers are compared."""

from types import SimpleNamespace

import numpy as np
import pytest

from tensord._answers import Classification, Detection, RunArrays
from tensord_daemon.quantize.agreement import Answer, tally_for
from tensord_shm.protocol.metadata import Head
from tensord_shm.specs import Metadata

READER = SimpleNamespace(
    detections=lambda run, selection: [each for each in run.arrays if each.score >= selection.threshold],
    top_k=lambda run, k: [Classification(index, "", score) for index, score in run.arrays],
    class_map=lambda run: np.array(run.arrays),
)


def agreement(task, *pairs, decoder=None):
    tally = tally_for(Metadata(task=task, decoder=decoder), Head(), 0.5)
    for pair in pairs:
        tally.add(*(Answer(READER, RunArrays(each, None)) for each in pair))
    return tally.result()


def thing(score=0.9, index=0, x=0, **more):
    return Detection(index, "", score, (x, 0, x + 30, 40), **more)


@pytest.mark.parametrize(
    ("before", "after", "counts"),
    [
        ([thing()], [thing(x=3)], (1, 0, 0)),
        ([thing()], [thing(x=20)], (0, 1, 1)),
        ([thing()], [thing(index=1)], (0, 1, 1)),
        ([thing(), thing(x=5)], [thing()], (1, 1, 0)),
        ([thing(0.51)], [thing(0.45)], (1, 0, 0)),
        ([thing(0.51)], [thing(0.3)], (0, 1, 0)),
        ([thing(0.45)], [thing(0.55)], (0, 0, 0)),
        ([thing(0.3)], [thing(0.55)], (0, 0, 1)),
        ([], [thing()], (0, 0, 1)),
    ],
)
def test_objects_are_kept_lost_or_invented(before, after, counts):
    result = agreement("detect", (before, after))
    assert (result.kept, result.lost, result.invented) == counts


def test_an_invented_object_counts_as_much_as_a_lost_one():
    assert agreement(
        "detect", ([thing()], [thing(), thing(x=100)]), ([thing()], [])
    ).agreement == pytest.approx(1 / 3)


def test_only_visible_keypoints_count_and_a_wrong_pose_is_a_lost_object():
    before = [thing(keypoints=((10, 10, 0.9), (0, 0, 0.1)))]
    near = agreement("pose", (before, [thing(keypoints=((10, 12, 0.9), (99, 99, 0.1)))]))
    assert (near.kept, near.keypoint_error) == (1, pytest.approx(2 / 50))
    assert agreement("pose", (before, [thing(keypoints=((10, 20, 0.9), (0, 0, 0.1)))])).lost == 1


def test_masks_are_compared_where_they_lie_in_the_picture():
    whole, strip = np.ones((40, 30), bool), np.tile(np.arange(30) < 5, (40, 1))
    assert agreement(
        "segment", ([thing(mask=whole)], [thing(x=3, mask=whole)])
    ).mask_overlap == pytest.approx(27 / 33)
    assert agreement("segment", ([thing(mask=whole)], [thing(mask=strip)])).lost == 1


def test_a_classifier_agrees_by_its_best_class_and_a_lone_score_by_its_side():
    assert (
        agreement(
            "classify", ([(1, 0.6), (2, 0.4)], [(2, 0.6), (1, 0.4)]), ([(1, 0.6), (2, 0.4)],) * 2
        ).agreement
        == 0.5
    )
    assert agreement("classify", ([(0, 0.9)], [(0, 0.1)]), ([(0, 0.9)], [(0, 0.7)])).agreement == 0.5


def test_the_background_of_a_class_map_earns_no_agreement():
    assert agreement("segment", ([0] * 98 + [1, 1], [0] * 99 + [1]), decoder="class_map").agreement == 0.5


def test_the_worst_output_gives_the_cosine_similarity():
    same, right, diagonal = np.array([500.0]), np.array([1.0, 0]), np.array([1.0, 1])
    assert agreement(None, ([same, right], [same, diagonal])).agreement == pytest.approx(0.5**0.5)
    assert agreement(None, ([right], [right * np.nan])).agreement == 0
