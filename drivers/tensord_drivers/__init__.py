"""The driver interface. The names in `__all__` are public; the modules are not."""

from tensord_drivers.interface import Binding, Driver, Instance, ModelSource, Program
from tensord_shm.errors import (
    DeviceUnavailableError,
    InvalidModelError,
    RunFailedError,
    UnsupportedModelError,
)
from tensord_shm.specs import (
    CompileOptions,
    Cost,
    DeviceSettings,
    Metadata,
    PortSpec,
    QuantParams,
    Signature,
)

__all__ = [
    "Binding",
    "CompileOptions",
    "Cost",
    "DeviceSettings",
    "DeviceUnavailableError",
    "Driver",
    "Instance",
    "InvalidModelError",
    "Metadata",
    "ModelSource",
    "PortSpec",
    "Program",
    "QuantParams",
    "RunFailedError",
    "Signature",
    "UnsupportedModelError",
]
