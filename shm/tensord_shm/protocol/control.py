"""The messages of the control socket. docs/reference/protocol.md describes them for other languages.

A connection's requests are served in order. A client numbers its own handles, so they mean nothing on
another connection, and they can stay the same when it registers everything again after a restart.
"""

import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from tensord_shm.errors import Error, ProtocolError, error_from_code
from tensord_shm.model_files import Part
from tensord_shm.protocol.framing import Message
from tensord_shm.protocol.metadata import Head, Statement
from tensord_shm.protocol.status import Camera, Device, Status
from tensord_shm.specs import MAX_PORTS, MAX_RANK, Cost, Metadata, ModelConfig, Priority, Signature

SOCKET_NAME = "control.sock"
SYSTEM_RUNTIME_DIR = Path("/run/tensord")
KEEPALIVE_SECONDS = 0.25
MAX_HOLDS = 6
"""The most results, or events, that a camera lets one subscriber hold."""

Handle = Annotated[int, msgspec.Meta(ge=1, lt=2**32)]
Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Name = Annotated[str, msgspec.Meta(max_length=1024)]
_Shape = Annotated[
    tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**31)], ...], msgspec.Meta(max_length=MAX_RANK)
]
Shapes = Annotated[tuple[_Shape, ...], msgspec.Meta(max_length=MAX_PORTS)]


def runtime_dirs(given: str | os.PathLike[str] | None) -> list[Path]:
    """Where a daemon may be, in order. A place that was named is never swapped for another."""
    if named := given or os.environ.get("TENSORD_RUNTIME_DIR"):
        return [Path(os.fsdecode(named)).absolute()]
    session = os.environ.get("XDG_RUNTIME_DIR")
    return [Path(session, "tensord"), SYSTEM_RUNTIME_DIR] if session else [SYSTEM_RUNTIME_DIR]


class Hello(Message, frozen=True):
    """Must come first. Answered by Welcome."""

    name: Name = ""
    """What status calls this client."""


class ListDevices(Message, frozen=True):
    """Answered by Devices."""

    driver: Name | None = None
    """Only its devices, which spares the time that it takes to load every other runtime."""


class GetStatus(Message, frozen=True):
    """Answered by StatusReport."""


class Allocate(Message, frozen=True):
    """Answered by Done, with the memory's descriptor."""

    memory: Handle
    nbytes: Size


class ImportMemory(Message, frozen=True):
    """Brings a descriptor. Answered by Done."""

    memory: Handle
    nbytes: Size
    offset: Size = 0


class Compile(Message, frozen=True):
    """Brings an immutable file of parts. Answered by Compiled, with the daemon's copy, or by NeedFiles."""

    model: Handle
    parts: tuple[Part, ...]
    config: ModelConfig = ModelConfig()
    statement: Statement = Statement()


class Open(Message, frozen=True):
    """Answered by Compiled, without a descriptor."""

    model: Handle
    name: Name
    statement: Statement = Statement()


class ImportModel(Message, frozen=True):
    """Brings an immutable file that Export made. Answered as Compile is."""

    model: Handle
    device: Name | None = None


class Export(Message, frozen=True):
    """Answered by Done, with the blob's descriptor."""

    model: Handle


class Lower(Message, frozen=True):
    """Brings an immutable serialised graph. Answered by Done, with the descriptor of a TFLite file."""


class ListOperations(Message, frozen=True):
    """Brings an immutable model or graph, as Compile does. Answered by Operations or NeedFiles."""

    parts: tuple[Part, ...]
    device: Name


class Measure(Message, frozen=True):
    """Answered by Measured."""

    model: Handle
    signature: Size
    shapes: Shapes


class CreateExecutor(Message, frozen=True):
    """Answered by Attached, with the worker's lifeline and, for a burst, the executor's own socket."""

    executor: Handle
    model: Handle
    signature: Size = 0
    state: Size = 0
    """This connection's executors of one model share their state if they give the same number, other than 0."""
    reset_state: bool = False
    """Put that state back to how it began."""
    priority: Priority = "medium"
    burst: bool = False
    caller: Name = ""
    """For a process that passes on the inputs of others: whose this executor gets. Strikes go to that caller."""


