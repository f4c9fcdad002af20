"""Makes a Python program import tensord's stand-ins under the names of the real runtimes.

`tensord exec` puts this folder on PYTHONPATH, so every Python process below it runs this file as it starts. That
can be any release of Python, in any environment, and most never run a model. So this imports nothing until a
runtime, or tensord itself, is asked for.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType, ModuleType
    from typing import Any

_VARIABLE = "TENSORD_EXEC"
"""It holds the Settings of tensord_shm.exec_settings."""
_LITERT, _ONNXRUNTIME = "tensord.compat.litert", "tensord.compat.onnxruntime"
_MODULES = {
    "ai_edge_litert": [],
    "ai_edge_litert.interpreter": [_LITERT],
    "tflite_runtime": [],
    "tflite_runtime.interpreter": [_LITERT],
    "onnxruntime": [_ONNXRUNTIME],
    "onnxruntime.capi": [],
    "onnxruntime.capi._pybind_state": [_ONNXRUNTIME, f"{_ONNXRUNTIME}.errors"],
    "onnxruntime.capi.onnxruntime_pybind11_state": [_ONNXRUNTIME, f"{_ONNXRUNTIME}.errors"],
    "onnxruntime.capi.onnxruntime_inference_collection": [_ONNXRUNTIME],
}
"""Each module that is stood in for, and the modules whose public names it gets."""
_PACKAGES = {"ai_edge_litert": _LITERT, "tflite_runtime": _LITERT, "onnxruntime": _ONNXRUNTIME}
"""And the module that knows each one's version."""


class _Importer:
    """It comes before Python's own, so the real runtimes are never loaded."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _MODULES:
            spec = ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore[arg-type]
            spec.has_location = True  # Which gives the module the __file__ that programs expect.
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual kind."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        for source in map(_import, _MODULES[name]):
            vars(module).update({member: getattr(source, member) for member in source.__all__})

        def get_lazily(member: str) -> object:
            if f"{name}.{member}" in _MODULES:
                return _import(f"{name}.{member}")
            if member == "__version__":
                return _version(name.partition(".")[0])
            raise _import("tensord.compat._unsupported").missing(name, member)

        vars(module)["__getattr__"] = get_lazily


class _LastResort:
    """It comes after Python's own importers, and so is asked only about what they do not find."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.partition(".")[0] in _PACKAGES:
            raise ModuleNotFoundError(str(_import("tensord.compat._unsupported").unsupported(name)))

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """A program that checks its requirements, and would install a missing runtime, finds the daemon's."""
        package = (getattr(context, "name", None) or "").lower().replace("-", "_")
        if package in _PACKAGES:
            from importlib.metadata import Distribution

            class InTheDaemon(Distribution):
                def read_text(self, filename: str) -> str | None:
                    if filename != "METADATA":
                        return None
                    return f"Name: {context.name}\nVersion: {_version(package)}\n"

                def locate_file(self, path: Any) -> Any:
                    return path

            yield InTheDaemon()


class _Lender:
    """It gives an environment without tensord that of `tensord exec`, and what tensord's code imports in turn.

    It comes after Python's own importers, so the environment keeps its own numpy and the like.
    """

    def __init__(self) -> None:
        self.folders: list[str] = []
        """Empty until tensord is borrowed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not self.folders:
            return ModuleSpec(name, self) if name == "tensord" else None  # type: ignore[arg-type]
        if path is None and _called_by_tensord():
            return PathFinder.find_spec(name, self.folders)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual kind."""

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever is in `sys.modules` afterwards, and this puts the real package there."""
        del sys.modules[module.__name__]
        _import_stand_ins()


def _called_by_tensord() -> bool:
    """The client imports some dependencies on first use. The program's own imports must not find those."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(("tensord.", "tensord_")):
            return True
        frame = frame.f_back
    return False


def _version(package: str) -> str:
    return str(_import(_PACKAGES[package]).__version__)


def _import(name: str) -> ModuleType:
    from importlib import import_module

    if "tensord.compat" not in sys.modules:
        _import_stand_ins()
    return import_module(name)


def _import_stand_ins() -> None:
    """An environment without tensord borrows it from that of `tensord exec`, but keeps its own numpy and the like."""
    import json
    import site
    from importlib import import_module
    from importlib.util import find_spec

    settings = json.loads(_settings)
    own_path = sys.path[:]
    advice = (
        f"install tensord for this one, with `{sys.executable} -m pip install .` in a checkout of tensord, "
        "or run the program with another Python"
    )
    # None of these is an ImportError, after which a program would try another runtime and say nothing.
    try:
        spec = find_spec("tensord")
        if spec is None or spec.origin is None:  # Any folder by that name passes for a namespace package.
            if settings["python"] != EXTENSION_SUFFIXES[0]:
                raise RuntimeError(
                    f"this Python ({_kind(EXTENSION_SUFFIXES[0])}) cannot borrow the client from that of "
                    f"`tensord exec` ({_kind(settings['python'])}); {advice}"
                )
            for folder in settings["folders"]:
                site.addsitedir(folder)
            _lender.folders = sys.path[:]
        import_module("tensord.compat")
    except ImportError as error:
        raise RuntimeError(f"cannot load tensord's stand-ins ({error}); {advice}") from error
    finally:
        sys.path[:] = own_path


def _kind(extension_suffix: str) -> str:
    """Such as cpython-311-x86_64-linux-gnu."""
    return extension_suffix.split(".")[1]


def _run_the_environments_own() -> None:
    """Python runs only the first sitecustomize on its path, and this one has taken the place of any other."""
    folder = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_lender = _Lender()
if _settings := os.environ.get(_VARIABLE, ""):
    sys.meta_path[:] = [_Importer(), *sys.meta_path, _LastResort(), _lender]
_run_the_environments_own()
