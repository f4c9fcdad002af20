"""The messages between a camera and a program that subscribes to it or feeds it.

docs/reference/protocol.md describes them.

They are framed as on the control socket. A message with an id is held by its receiver until that answers it, and
the sender bounds how many are held. So a receiver that is slow, stopped or dead never holds up a sender.
"""

from typing import Annotated, Literal

import msgspec

from tensord_shm.protocol.control import Done, Failure, Size
from tensord_shm.protocol.frames import Box, FrameLayout
from tensord_shm.protocol.framing import Message
from tensord_shm.protocol.status import CameraState

MAX_WAITING_EVENTS = 1000
MAX_WAITING_JPEG_BYTES = 32 << 20
"""Beyond either of these, a listener misses the oldest events."""

EventKind = Literal["appeared", "vanished", "entered", "exited", "crossed"]
Direction = Literal["left", "right", "up", "down"]


class ScoredClass(msgspec.Struct, frozen=True):
    index: int
    label: str
    score: float


class FoundObject(msgspec.Struct, frozen=True, omit_defaults=True):
    index: int
    label: str
    score: float
    box: Box
    track: int
    zones: tuple[str, ...] = ()
    classes: tuple[ScoredClass, ...] = ()
    keypoints: tuple[tuple[float, float, float], ...] = ()
    mask: tuple[int, ...] = ()
    """The box's pixels, row after row, as the lengths of runs: outside the object, inside, outside, and so on."""


class ClassMap(msgspec.Struct, frozen=True):
    """A class for each pixel, row after row, as runs. No run goes on into the next row."""

    classes: tuple[int, ...]
    lengths: tuple[int, ...]
    repeats: tuple[int, ...]
    """For each of those rows, how many of the picture's it stands for."""


class State(Message, frozen=True):
    """Comes first, and again with each change."""

    state: CameraState
    time: float
    error: Failure | None = None
    events: int = 0
    """How many the camera has had since it was started."""


class Missed(Message, frozen=True):
    """So many results or events were left out before the next one."""

    count: int


class Result(Message, frozen=True, kw_only=True):
    """Brings the frame's memory, if the subscriber asked for frames. Answered by Done."""

    sequence: int
    time: float
    """When the picture was captured, in seconds since 1970."""
    captured: float
    """The same moment on the monotonic clock."""
    layout: FrameLayout
    still: bool = False
    """Nothing has moved, so the model was not run, and the answers are those of the result before."""
    detections: tuple[FoundObject, ...] | None = None
    """None unless the model is a detector."""
    classes: tuple[ScoredClass, ...] | None = None
    """A classifier's, or a semantic segmenter's with their shares of the picture. Otherwise None."""
    class_map: ClassMap | None = None
    """None unless the model is a semantic segmenter."""


class Event(Message, frozen=True):
    """Brings an immutable file: the JPEG of the picture that the detection is of. Answered by Done."""

    kind: EventKind
    time: float
    detection: FoundObject
    name: str | None = None
    direction: Direction | None = None


class Picture(Message, frozen=True):
    """From a feed. Brings the frame's memory, and is answered by Done or Kept."""

    sequence: Size
    captured: Annotated[float, msgspec.Meta(gt=-(2**40), lt=2**40)]
    layout: FrameLayout


class Kept(Message, frozen=True):
    """The camera has finished with the memory, but a subscriber has not. It must never be written again."""


TO_SUBSCRIBER = msgspec.json.Decoder(State | Missed | Result | Event)
FROM_SUBSCRIBER = msgspec.json.Decoder(Done)
TO_FEED = msgspec.json.Decoder(Done | Kept | Failure)
FROM_FEED = msgspec.json.Decoder(Picture)
