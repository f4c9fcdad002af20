"""What is said about a model, and what the daemon makes of it.

docs/reference/vision.md gives the order of precedence.
"""

import math
import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tensord_shm.errors import InvalidArgumentError
from tensord_shm.labels import Labels
from tensord_shm.specs import ChannelOrder, Decoder, Fit, Metadata, PortSpec, Shape, Task

SIDECAR = "metadata.yaml"
MAX_SIDECAR_BYTES = 256 << 10

PerChannel = Annotated[tuple[float, ...], Meta(min_length=1, max_length=64)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]


class LabelFile(msgspec.Struct, frozen=True):
    """For a client that leaves parsing to the daemon."""

    name: str
    text: str


class Statement(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a caller, the configuration or a file says about a model. None says nothing."""

    labels: Labels | None = None
    label_file: LabelFile | None = None
    mean: PerChannel | None = None
    scale: PerChannel | None = None
    channel_order: ChannelOrder | None = None
    fit: Fit | None = None
    pad: Annotated[int, Meta(ge=0, le=255)] | None = None
    decoder: Decoder | Literal["rotated"] | None = None
    sidecar: Annotated[str, Meta(max_length=MAX_SIDECAR_BYTES)] | None = None
    """The text of a metadata.yaml beside the model's file."""

    # Only files say these.
    task: Task | None = None
    class_count: Count | None = None
    keypoint_shape: tuple[Count, Literal[2, 3]] | None = None
    """How many keypoints an object has, and how many numbers each takes."""
    keypoint_names: tuple[str, ...] | None = None
    size: tuple[Count, Count] | None = None
    """The width and height that the model was made for."""

    def __post_init__(self) -> None:
        for name, values in (("mean", self.mean), ("scale", self.scale)):
            if not all(map(math.isfinite, values or ())):
                raise InvalidArgumentError(f"{name} must be finite numbers, not {values}")
        if self.labels and not (self.labels.readings and all(self.labels.readings)):
            raise InvalidArgumentError("a list of labels must not be empty")

    @classmethod
    def of(cls, metadata: Metadata) -> "Statement":
        return cls(
            labels=Labels(source="the model", readings=(metadata.labels,)) if metadata.labels else None,
            mean=metadata.mean or None,
            scale=metadata.scale or None,
            channel_order=metadata.channel_order,
            fit=metadata.fit,
            pad=metadata.pad,
            decoder=metadata.decoder,
            task=metadata.task,
            keypoint_names=metadata.keypoint_names or None,
        )

    def checked(self) -> "Statement":
        """Raises msgspec's ValidationError unless every field has its type and range, as on the wire."""
        return msgspec.convert(msgspec.to_builtins(self), Statement)

    def said(self) -> dict[str, object]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def over(self, weaker: "Statement") -> "Statement":
        if self.labels or self.label_file:
            weaker = msgspec.structs.replace(weaker, labels=None, label_file=None)
        return msgspec.structs.replace(weaker, **self.said())


class OutputFacts(msgspec.Struct, frozen=True):
    """An output in one of its shapes, and what the model's graph tells of it, as `vision_tensor` has that."""

    port: PortSpec
    shape: Shape
    logits: bool | None = None
    hidden_step: float = 0
    varies: bool = False


class Head(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the first signature's outputs are read. Most of it is `vision_head`, which explains the fields.

    None is a question that neither the file nor a blank picture answered.
    """

    decoder: str = ""
    task: str = ""
    class_count: int = 0
    keypoint_count: int = 0
    keypoint_fields: int = 0
    score_step: float = 0
    logits: bool | None = None
    background: bool | None = None
    in_pixels: bool | None = None
    keypoints_in_pixels: bool | None = None
    swapped: bool | None = None
    decoded: bool | None = None

    size_input: int | None = None
    """The index of an input that takes the picture's width and height."""
    refusal: str = ""
    """Why the outputs cannot be read as objects, if they cannot."""
    label_fault: str = ""
    """Why the labels do not fit the classes, if they do not."""


class Settled(msgspec.Struct, frozen=True, kw_only=True):
    """All that a handle of a model goes by."""

    metadata: Metadata = Metadata()
    origins: dict[str, str] = {}
    """Where each field of the metadata came from, for people to read."""
    head: Head = Head()
    statement: Statement = Statement()
    """What was said from outside the model's file. Saying it again gives the same metadata."""
    warnings: tuple[str, ...] = ()

    def means_the_same(self, other: "Settled") -> bool:
        """Whether a client that goes by this feeds and reads the other's model rightly."""
        head = msgspec.structs.replace(other.head, score_step=self.head.score_step)
        return (self.metadata, self.head) == (other.metadata, head)


def read_sidecar(model: str | os.PathLike[str]) -> str | None:
    """A file of this name may belong to anything, so one that cannot be read is not the model's."""
    path = Path(model).parent / SIDECAR
    try:
        if path.is_file() and path.stat().st_size <= MAX_SIDECAR_BYTES:
            return path.read_text("utf-8-sig")
    except (OSError, ValueError):
        pass
    return None
