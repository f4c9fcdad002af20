"""Reading a run's outputs as classes or boxes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensord import _answers
from tensord._answers import Classification, Detection
from tensord._preprocess import Placement, image_shape
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.specs import PortSpec, Shape


class Evidence(NamedTuple):
    outputs: list[tuple[PortSpec, NDArray[Any]]]
    labels: tuple[str, ...]
    image: tuple[PortSpec, Shape] | None
    """The input that held the picture."""
    placement: Placement | None


class Answers(ABC):
    @abstractmethod
    def _evidence(self) -> Evidence: ...

    def top_k(self, k: int = 5, *, labels: Sequence[str] | None = None) -> list[Classification]:
        """A classifier's best classes, best first. `labels` replace those of the model's metadata."""
        evidence = self._evidence()
        return _answers.top_k(evidence.outputs, k, evidence.labels if labels is None else _names(labels))

    def detections(
        self,
        *,
        threshold: float = 0.5,
        iou: float = 0.45,
        decoder: str | None = None,
        labels: Sequence[str] | None = None,
    ) -> list[Detection]:
        """A detector's boxes, best first: in the frame's pixels, or the input's if it was filled with an array."""
        outputs, known, image, placement = self._evidence()
        labels = known if labels is None else _names(labels)
        if image is None:
            raise InvalidArgumentError("the model has no input, so it is no detector")
        size = image_shape(*image)
        return _answers.detections(
            outputs,
            (size.width, size.height),
            labels,
            placement,
            threshold=threshold,
            iou=iou,
            decoder=decoder,
        )


def _names(labels: Sequence[str]) -> tuple[str, ...]:
    """A file's name is a sequence of strings too, and would label each class with one of its letters."""
    if isinstance(labels, Iterable) and not isinstance(labels, str):
        names = tuple(labels)
        if all(isinstance(name, str) for name in names):
            return names
    raise InvalidArgumentError(
        f"labels must be a list of the classes' names, such as the lines of a label file, not {labels!r:.80}"
    )
