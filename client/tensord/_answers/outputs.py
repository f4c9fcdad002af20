"""What the decoders share: outputs that dequantize on demand, and checks against silent nonsense."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensord_shm.errors import InvalidArgumentError, RunFailedError, UnsupportedModelError
from tensord_shm.specs import PortSpec

Array = NDArray[Any]
Outputs = Sequence[tuple[PortSpec, Array]]
Size = tuple[int, int]
"""Width and height."""


class Output(NamedTuple):
    """Stored values keep the order of the real ones, so a decoder searches first and dequantizes the few."""

    name: str
    stored: Array
    step: float = 0
    """0 unless the output is quantized."""
    zero_point: int = 0

    @classmethod
    def of(cls, port: PortSpec, array: Array) -> Output:
        quantization = port.quantization
        if quantization is None or array.dtype.kind == "f":
            return cls(port.name, array)
        if len(quantization.scales) > 1:
            return cls(port.name, quantization.dequantize(array))
        return cls(port.name, array, quantization.scales[0], quantization.zero_points[0])

    def reals(self, stored: Array) -> Array:
        """What some of the stored values stand for."""
        values = stored.astype(np.float32)
        if not np.isfinite(values).all():
            raise RunFailedError(
                f"output {self.name!r} holds NaN or infinity, so this run has no answer; "
                f"check the input's mean and scale"
            )
        return (values - self.zero_point) * np.float32(self.step) if self.step else values

    def scores(self, stored: Array) -> Array:
        """Like `reals`, for values that must be probabilities."""
        if self.step > 0.25:
            raise UnsupportedModelError(
                f"output {self.name!r} is quantized in steps of {self.step:.3g}, too coarse for scores from "
                f"0 to 1, so it would find nothing; export it with normalised boxes or a float output"
            )
        scores = self.reals(stored)
        if not self.are_probabilities(scores):
            raise UnsupportedModelError(
                f"output {self.name!r} should hold scores from 0 to 1, but they run from {scores.min():.3g} "
                f"to {scores.max():.3g}; the model needs a decoder of its own, on the raw outputs"
            )
        return np.asarray(np.clip(scores, 0, 1))

    def are_probabilities(self, values: Array) -> bool:
        slack = min(self.step, 0.02) + 1e-3
        return not values.size or bool(values.min() >= -slack and values.max() <= 1 + slack)


class Candidates(NamedTuple):
    """What a decoder found at or above the threshold, in any order, overlaps included."""

    boxes: Array
    """Rows of (x0, y0, x1, y1) in the input's pixels."""
    scores: Array
    classes: Array
    class_count: int | None = None
    """Where the output's shape tells it."""
    background: bool = False
    """Whether class 0 stands for nothing, and so never occurs."""


def describe(outputs: Sequence[Output]) -> str:
    return ", ".join(f"{output.name!r} {output.stored.shape}" for output in outputs)


def fit_labels(labels: Sequence[str], class_count: int, *, background: bool = False) -> Sequence[str]:
    """Labels for exactly this many classes. Label files disagree on whether to list a background class."""
    if not labels or len(labels) == class_count:
        return labels
    if len(labels) == class_count + 1 and labels[0].strip("_").lower() == "background":
        return labels[1:]
    # TensorFlow's ImageNet models put a background class before the thousand.
    if len(labels) == class_count - 1 and (background or class_count == 1001):
        return ("background", *labels)
    raise InvalidArgumentError(
        f"the model has {class_count} classes, but there are {len(labels)} labels; "
        f"use the labels that it was trained with"
    )


def label_of(index: int, labels: Sequence[str]) -> str:
    return (labels[index] if index < len(labels) else "") or str(index)
