"""A delegate here is no library in the program's process, but the daemon's device that has the library open."""

import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from tensord.compat._daemon import accelerators, best_match, no_accelerator, raising
from tensord.compat._unsupported import StandIn

DRIVER = "litert"


class _NoDeviceError(OSError, ValueError):
    """LiteRT raises the one for a missing library and the other for missing hardware. Programs expect either."""


class Delegate(StandIn):
    def __init__(self, library: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> None:
        path = os.fspath(library)
        with raising(ValueError):
            devices = [each for each in accelerators(DRIVER) if _stem(str(each.target)) == _stem(path)]
            if not devices:
                raise _NoDeviceError(no_accelerator(DRIVER, path))
            self.device = best_match([d for d in devices if d.target == path] or devices, options or {})


def load_delegate(library: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Delegate:
    """Select the configured device whose target is this library."""
    return Delegate(library, options)


def _stem(library: str) -> str:
    """What "libedgetpu.so.1" and "/usr/lib/libedgetpu.so.1.0" have in common."""
    return PurePath(library).name.partition(".so")[0]
