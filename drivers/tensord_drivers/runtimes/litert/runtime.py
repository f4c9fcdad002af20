"""Finding the installed runtime. Each of its two libraries, of about 10 MB, is loaded when first needed."""

import importlib.metadata
import importlib.util
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from tensord_drivers.adapters import MemoryFile, captured_output, import_runtime
from tensord_drivers.formats.tflite.writer import write_model
from tensord_drivers.model.description import Operation, Subgraph, Tensor
from tensord_drivers.model.operators import Unary
from tensord_drivers.runtimes.litert import capi
from tensord_shm.errors import DeviceUnavailableError
from tensord_shm.text import choices

_STDERR = 2
_PACKAGES = ("ai_edge_litert", "tflite_runtime")


class Package(NamedTuple):
    name: str
    version: str
    folder: Path

    def __str__(self) -> str:
        return f"{'LiteRT' if self.name == 'ai_edge_litert' else 'tflite-runtime'} {self.version}"


def package_for_delegate(wanted: str | None) -> Package:
    """A delegate works only with the release that it was built for, and vendors ship that as tflite_runtime."""
    if wanted is None:
        return _first_installed("tflite_runtime", "ai_edge_litert")
    if (name := wanted.replace("-", "_")) not in _PACKAGES:
        raise DeviceUnavailableError(f"the option package is {wanted!r}; {choices(wanted, _PACKAGES)}")
    return _first_installed(name)


def package() -> Package:
    """For the CPU."""
    return _first_installed(*_PACKAGES)


@cache
def _first_installed(*names: str) -> Package:
    for name in names:
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            return Package(name, importlib.metadata.version(name), Path(spec.origin).parent)
    if len(names) == 1:
        raise DeviceUnavailableError(
            f"the device's package, {names[0]}, is not installed for {sys.executable}"
        )
    raise DeviceUnavailableError(
        f"neither ai-edge-litert nor tflite-runtime is installed for {sys.executable}; "
        f"install tensord's extra [litert]"
    )


@cache
def c_library(package: Package) -> capi.Library | None:
    """None if this release has no C API that is known to fit."""
    name, version, folder = package
    if name != "ai_edge_litert" or ".".join(version.split(".")[:2]) not in capi.RELEASES:
        return None
    try:
        library = capi.Library(folder / "libLiteRt.so")
    except OSError as error:
        raise DeviceUnavailableError(f"cannot load LiteRT ({error}); install ai-edge-litert again") from error
    model = _tiny_model()
    with captured_output(_STDERR, noise=(b"INFO: ",)):
        handle = library.load(model.path)
        library.destroy(library.compile(handle, "num_threads = 1"))
    return library


@cache
def interpreter_module(package: Package) -> ModuleType:
    module = import_runtime(f"{package.name}.interpreter", extra="litert")
    model = _tiny_model()
    with captured_output(_STDERR, noise=(b"INFO: ",)):
        module.Interpreter(model_path=model.path).allocate_tensors()
    return module


def try_delegate(package: Package, delegate: object) -> None:
    """A delegate for another release of the runtime loads well, and crashes only once an interpreter uses it."""
    model = _tiny_model()
    with suppress(ValueError, RuntimeError):  # It is free to refuse this model.
        interpreter_module(package).Interpreter(model_path=model.path, experimental_delegates=[delegate])


def _tiny_model() -> MemoryFile:
    """Each library announces its first model on stderr, whatever the log level. This one goes first."""
    tensors = [Tensor(dtype="float32", shape=(1,), name=name) for name in "xy"]
    operation = Operation(Unary("ABS"), inputs=(0,), outputs=(1,))
    graph = Subgraph(tensors=tensors, operations=[operation], inputs=(0,), outputs=(1,))
    return MemoryFile("tflite", write_model(graph))
