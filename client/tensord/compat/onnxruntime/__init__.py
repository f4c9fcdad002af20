"""Stands in for the package `onnxruntime`."""

from tensord.compat._daemon import accelerators, version_of
from tensord.compat._unsupported import absent_class, missing
from tensord.compat.onnxruntime._file import ModelMetadata, NodeArg
from tensord.compat.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tensord.compat.onnxruntime._providers import CPU, DRIVER
from tensord.compat.onnxruntime._session import InferenceSession

IOBinding = absent_class("IOBinding")
OrtDevice = absent_class("OrtDevice")
OrtValue = absent_class("OrtValue")
SparseTensor = absent_class("SparseTensor")

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtDevice",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "SparseTensor",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

_GPU_PROVIDERS = {f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "ROCM", "MIGraphX")}


def get_available_providers() -> list[str]:
    """Those of the daemon's available devices, in the order of its configuration, and last the CPU's."""
    targets = (str(device.target) for device in accelerators(DRIVER) if device.available)
    return [*dict.fromkeys(target for target in targets if target != CPU), CPU]


def get_device() -> str:
    return "CPU" if _GPU_PROVIDERS.isdisjoint(get_available_providers()) else "GPU"


def disable_telemetry_events() -> None:
    """The daemon has done so already."""


def preload_dlls(*_: object, **__: object) -> None:
    """A provider's libraries are needed only in the daemon."""


def set_default_logger_severity(severity: int, /) -> None:
    """No runtime writes a log in this process."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """No runtime writes a log in this process."""


def __getattr__(name: str) -> str:
    if name == "__version__":
        return version_of(DRIVER)
    raise missing("onnxruntime", name)
