"""The best classes of a classifier."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

import msgspec
import numpy as np

from tensord._answers.outputs import Array, Output, Outputs, describe, fit_labels, label_of
from tensord_shm.errors import InvalidArgumentError, UnsupportedModelError


class Classification(msgspec.Struct, frozen=True):
    """A class, with its score from 0 to 1. Without a label for it, `label` is the index as text."""

    index: int
    label: str
    score: float


def _is_classifier(outputs: Outputs) -> bool:
    """Whether the outputs are one row of class scores."""
    if len(outputs) != 1:
        return False
    port, array = outputs[0]
    holds_scores = array.dtype.kind == "f" or port.quantization is not None
    return holds_scores and 0 < array.size == max(array.shape, default=1)


def top_k(outputs: Outputs, k: int, labels: Sequence[str]) -> list[Classification]:
    """The k best classes, best first. Values outside 0 to 1 are taken for logits."""
    if not isinstance(k, Integral) or k < 1:
        raise InvalidArgumentError(f"k must be a whole number from 1 up, not {k!r}")
    tensors = [Output.of(port, array) for port, array in outputs]
    if not _is_classifier(outputs):
        raise UnsupportedModelError(
            f"top_k needs one output with a score for each class, but the model gives {describe(tensors)}; "
            f"use detections for a detector, or read the outputs directly"
        )
    (output,) = tensors
    values = output.reals(output.stored.reshape(-1))
    labels = fit_labels(labels, values.size)
    scores = np.clip(values, 0, 1) if output.are_probabilities(values) else _from_logits(values)
    best = np.argsort(-values, kind="stable")[:k].tolist()
    return [Classification(index, label_of(index, labels), float(scores[index])) for index in best]


def _from_logits(logits: Array) -> Array:
    # A lone logit is that of "yes" against a "no" at zero.
    contenders = np.append(logits, 0) if logits.size == 1 else logits
    weights = np.exp(contenders.astype(np.float64) - contenders.max())
    return np.asarray(weights / weights.sum())[: logits.size]
