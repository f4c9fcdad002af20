"""What is left of a plan once it is only to be run. Nothing here needs the compiler or the model's description."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec
import numpy as np

from tensord_native import engine
from tensord_native.packing import round_up
from tensord_shm.specs import ALIGNMENT, Shape

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
"""Flat."""


def aligned_bytes(count: int) -> Bytes:
    memory = np.zeros(count + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:count]


def aligned_offsets(arrays: Sequence[Bytes]) -> list[int]:
    """Of each in a block of memory that holds them all, and of its end."""
    return [0, *itertools.accumulate(round_up(len(each), ALIGNMENT) for each in arrays)]


class PlannedPort(msgspec.Struct, frozen=True):
    dtype: str
    shape: Shape
    nbytes: int


class BufferPlace(msgspec.Struct, frozen=True):
    """Where a buffer lies: it is a constant, or else at an offset in the working memory."""

    constant: Bytes | None = None
    offset: int = 0


class RunnablePlan(msgspec.Struct, frozen=True, kw_only=True):
    steps: bytes
    """An array of td_step. They number their buffers in the order of `inputs`, `outputs` and `places`."""
    inputs: Sequence[PlannedPort]
    outputs: Sequence[PlannedPort]
    places: Sequence[BufferPlace]
    scratch_offsets: Sequence[int]
    """In the working memory, one for each thread."""
    working_bytes: int

    @property
    def threads(self) -> int:
        return len(self.scratch_offsets)

    def job(self, ports: Sequence[int], working: int, team: engine.Team | None) -> engine.EngineJob:
        """Join to the addresses of the inputs and outputs, and of `working_bytes` of aligned memory."""
        own = [
            working + place.offset if place.constant is None else place.constant.ctypes.data
            for place in self.places
        ]
        scratch = [working + offset for offset in self.scratch_offsets]
        return engine.EngineJob(self.steps, [*ports, *own], scratch, team)


class PlanSource(Protocol):
    """Where an instance gets its plans: from a planner, or from what a planner has saved."""

    @property
    def initial_state(self) -> Sequence[Bytes]:
        """The first values of the model's variables. The last inputs and outputs of every plan are theirs."""

    def size_inputs(self, signature: int, shapes: Sequence[Shape]) -> Sequence[int]:
        """The positions of the inputs in which the caller gives a shape."""

    def runnable(self, signature: int, shapes: Sequence[Shape], sizes: Mapping[int, Shape]) -> RunnablePlan:
        """For inputs of these shapes. `sizes` has the contents of the `size_inputs`, by position."""
