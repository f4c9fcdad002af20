"""What the supervisor tells a worker, and the answers. Both ends are always of one release.

A command about a model brings its file as the first descriptor, and any exported program as the second.
"""

import os
from collections.abc import Sequence

import msgspec

from tensord_daemon.batch_cost import BatchCost
from tensord_daemon.model_facts import ModelFacts
from tensord_shm.memory import Descriptor
from tensord_shm.model_files import Part
from tensord_shm.protocol.control import Done, Failure, Measured, NeedFiles, Operations
from tensord_shm.protocol.framing import Message
from tensord_shm.protocol.metadata import Settled, Statement
from tensord_shm.protocol.status import Activity
from tensord_shm.specs import CompileOptions, Cost, DeviceSettings, Priority, Shape, Signature

# How a worker ends when no model is to blame: its hardware went away, or its own code failed.
DEVICE_LOST_EXIT_CODE = os.EX_TEMPFAIL
BUG_EXIT_CODE = os.EX_SOFTWARE


class DeviceRecipe(msgspec.Struct, frozen=True):
    """Enough to open a device."""

    name: str
    driver: str
    settings: DeviceSettings


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """Enough, with the model's file, to compile it."""

    device: DeviceRecipe
    parts: tuple[Part, ...]
    options: CompileOptions = CompileOptions()
    trusted: bool = False
    """The model comes from the administrator's configuration, and may execute code."""


# Trials of a device or a model. They go to a throwaway process unless the device admits only one.


class ProbeDevice(Message, frozen=True):
    device: DeviceRecipe


class RankDrivers(Message, frozen=True):
    """Answered by Ranking."""


class TryModel(Message, frozen=True):
    """Answered by NeedFiles, or by TrialReport with any exported program."""

    recipe: Recipe


class TimeModel(Message, frozen=True):
    """Time the model on seeded inputs. Answered by Timing, with the outputs.

    The second descriptor, if any, has the outputs of another device, to compare with.
    """

    recipe: Recipe
    shapes: tuple[Shape, ...] = ()
    """Of the inputs that gave those outputs. The first device to be timed finds shapes that the model takes."""


class CheckMerging(Message, frozen=True):
    """Find out whether the rows of a batch stay apart. Answered by Merging."""

    recipe: Recipe
    rows: int


class CheckOperations(Message, frozen=True):
    """Answered by Operations or NeedFiles."""

    recipe: Recipe


class MeasureCost(Message, frozen=True):
    """Answered by Measured, or by Done if that would take compiling."""

    recipe: Recipe
    signature: int
    shapes: tuple[Shape, ...]
    ports: Signature
    """As the driver has them, those that the `state` option hides included."""
    default_cost: Cost
    compiling: bool = False
    """Whether to open the device and compile the model, for a driver that has no estimate."""


class SettleMetadata(Message, frozen=True):
    """Answered by MetadataSettled."""

    facts: ModelFacts
    caller: Statement
    configuration: Statement


class LowerGraph(Message, frozen=True):
    """Answered by Done, with a TFLite file."""


# Commands for a worker that serves runs.


class Serve(Message, frozen=True):
    """Brings the running table. Makes this process a worker."""

    endpoint: str
    max_lanes: int
    one_run_at_a_time: bool
    """For an accelerator: further lanes only preprocess meanwhile."""


class Configure(Message, frozen=True):
    lanes: int
    priority_floor: float
    batch_delay_ms: float
    merge_runs: bool = True
    """False while the supervisor looks for the client whose inputs crash the worker. Nor do runs overtake then."""


class Ping(Message, frozen=True):
    """Answered by Pong."""


class ReportActivity(Message, frozen=True):
    """Answered by Activities."""


class Load(Message, frozen=True):
    """Answered by Done, or by Stale if the runtime's version, or its use of the CPU, is not what the trial found."""

    model: int
    recipe: Recipe
    version: str
    on_fallback: bool
    num_workers: int | None
    batch_size: int
    pin_memory: bool
    stateful: bool
    """As the trial found, which can be so although the driver does not say it."""


