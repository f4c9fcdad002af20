"""The client of the tensord inference service. The names in `__all__` are public; the modules are not."""

from tensord._answers import Classification, Detection
from tensord._cameras.feed import Feed
from tensord._cameras.records import Event
from tensord._cameras.subscription import Subscription
from tensord._executor import Executor
from tensord._frame_result import Result
from tensord._graph import Graph
from tensord._memory import Frame, Memory
from tensord._model import CompiledModel
from tensord._ports import Port
from tensord._runtime import Runtime, connect, launch
from tensord._stream import Stream
from tensord_shm import __version__
from tensord_shm.errors import (
    BudgetExceededError,
    BufferTooSmallError,
    BusyError,
    ConfigError,
    DaemonUnavailableError,
    DeadlineExceededError,
    DeviceUnavailableError,
    Error,
    InvalidArgumentError,
    InvalidModelError,
    InvalidStateError,
    ModelSetAsideError,
    NotFoundError,
    PermissionDeniedError,
    ProtocolError,
    RunCancelledError,
    RunFailedError,
    StateLostError,
    UnsupportedModelError,
    WorkerLostError,
)
from tensord_shm.protocol.status import Camera, Device, Status
from tensord_shm.specs import Metadata, ModelConfig, QuantParams

__all__ = [
    "BudgetExceededError",
    "BufferTooSmallError",
    "BusyError",
    "Camera",
    "Classification",
    "CompiledModel",
    "ConfigError",
    "DaemonUnavailableError",
    "DeadlineExceededError",
    "Detection",
    "Device",
    "DeviceUnavailableError",
    "Error",
    "Event",
    "Executor",
    "Feed",
    "Frame",
    "Graph",
    "InvalidArgumentError",
    "InvalidModelError",
    "InvalidStateError",
    "Memory",
    "Metadata",
    "ModelConfig",
    "ModelSetAsideError",
    "NotFoundError",
    "PermissionDeniedError",
    "Port",
    "ProtocolError",
    "QuantParams",
    "Result",
    "RunCancelledError",
    "RunFailedError",
    "Runtime",
    "StateLostError",
    "Status",
    "Stream",
    "Subscription",
    "UnsupportedModelError",
    "WorkerLostError",
    "__version__",
    "connect",
    "launch",
]
