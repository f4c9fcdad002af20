"""What the supervisor tells a camera process. Each command is answered by Done, unless it says otherwise."""

import msgspec

from tensord_daemon.cameras.plans import CameraPlan
from tensord_shm.protocol import control
from tensord_shm.protocol.framing import Message
from tensord_shm.protocol.status import Camera


class SetCameras(Message, frozen=True):
    """Run these and no others. Those whose plans are as before go on undisturbed."""

    plans: dict[str, CameraPlan]
    runtime_dir: bytes
    state_dir: bytes


class Connect(Message, frozen=True):
    """Brings the camera's end of the socket that a client has asked for."""

    number: int
    request: control.Subscribe | control.Feed


class Disconnect(Message, frozen=True):
    """The client has let go or has died, although a process that it forked may keep the socket open.

    Any FrameKept about it comes before the answer.
    """

    number: int


class Withhold(Message, frozen=True):
    """To this subscriber the camera has ended, for this reason. With None it goes on again."""

    number: int
    reason: control.Failure | None


class ReopenModel(Message, frozen=True):
    """A reload has brought a new version of this served model."""

    name: str


class Report(Message, frozen=True):
    """Answered by Reported."""


class Reported(Message, frozen=True):
    cameras: dict[str, Camera]


class FrameKept(Message, frozen=True):
    """From the camera process, unasked. Brings the memory of a frame that it has given up to whoever has it."""

    is_fed: bool
    """Whether the memory is that of a program's feed, and not the daemon's."""


Command = SetCameras | Connect | Disconnect | Withhold | ReopenModel | Report

COMMANDS = msgspec.json.Decoder(Command)
ANSWERS = msgspec.json.Decoder(control.Done | control.Failure | Reported | FrameKept)
