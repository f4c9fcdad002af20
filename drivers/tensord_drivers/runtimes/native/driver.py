"""The driver interface. A worker that is given an export needs no compiler, so methods import that as they use it."""

import functools
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import tensord_drivers
from tensord_drivers.interface import CostAtShapes, Driver, ModelSource, Program
from tensord_drivers.runtimes.native.saved import SavedProgram
from tensord_native import engine, libraries
from tensord_shm import __version__
from tensord_shm.errors import DeviceUnavailableError
from tensord_shm.specs import CompileOptions, Cost, DeviceSettings, Shape


class NativeDriver(Driver):
    auto_rank = 10
    compiles_quickly = True

    def __init__(self, settings: DeviceSettings) -> None:
        if settings.target is not None:
            raise DeviceUnavailableError(
                f"native runs on the CPU only, so it cannot use the target {settings.target!r}. "
                f"Remove the target, or choose the driver that it belongs to"
            )
        if unknown := sorted(settings.options.keys() - {"instruction_set"}):
            raise DeviceUnavailableError(
                f"native has no option {unknown[0]!r}; its only one is instruction_set"
            )
        try:
            available = engine.instruction_sets()
        except (ImportError, OSError) as error:
            raise DeviceUnavailableError(f"cannot load the engine: {error}. Reinstall tensord") from error
        self.instruction_set = str(settings.options.get("instruction_set", available[0]))
        if self.instruction_set not in available:
            raise DeviceUnavailableError(
                f"this CPU does not run the instruction set {self.instruction_set!r}; "
                f"choose from {', '.join(available)}"
            )
        self.version = f"{__version__}+{_build():08x} ({self.instruction_set})"

    @classmethod
    def recognizes(cls, source: ModelSource) -> bool:
        from tensord_drivers.runtimes.native import reading

        return reading.recognizes(source)

    def companions(self, source: ModelSource) -> Sequence[str]:
        from tensord_drivers.runtimes.native import reading

        return reading.companions(source)

    def operations(self, source: ModelSource) -> Sequence[tuple[str, bool]]:
        from tensord_drivers.runtimes.native import program

        return program.operations(source, self.instruction_set)

    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        if exported:
            return SavedProgram(exported.data)
        from tensord_drivers.runtimes.native import program

        return program.NativeProgram(source, self.instruction_set, options)

    @classmethod
    def estimate_cost(
        cls, source: ModelSource, signature: int, shapes: Sequence[Shape], usual: CostAtShapes
    ) -> Cost:
        """Only planning tells the working memory, so the usual plan's is taken to grow as the activations do."""
        from tensord_drivers.model.cost import estimate_cost
        from tensord_drivers.runtimes.native import reading

        model, (usual_shapes, planned) = reading.read(source), usual
        subgraph = model.entry_points[signature].subgraph
        before, now = (estimate_cost(model, subgraph, each) for each in (usual_shapes, shapes))
        growth = now.working_bytes / max(before.working_bytes, 1)
        return Cost(flops=now.flops, working_bytes=min(round(planned.working_bytes * growth), sys.maxsize))


@functools.cache
def _build() -> int:
    """A checksum of the engine and the compiler.

    The engine takes a saved plan on trust, and builds from between two releases have the same version number.
    """
    folders = (Path(package.__file__ or "").parent for package in (tensord_drivers, engine))
    checksum = 0
    for file in (
        libraries.path_of("engine"),
        *sorted(file for each in folders for file in each.rglob("*.py")),
    ):
        checksum = zlib.crc32(file.read_bytes(), checksum)
    return checksum
