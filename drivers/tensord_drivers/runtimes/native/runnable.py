"""What is left of a plan once it is only to be run. That needs no compiler, no description, and no numpy."""

import contextlib
import itertools
import mmap
from collections.abc import Mapping, Sequence
from typing import Protocol

import msgspec

from tensord_native import engine
from tensord_shm import linux
from tensord_shm.specs import ALIGNMENT, Shape

_HUGE_PAGES_FROM_BYTES = 4 << 20


class Block:
    """Flat bytes, and the address by which the engine knows them."""

    __slots__ = ("address", "data")

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.address = engine.address_of(data)

    def __len__(self) -> int:
        return len(self.data)

    @classmethod
    def zeroed(cls, nbytes: int) -> "Block":
        """On pages of its own, which go back to the system with it."""
        pages = mmap.mmap(-1, nbytes + ALIGNMENT, mmap.MAP_PRIVATE)
        if nbytes >= _HUGE_PAGES_FROM_BYTES:
            with contextlib.suppress(OSError):  # The kernel may have none.
                pages.madvise(linux.MADV_HUGEPAGE)
        return cls(memoryview(pages)[:nbytes])


def padding_after(nbytes: int) -> int:
    return -nbytes % ALIGNMENT


def aligned_offsets(blocks: Sequence[Block]) -> list[int]:
    """Of each in memory that holds them all, and of its end."""
    return [0, *itertools.accumulate(len(each) + padding_after(len(each)) for each in blocks)]


class PlannedPort(msgspec.Struct, frozen=True):
    dtype: str
    shape: Shape
    nbytes: int


class BufferPlace(msgspec.Struct, frozen=True):
    """Where a buffer lies: it is a constant, or else at an offset in the working memory."""

    constant: Block | None = None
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
            working + place.offset if place.constant is None else place.constant.address
            for place in self.places
        ]
        scratch = [working + offset for offset in self.scratch_offsets]
        return engine.EngineJob(self.steps, [*ports, *own], scratch, team)


class PlanSource(Protocol):
    """Where an instance gets its plans: from a planner, or from what a planner has saved."""

    @property
    def initial_state(self) -> Sequence[Block]:
        """The first values of the model's variables. The last inputs and outputs of every plan are theirs."""

    def only_plan(self, signature: int) -> RunnablePlan | None:
        """The plan for every run, if it is known to have exactly the ports that the signature declares."""

    def size_inputs(self, signature: int, shapes: Sequence[Shape]) -> Sequence[int]:
        """The positions of the inputs in which the caller gives a shape."""

    def runnable(self, signature: int, shapes: Sequence[Shape], sizes: Mapping[int, Shape]) -> RunnablePlan:
        """For inputs of these shapes. `sizes` has the contents of the `size_inputs`, by position."""
