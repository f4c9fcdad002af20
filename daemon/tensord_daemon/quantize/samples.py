"""Samples wait on disk between the passes over them, so that their number does not weigh on the memory."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensord_daemon.quantize.formats.interface import Arrays
from tensord_shm.specs import Shape


class Sample(NamedTuple):
    """The inputs of one run, and what the float model made of them."""

    path: Path
    input_shapes: tuple[Shape, ...]

    @classmethod
    def place_for(cls, inputs: Arrays, folder: Path) -> "Sample":
        """Equal inputs get the same place, so none is both calibrated on and checked with."""
        digest = hashlib.sha256()
        for array in inputs:
            digest.update(repr(array.shape).encode() + array.tobytes())
        return cls(folder / f"{digest.hexdigest()}.npz", tuple(array.shape for array in inputs))

    def save(self, inputs: Arrays, outputs: Arrays) -> None:
        np.savez(self.path, *inputs, *outputs)

    def load(self) -> tuple[Arrays, Arrays]:
        with np.load(self.path) as file:
            arrays = list(file.values())
        return arrays[: len(self.input_shapes)], arrays[len(self.input_shapes) :]
