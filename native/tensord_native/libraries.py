"""Opens the C libraries. The build puts each beside a module that describes its header."""

import functools
import importlib
from pathlib import Path
from types import ModuleType
from typing import Any


def _description(name: str) -> ModuleType:
    return importlib.import_module(f"tensord_native._{name}_header")


def path_of(name: str) -> Path:
    return Path(str(_description(name).__file__)).with_name(f"libtensord_{name}.so")


@functools.cache
def load(name: str) -> tuple[Any, Any]:
    """cffi's `ffi` for the library's types, and its functions and constants."""
    ffi = _description(name).ffi
    return ffi, ffi.dlopen(str(path_of(name)))
