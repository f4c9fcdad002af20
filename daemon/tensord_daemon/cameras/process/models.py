"""A camera's served models, and the names of their classes."""

from collections.abc import Iterable, Sequence

import numpy as np

import tensord
from tensord._answers.heads import check_frame_is_enough
from tensord._model import meaning_of
from tensord_daemon.config import CameraTable
from tensord_shm.errors import ConfigError, InvalidArgumentError, UnsupportedModelError
from tensord_shm.protocol import cameras
from tensord_shm.protocol.frames import Box
from tensord_shm.protocol.metadata import Head
from tensord_shm.text import choices

TOP_CLASSES = 5


class CameraModel:
    def __init__(self, runtime: tensord.Runtime, name: str, settings: CameraTable) -> None:
        with runtime.open(name) as model:
            self.name = name
            self.metadata = model.metadata
            self._chosen = tuple(settings.classes or ())
            self._executor = model.create_executor(priority=settings.priority, burst=True)
            try:
                self._check_suits_a_camera(runtime, meaning_of(model).head)
            except (InvalidArgumentError, UnsupportedModelError) as error:
                raise ConfigError(f"the model of [models.{name}] cannot serve it: {error}") from None

    @property
    def is_classifier(self) -> bool:
        return self.metadata.task == "classify"

    @property
    def chosen_classes(self) -> tuple[str, ...]:
        """Those of the camera's key `classes`, as the model spells them."""
        chosen = {name.casefold() for name in self._chosen}
        labels = self.metadata.labels or self._chosen
        return tuple(dict.fromkeys(label for label in labels if label.casefold() in chosen))

    @property
    def is_segmenter(self) -> bool:
        """A semantic one, which gives a class for each pixel and finds no objects."""
        return self.metadata.decoder == "class_map"

    @property
    def is_detector(self) -> bool:
        return not (self.is_classifier or self.is_segmenter)

    def classes_by_area(self, runs: cameras.ClassMap) -> list[tensord.Classification]:
        """The largest first. A score is the class's share of what the model saw."""
        ends = np.cumsum(runs.lengths)
        rows = (ends - 1) // (ends[-1] // len(runs.repeats))
        indices, places = np.unique(runs.classes, return_inverse=True)
        areas = np.bincount(places, np.take(runs.repeats, rows) * runs.lengths)[indices >= 0]
        names = dict(enumerate(self.metadata.labels))
        classes = [
            tensord.Classification(index, names.get(index) or str(index), share)
            for index, share in zip(
                indices[indices >= 0].tolist(), (areas / areas.sum()).tolist(), strict=True
            )
        ]
        return sorted(classes, key=lambda each: -each.score)

    def run(self, frame: tensord.Frame, crop: Box | None) -> tensord.Executor:
        """The executor, to read the answers from."""
        self._executor.set_input_frame(frame, crop=crop)
        self._executor.run()
        return self._executor

    def check_classes(self, key: str, names: Iterable[str]) -> None:
        """Names are matched whatever their letter case. Without labels, a class's name is its index."""
        labels: Sequence[str] = [label for label in self.metadata.labels if label]
        known = {label.casefold() for label in labels}
        for name in names:
            if not labels and not name.isdecimal():
                raise ConfigError(
                    f"{key}: the model {self.name!r} has no names for its classes, so none is {name!r}; "
                    f"give it labels under [models.{self.name}]"
                )
            if labels and name.casefold() not in known:
                raise ConfigError(
                    f"{key}: the model {self.name!r} has no class {name!r}; {choices(name, labels)}"
                )

    def close(self) -> None:
        self._executor.close()

    def _check_suits_a_camera(self, runtime: tensord.Runtime, head: Head) -> None:
        """Find now what would make every picture fail."""
        check_frame_is_enough(head, self._executor.inputs)
        with runtime.allocate_frame(64, 64, "gray") as frame:
            self._executor.set_input_frame(frame)
        if fault := head.label_fault or (head.refusal if self.is_detector else ""):
            raise UnsupportedModelError(fault)
