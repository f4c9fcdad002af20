"""Tensors in numpy's files."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_shm.errors import InvalidArgumentError


def read_array(path: Path) -> NDArray[Any]:
    try:
        # Mapping it checks the header against the file's length before any memory is spent.
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except Exception as error:  # The header is Python source, and numpy lets its parser's errors through.
        raise InvalidArgumentError(f"{path} is no .npy file of numbers: {error}") from None


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """One array as .npy, or any number as .npz, by their names."""
    if path.suffix == ".npy" and len(arrays) != 1:
        raise InvalidArgumentError(
            f"{path} holds one array, and the model has {len(arrays)} outputs; write {path.with_suffix('.npz')}"
        )
    try:
        if path.suffix == ".npy":
            np.save(path, next(iter(arrays.values())))
            return
        # numpy.savez takes the names as keywords, and so would mistake an output called "file".
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror}") from None
