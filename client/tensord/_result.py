"""Reading a run's outputs as classes, objects or a class map."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensord._answers import DECODERS, BoxFilter, Classification, Detection, ImageLayout, Placement, RunArrays
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.control import Compiled
from tensord_shm.protocol.frames import check_choice
from tensord_shm.protocol.metadata import Head
from tensord_shm.specs import PortSpec, Shape

if TYPE_CHECKING:
    from tensord._answers.reader import AnswerReader


class Meaning:
    """What the outputs of one of a model's signatures mean. The vision library is loaded once somebody asks."""

    def __init__(self, compiled: Compiled, signature: int) -> None:
        self._ports = compiled.signatures[signature].outputs
        self._labels = compiled.metadata.labels
        self.origins = compiled.origins
        self.head = compiled.head if signature == 0 else Head()

    @functools.cached_property
    def reader(self) -> AnswerReader:
        from tensord._answers.reader import AnswerReader

        return AnswerReader(self._ports, self.head, self._labels)


class RunOutputs(NamedTuple):
    outputs: Sequence[NDArray[Any]]
    meaning: Meaning
    image: tuple[PortSpec, Shape] | None
    """The input that held the picture."""
    placement: Placement | None


class Answers(ABC):
    @abstractmethod
    def _evidence(self) -> RunOutputs: ...

    def top_k(self, k: int = 5, *, labels: Sequence[str] | None = None) -> list[Classification]:
        """A classifier's best classes, best first. `labels` replace those of the model's metadata."""
        count = checked_count(k)
        reader, run = self._reading(None, labels)
        return reader.top_k(run, count)

    def detections(
        self,
        *,
        threshold: float = 0.5,
        iou: float = 0.45,
        decoder: str | None = None,
        labels: Sequence[str] | None = None,
    ) -> list[Detection]:
        """A detector's objects, best first: in the frame's pixels, or the input's if it was filled with an array."""
        selection = BoxFilter(checked_fraction("threshold", threshold), checked_fraction("iou", iou))
        reader, run = self._reading(decoder, labels)
        return reader.detections(run, selection)

    def class_map(self) -> NDArray[np.int32]:
        """A semantic segmenter's class for each pixel of the frame, and -1 where the model did not look."""
        reader, run = self._reading(None, None)
        return reader.class_map(run)

    def _reading(self, decoder: str | None, labels: Sequence[str] | None) -> tuple[AnswerReader, RunArrays]:
        outputs, meaning, image, placement = self._evidence()
        run = RunArrays(outputs, image and _image_of(*image), placement)
        if decoder is None and labels is None:
            return meaning.reader, run
        if decoder is not None:
            check_choice("decoder", decoder, DECODERS)
        return meaning.reader.overruled(run, decoder, None if labels is None else _names(labels)), run


@functools.lru_cache(maxsize=64)
def _image_of(port: PortSpec, shape: Shape) -> ImageLayout | None:
    from tensord._answers.fitting import image_of

    return image_of(port, shape)


def checked_count(k: int) -> int:
    if not isinstance(k, Integral) or k < 1:
        raise InvalidArgumentError(f"k must be a whole number from 1 up, not {k!r}")
    return int(k)


def checked_fraction(name: str, value: float) -> float:
    if not (isinstance(value, float | Real) and 0 <= value <= 1):
        raise InvalidArgumentError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def _names(labels: Sequence[str]) -> tuple[str, ...]:
    """A file's name is a sequence of strings too, and would label each class with one of its letters."""
    if isinstance(labels, Iterable) and not isinstance(labels, str):
        names = tuple(labels)
        if all(isinstance(name, str) for name in names):
            return names
    raise InvalidArgumentError(
        f"labels must be a list of the classes' names, not {labels!r:.80}; give a file to compile(labels=...)"
    )
