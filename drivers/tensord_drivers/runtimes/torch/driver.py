import os
import re
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from types import ModuleType

from tensord_drivers.adapters import Target, import_runtime, reason, support_by_message
from tensord_drivers.interface import CostAtShapes, Driver, ModelSource, Program
from tensord_shm.errors import DeviceUnavailableError
from tensord_shm.specs import CompileOptions, Cost, DeviceSettings, Shape

_CPU = "cpu"
_MEMBERS = re.compile(rb"/(archive_format|constants\.pkl|data\.pkl|data/weights/|data/0)|serialized_exported")


class TorchDriver(Driver):
    auto_rank = 60
    executes_code = True
    estimate_loads_model = True

    def __init__(self, settings: DeviceSettings) -> None:
        # Read once, when OpenMP loads. Its threads would otherwise spin after every run.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        # Importing PyTorch takes seconds, which a list of the devices should not. So that waits for a model.
        try:
            self.version = metadata.version("torch")
        except metadata.PackageNotFoundError:
            self.version = str(_torch().__version__)
        self._device = settings.target or _CPU
        if settings.options:
            raise DeviceUnavailableError(f"torch takes no options, but got {', '.join(settings.options)}")
        self._target = None if self._device == _CPU else Target(settings, self._touch_device)

    def _touch_device(self) -> None:
        try:
            _torch().zeros(1, device=self._device).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise DeviceUnavailableError(
                f"PyTorch {self.version} cannot use the device {self._device} ({reason(error)})"
            ) from error

    @classmethod
    def recognizes(cls, source: ModelSource) -> bool:
        head = bytes(source.data[:4096])
        return head.startswith(b"PK\x03\x04") and _MEMBERS.search(head) is not None

    def operations(self, source: ModelSource) -> Sequence[tuple[str, bool]]:
        _torch()
        from tensord_drivers.runtimes.torch.loading import load

        names = load(source, _CPU).operations
        return support_by_message(names, lambda: self.compile(source, CompileOptions(), None).close())

    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        _torch()
        from tensord_drivers.runtimes.torch.program import TorchProgram

        on_cpu = partial(TorchProgram, source, options, _CPU)
        if self._target is None:
            return on_cpu()
        return self._target.compile(partial(TorchProgram, source, options, self._device), on_cpu)

    @classmethod
    def estimate_cost(
        cls, source: ModelSource, signature: int, shapes: Sequence[Shape], usual: CostAtShapes
    ) -> Cost:
        _torch()
        from tensord_drivers.runtimes.torch.cost import counted_run
        from tensord_drivers.runtimes.torch.loading import load

        loaded = load(source, _CPU)
        return counted_run(loaded, loaded.module, shapes, _CPU)


def _torch() -> ModuleType:
    """Raises DeviceUnavailableError if it cannot be imported."""
    return import_runtime("torch", extra="torch")