class Unload(Message, frozen=True):
    """Sent once the model has no executor."""

    model: int


class Map(Message, frozen=True):
    """Brings the memory."""

    client: int
    memory: int
    offset: int
    nbytes: int


class Unmap(Message, frozen=True):
    """Takes effect at once, and is answered when no run uses the memory any more."""

    client: int
    memory: int


class Attach(Message, frozen=True):
    """Brings the executor's socket, for a burst."""

    token: bytes
    client: int
    process: int
    """Clients with the same number share one fair share."""
    model: int
    signature: int
    state: int
    """As in CreateExecutor, and so is the next."""
    reset_state: bool
    priority: Priority
    input_bytes: int
    max_uncollected_bytes: int
    """For outputs that outgrew their memory and wait in the worker, of all the process's executors together."""


class AllowInputBytes(Message, frozen=True):
    """Let the executor's inputs have this many bytes in all."""

    token: bytes
    input_bytes: int


class Move(Message, frozen=True):
    """Send the executor's next runs to another model with the same ports."""

    token: bytes
    model: int


class Detach(Message, frozen=True):
    """Takes effect at once, and is answered when the executor's last run has ended."""

    token: bytes


TrialCommand = (
    ProbeDevice
    | RankDrivers
    | TryModel
    | TimeModel
    | CheckMerging
    | CheckOperations
    | MeasureCost
    | LowerGraph
    | SettleMetadata
)
Command = (
    TrialCommand
    | Serve
    | Configure
    | Ping
    | ReportActivity
    | Load
    | Unload
    | Map
    | Unmap
    | Attach
    | AllowInputBytes
    | Move
    | Detach
)


class Probed(Message, frozen=True):
    version: str


class Ranking(Message, frozen=True):
    drivers: tuple[str, ...]
    """In the order that `auto` tries them."""


class TrialReport(Message, frozen=True):
    """All that the supervisor knows about a compiled model."""

    version: str
    executes_code: bool
    signatures: tuple[Signature, ...]
    costs: tuple[Cost, ...]
    """Of each signature, at its default shapes."""
    facts: ModelFacts
    settled: Settled
    """For a handle about which nobody says anything."""
    stateful: bool
    backend: str
    on_fallback: bool
    copies_weights: bool
    weight_bytes: int
    warnings: tuple[str, ...]
    may_be_slower: bool = False
    compiles_quickly: bool = False
    with_state: tuple[Signature, ...] = ()
    """If the `state` option hides ports, the signatures with them."""
    batch_costs: tuple[BatchCost | None, ...] = ()
    """Of each signature, if the driver's estimate would load the model."""


class MetadataSettled(Message, frozen=True):
    settled: Settled


class Timing(Message, frozen=True):
    shapes: tuple[Shape, ...]
    seconds: float
    deviation: float
    """From the other device's outputs, as a share of their range."""


class Merging(Message, frozen=True):
    obstacle: str
    """Why the model's runs must not be merged, or ""."""


class Unrecognised(Message, frozen=True):
    """The file is in no format that the device reads."""

    readers: tuple[str, ...]
    """The drivers that do."""


class Stale(Message, frozen=True):
    pass


class Pong(Message, frozen=True):
    busy_seconds: dict[str, float]
    """Lane time that each device has used."""


class Activities(Message, frozen=True):
    models: dict[int, Activity]
    clients: dict[int, Activity]
    queued: int


Answer = (
    Done
    | Failure
    | NeedFiles
    | Operations
    | Measured
    | Probed
    | Ranking
    | TrialReport
    | MetadataSettled
    | Timing
    | Merging
    | Unrecognised
    | Stale
    | Pong
    | Activities
)
Response = tuple[Message, Sequence[Descriptor]]
"""An answer, and the files that go with it."""

COMMANDS = msgspec.json.Decoder(Command)
ANSWERS = msgspec.json.Decoder(Answer)
