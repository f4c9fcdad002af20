"""Finds the drivers that installed packages declare, under the entry-point group "tensord.drivers".

`importlib.metadata` would do it, but it brings the standard library's e-mail and ZIP code, 1.4 MB that the
supervisor and every worker would keep for as long as they live.
"""

import contextlib
import functools
import glob
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SECTION = "[tensord.drivers]"


def installed_drivers() -> dict[str, str]:
    """Each one's "module:class", by name, in alphabetical order. The first on `sys.path` has the name."""
    found: dict[str, str] = {}
    for folder in reversed(sys.path):
        # Unlike Path.glob, this passes over a folder that the daemon's account may not enter.
        for file in glob.glob("*-info/entry_points.txt", root_dir=folder):  # noqa: PTH207
            with contextlib.suppress(OSError):
                found.update(_declared(Path(folder, file).read_text("utf-8", "replace")))
    return dict(sorted(found.items()))


def import_driver(name: str) -> Any:
    module, _, attributes = installed_drivers()[name].partition(":")
    return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))


def _declared(entry_points: str) -> Iterator[tuple[str, str]]:
    section = ""
    for line in map(str.strip, entry_points.splitlines()):
        if line.startswith("["):
            section = line
        elif section == _SECTION and "=" in line and not line.startswith(("#", ";")):
            name, _, target = line.partition("=")
            yield name.strip(), target.partition("[")[0].replace(" ", "")  # Extras may follow, in brackets.