class Resize(Message, frozen=True):
    """Admit inputs up to these shapes, where they are larger than the default. Answered by Done."""

    executor: Handle
    shapes: Shapes


class ListCameras(Message, frozen=True):
    """Answered by Cameras."""


class Subscribe(Message, frozen=True):
    """Answered by Done, with a socket to the camera. `cameras.py` has its messages."""

    subscription: Handle
    camera: Name
    to: Literal["frames", "results", "events"] = "frames"
    """Results with their frames, results alone, or events."""
    holds: Annotated[int, msgspec.Meta(ge=1, le=MAX_HOLDS)] = 1
    jpegs: bool = True
    """Whether events bring their pictures."""


class Feed(Message, frozen=True):
    """Answered by Done, with a socket to a camera whose source is "program"."""

    feed: Handle
    camera: Name


class Release(Message, frozen=True):
    """Free whatever the handle names. Answered by Done, also for an unknown handle."""

    handle: Handle


Request = (
    Hello
    | ListDevices
    | GetStatus
    | Allocate
    | ImportMemory
    | Compile
    | Open
    | ImportModel
    | Export
    | Lower
    | ListOperations
    | Measure
    | CreateExecutor
    | Resize
    | ListCameras
    | Subscribe
    | Feed
    | Release
)


class Working(Message, frozen=True):
    """Not the answer yet: repeated while a request takes long, so that silence means a stuck daemon."""


class Done(Message, frozen=True):
    pass


class Failure(Message, frozen=True):
    code: str
    message: str

    @classmethod
    def of(cls, error: Error) -> "Failure":
        # The text can quote a file name that is not valid Unicode.
        return cls(code=error.code, message=str(error)[:4000].encode(errors="backslashreplace").decode())

    def error(self) -> Error:
        return error_from_code(self.code, self.message)


class Welcome(Message, frozen=True):
    version: str
    """The daemon's release."""
    trusts_unsealed_memory: bool
    max_model_bytes: int = 0
    """No larger file can fit the budgets, until a reload raises them. 0 from a daemon that does not say."""
    max_threads: int = 1
    """The most that a model on the CPU can be compiled for."""


class Devices(Message, frozen=True):
    devices: tuple[Device, ...]


class Cameras(Message, frozen=True):
    cameras: tuple[Camera, ...]


class StatusReport(Message, frozen=True):
    status: Status


class NeedFiles(Message, frozen=True):
    """The model refers to these files. Ask again with them as further parts."""

    names: tuple[str, ...]

    def added_to(self, sent: tuple[str, ...]) -> tuple[str, ...]:
        if set(self.names) <= set(sent):
            raise ProtocolError("the driver asks again for files that it was given")
        return tuple(dict.fromkeys((*sent, *self.names)))


class Compiled(Message, frozen=True):
    config: ModelConfig
    """With the device that was chosen. Compile this again after a restart."""
    parts: tuple[Part, ...]
    signatures: tuple[Signature, ...]
    metadata: Metadata
    stateful: bool
    backend: str
    weight_bytes: int
    warnings: tuple[str, ...]
    origins: dict[str, str] = msgspec.field(default_factory=dict)
    """Where each field of the metadata came from, for people to read."""
    head: Head = Head()
    statement: Statement = Statement()
    """Say this again after a restart."""


class Operations(Message, frozen=True):
    names: tuple[str, ...]
    """Empty for a graph, whose builder knows them."""
    supported: tuple[bool, ...]


class Measured(Message, frozen=True):
    cost: Cost


class Attached(Message, frozen=True):
    endpoint: str
    """The name of the worker's ZeroMQ socket, in the folder of the control socket."""
    token: str
    """16 bytes in hexadecimal."""


Reply = (
    Working
    | Done
    | Failure
    | Welcome
    | Devices
    | Cameras
    | StatusReport
    | NeedFiles
    | Compiled
    | Operations
    | Measured
    | Attached
)

REQUESTS = msgspec.json.Decoder(Request)
REPLIES = msgspec.json.Decoder(Reply)
