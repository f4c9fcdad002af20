"""Samples wait on disk between the passes over them, so that their number does not weigh on the memory."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensord_daemon.quantize.formats.interface import Arrays


class Sample(NamedTuple):
    """The inputs of one run, and what the float model made of them."""

    path: Path
    input_count: int

    @classmethod
    def place_for(cls, inputs: Arrays, folder: Path) -> "Sample":
        """Equal inputs get the same place, so none is both calibrated on and checked with."""
        digest = hashlib.sha256()
        for array in inputs:
            digest.update(array.tobytes())
        return cls(folder / f"{digest.hexdigest()}.npz", len(inputs))

    def save(self, inputs: Arrays, outputs: Arrays) -> None:
        np.savez(self.path, *inputs, *outputs)

    def load(self) -> tuple[Arrays, Arrays]:
        with np.load(self.path) as file:
            arrays = list(file.values())
        return arrays[: self.input_count], arrays[self.input_count :]
