"""Reading a run's outputs as classes or boxes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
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
        return _answers.top_k(evidence.outputs, k, evidence.labels if labels is None else labels)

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
        labels = known if labels is None else labels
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
