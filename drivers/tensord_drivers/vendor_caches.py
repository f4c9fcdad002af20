"""Keeps the caches of delegates and execution providers apart by model.

They name what they cache after the model's file or its operators, not its weights. In one folder, a retrained
model would be given the engine of the old one.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from tensord_drivers.interface import ModelSource
from tensord_shm.errors import DeviceUnavailableError

_NAMES_A_CACHE = re.compile(r"(cache|serializ).*(path|dir|directory|folder|file)$", re.IGNORECASE)


def with_private_caches(options: Mapping[str, str], source: ModelSource, variant: object) -> dict[str, str]:
    """The options, with each cache's place changed to one for this content and this way of compiling it."""
    caches = {key: Path(value) for key, value in options.items() if value and _NAMES_A_CACHE.search(key)}
    if not caches:
        return dict(options)
    digest = hashlib.sha256(repr((sorted(options.items()), variant)).encode())
    for data in (source.data, *source.companions.values()):
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return {**options, **{key: str(_private(key, path, digest.hexdigest())) for key, path in caches.items()}}


def _private(key: str, path: Path, name: str) -> Path:
    # NXP's cache_file_path is a file for its VX delegate, and a folder that must exist for its Ethos-U delegate.
    if "file" in key.lower() and not path.is_dir():
        return path.with_name(f"{path.name}.{name}")
    try:
        (path / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise DeviceUnavailableError(
            f"cannot make a folder in {path}, the device's {key}: {error.strerror}"
        ) from error
    return path / name
