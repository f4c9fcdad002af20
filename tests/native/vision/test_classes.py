"""A classifier's best classes."""

import math

import numpy as np
import pytest

from tensord import Classification, InvalidArgumentError, QuantParams, RunFailedError, UnsupportedModelError
from tests.support import heads
from tests.support.heads import LABELS, Model


def top_k(scores, k=5, blank=None, **keywords):
    outputs = {"y": np.array(scores)} if not isinstance(scores, dict) else scores
    model = Model(outputs, {"y": np.array(blank)} if blank else outputs, **keywords)
    return model.reader.top_k(model.run(outputs), k)


def test_scores_are_dequantized_and_ties_go_by_index():
    best = top_k([[0.25, 0.5, 0.25]], 2, quantization=QuantParams((1 / 256,), (-128,)), labels=LABELS)
    assert best == [Classification(1, "dog", 0.5), Classification(0, "cat", 0.25)]


def test_the_order_is_that_of_a_stable_sort():
    scores = np.random.default_rng(0).random((1, 1001)).round(2)
    assert [each.index for each in top_k(scores, 10**9)] == np.argsort(-scores[0], kind="stable").tolist()


def test_logits_become_probabilities():
    logits = np.log([1, 6, 3]).reshape(1, 3, 1, 1) + 500
    assert [each.score for each in top_k(logits)] == pytest.approx([0.6, 0.3, 0.1], abs=1e-4)
    assert top_k([[math.log(3)]])[0].score == pytest.approx(0.75)


def test_logits_stay_logits_when_they_happen_to_lie_from_0_to_1():
    assert top_k([[0.0, math.log(1.5)]], blank=[[-2.0, 3.0]])[0].score == pytest.approx(0.6)


@pytest.mark.parametrize(("score", "best"), [(0.9, "dog"), (0.1, "cat"), (-math.log(9), "cat")])
def test_a_lone_score_with_two_labels_is_that_of_the_second(score, best):
    first, second = top_k([[score]], labels=LABELS[:2])
    assert (first.label, first.score, second.score) == (best, pytest.approx(0.9), pytest.approx(0.1))


def test_labels_are_lined_up_around_a_background_class():
    names = [f"class {number}" for number in range(1000)]
    assert top_k(np.eye(1001)[8], labels=names)[0].label == "class 7"
    assert top_k(np.eye(1000)[7], labels=["background", *names])[0].label == "class 7"


@pytest.mark.parametrize(
    ("scores", "error"),
    [
        (heads.ssd(heads.SCENE), UnsupportedModelError),
        (np.zeros((2, 3)), UnsupportedModelError),
        ([2, 0, 1], UnsupportedModelError),
        ([0.1, np.nan, 0.3], RunFailedError),
        ([0.1, 0.2, 0.3, 0.4], InvalidArgumentError),
    ],
)
def test_refusals(scores, error):
    with pytest.raises(error):
        top_k(scores, labels=LABELS)
