"""What the daemon reports about itself. `tensord status --json` prints these records."""

from typing import Literal

import msgspec


class _StatusRecord(msgspec.Struct, frozen=True, kw_only=True):
    pass


class Device(_StatusRecord, frozen=True):
    """A driver on a piece of hardware."""

    name: str
    driver: str
    hardware: str
    available: bool
    version: str = ""
    """Of the runtime."""
    reason: str = ""
    """Why it is unavailable, and what to do."""
    target: str | None = None
    """As configured: a delegate's library, an execution provider, or the runtime's name for a device."""
    options: dict[str, str | int | float | bool] = {}
    """Those that the configuration hands to the target."""


class Percentiles(_StatusRecord, frozen=True):
    """Milliseconds, over the latest runs."""

    p50: float = 0.0
    p99: float = 0.0


class Activity(_StatusRecord, frozen=True):
    """A model's counts begin when its worker loads it; a client's cover its present executors."""

    runs: int = 0
    failed: int = 0
    dropped: int = 0
    """Runs that expired or were cancelled before they started, and frames that streams dropped."""
    copies: int = 0
    """Tensors that the worker copied to or from shared memory."""
    busy_seconds: float = 0.0
    rate: float = 0.0
    """Runs per second, lately."""
    queue_ms: Percentiles = Percentiles()
    run_ms: Percentiles = Percentiles()


class WorkerStatus(_StatusRecord, frozen=True):
    name: str
    pid: int | None
    """None between the death of one process and the start of the next."""
    lanes: int
    queued: int
    """Runs that wait for a lane."""
    restarts: int
    last_death: str


class DeviceStatus(_StatusRecord, frozen=True):
    name: str
    busy: float
    """The share of its worker's lanes that this device kept busy lately, from 0 to 1."""


class ModelStatus(_StatusRecord, frozen=True):
    name: str
    """A served model's name, or the name of the file."""
    served: bool
    state: Literal["loading", "ready", "failed", "set_aside"]
    reason: str = ""
    """Why it failed or was set aside, or why its latest reload did."""
    digest: str = ""
    device: str = ""
    backend: str = ""
    """What really runs it."""
    on_fallback: bool = False
    worker: str = ""
    memory_bytes: int = 0
    executors: int = 0
    activity: Activity = Activity()


class ClientStatus(_StatusRecord, frozen=True):
    """One connection."""

    name: str
    pid: int
    uid: int
    shared_memory_bytes: int
    executors: int
    activity: Activity
    models: tuple[str, ...] = ()
    """Those that it holds, each by its name or, if it has none, by the start of its digest."""


CameraState = Literal["connecting", "streaming", "ended"]
Point = tuple[float, float]
"""(x, y) in fractions of the picture."""


class Camera(_StatusRecord, frozen=True):
    """Its counts begin when it is started: by the daemon, by a reload that changes it, or after a crash."""

    name: str
    state: CameraState
    error: str = ""
    """What is wrong now. It names the camera."""
    last_error: str = ""
    """The same, but it stays after the camera has recovered."""
    notice: str = ""
    """What the user should know although the camera works, such as that it decodes in software."""
    source: str = ""
    """Without its password."""
    model: str = ""
    task: str = ""
    """The model's, such as "detect" or "classify". Like the next three, it is empty until the model is open."""
    decoder: str = ""
    """The model's, if it has one. "class_map" tells a semantic segmenter, which finds no objects."""
    classes: tuple[str, ...] = ()
    """Those that the configuration names, as the model spells them. Empty if all count."""
    keypoint_names: tuple[str, ...] = ()
    width: int = 0
    height: int = 0
    format: str = ""
    """Like the size, that of the latest picture."""
    zones: dict[str, tuple[Point, ...]] = {}
    lines: dict[str, tuple[Point, ...]] = {}
    pictures: int = 0
    """That the source has delivered, with those beyond the camera's rate."""
    results: int = 0
    still: int = 0
    """Results for which `motion` spared the model."""
    dropped: int = 0
    """Pictures that were due, but were overtaken while the model was busy."""
    failed: int = 0
    """Pictures that gave an error in place of a result."""
    events: int = 0
    entries: dict[str, int] = {}
    """How often an object has entered each zone."""
    crossings: dict[str, dict[str, int]] = {}
    """How often an object has crossed each line, in each of the line's two directions."""
    entries_by_class: dict[str, dict[str, int]] = {}
    """The `entries` of each class that has had any."""
    crossings_by_class: dict[str, dict[str, dict[str, int]]] = {}
    """The `crossings` of each class that has had any."""
    outages: int = 0
    rate: float = 0.0
    """Results per second, lately."""
    subscribers: int = 0
    """Of results and of events."""
    pid: int | None = None
    """Of the process that serves it."""
    restarts: int = 0
    """Of that process."""


class Usage(_StatusRecord, frozen=True):
    used: int
    limit: int


class Status(_StatusRecord, frozen=True):
    version: str
    pid: int
    uptime_seconds: float
    config_error: str
    """Why the latest reload was refused."""
    budgets: dict[str, Usage]
    workers: tuple[WorkerStatus, ...]
    devices: tuple[DeviceStatus, ...]
    models: tuple[ModelStatus, ...]
    clients: tuple[ClientStatus, ...]
    cameras: tuple[Camera, ...] = ()
    config_path: str = ""
    """Empty if the daemon was started without a configuration."""
    reloads: int = 0
    """How many are over: refused, or applied with an attempt made at each served model."""
