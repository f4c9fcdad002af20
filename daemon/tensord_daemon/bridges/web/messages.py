"""What the bridge and the page say to each other. Both come in one package, so this is no public format."""

import struct
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

import tensord
from tensord._cameras.records import runs_of_mask

Box = tuple[int, int, int, int]


class Found(msgspec.Struct, omit_defaults=True):
    """An object, or the part of a picture that a semantic segmenter gives to one class."""

    index: int
    label: str
    score: float
    """For such a part, its share of the picture."""
    box: Box
    keypoints: tuple[tuple[float, float, float], ...] = ()
    mask: tuple[int, ...] | None = None
    """The box's pixels row by row, as the lengths of the runs outside and inside in turn."""
    track: int | None = None
    zones: tuple[str, ...] = ()
    classes: tuple[tensord.Classification, ...] = ()

    @classmethod
    def of(cls, found: tensord.Detection, *, with_mask: bool = True) -> "Found":
        mask = runs_of_mask(found.mask) if with_mask and found.mask is not None else None
        return cls(
            *(found.index, found.label, found.score, found.box, found.keypoints, mask),
            *(found.track, found.zones, found.classes[:1]),
        )

    @classmethod
    def of_segment(cls, part: tensord.Classification, class_map: NDArray[np.int32]) -> "Found":
        height, width = class_map.shape
        mask = runs_of_mask(class_map == part.index)
        return cls(part.index, part.label, part.score, (0, 0, width, height), mask=mask)


class PagePicture(msgspec.Struct, kw_only=True):
    """What is known of one picture. It travels in one message with the JPEG, so the two are always in step."""

    width: int
    height: int
    """The pixels that boxes count. The JPEG may be smaller."""
    camera: str | None = None
    objects: list[Found] = []
    classes: list[tensord.Classification] = []
    segments: list[Found] = []
    keypoint_names: tuple[str, ...] = ()
    milliseconds: float | None = None
    """That the run of a photo took."""

    def with_jpeg(self, jpeg: bytes) -> bytes:
        header = msgspec.json.encode(self)
        return struct.pack("<I", len(header)) + header + jpeg


class LoadSample(msgspec.Struct):
    """A point of the plots."""

    time: float
    """By `time.monotonic`."""
    busy: dict[str, float]
    """By device."""
    rates: dict[str, float]
    """By model."""


class History(msgspec.Struct, tag="history"):
    samples: list[LoadSample]


class Overview(msgspec.Struct, tag="overview", kw_only=True):
    machine: str
    error: str = ""
    """Why there is no status."""
    status: tensord.Status | None = None
    sample: LoadSample | None = None


class PageEvent(msgspec.Struct, kw_only=True):
    """An event without its snapshot, which the page asks for by the number."""

    number: int
    kind: str
    camera: str
    time: float
    name: str | None
    direction: str | None
    found: Found | None
    has_snapshot: bool


class Events(msgspec.Struct, tag="events"):
    added: list[PageEvent]
    kept: list[int]
    """The numbers of all that the bridge still has."""


class Watch(msgspec.Struct, tag="watch"):
    """From the page: the cameras that are in sight."""

    cameras: Annotated[frozenset[str], msgspec.Meta(max_length=1024)]


class Shown(msgspec.Struct, tag="shown"):
    """From the page: it is done with one picture of this camera."""

    camera: str
