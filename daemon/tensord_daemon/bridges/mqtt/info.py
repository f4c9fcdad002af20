"""What a camera has on the broker. It is retained there, so a later bridge can remove what an earlier one left."""

from itertools import product
from typing import Literal

import msgspec

Counted = tuple[str | None, str | None]
"""A zone, or None for the whole picture; and a class, or None for all."""


class CameraInfo(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    camera: str
    model: str = ""
    task: str = ""
    """As in `tensord.Camera`, but "classify" for a semantic segmenter too: it has classes, and no objects."""
    classes: tuple[str, ...] = ()
    """Those that are counted: the ones that the configuration names, or else all that were ever seen."""
    zones: tuple[str, ...] = ()
    lines: dict[str, tuple[str, ...]] = {}
    """With the two directions of each."""
    snapshots: bool = False
    discovery_prefix: str | None = None

    @property
    def is_classifier(self) -> bool:
        return self.task == "classify"

    @property
    def is_detector(self) -> bool:
        return bool(self.task) and not self.is_classifier

    @property
    def has_snapshot(self) -> bool:
        return self.is_detector and self.snapshots

    @property
    def entered(self) -> list[tuple[str, str | None]]:
        """Each zone and class, or None for all, that has a total of entries."""
        return list(product(self.zones, (None, *self.classes))) if self.is_detector else []

    @property
    def crossed(self) -> list[tuple[str, str, str | None]]:
        """Each line, direction and class, or None for all, that has a total of crossings."""
        labels = (None, *self.classes) if self.is_detector else ()
        return [(line, way, label) for line, ways in self.lines.items() for way in ways for label in labels]

    @property
    def counted(self) -> list[Counted]:
        return list(product((None, *self.zones), (None, *self.classes))) if self.is_detector else []
