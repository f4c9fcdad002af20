"""The binding of the C engine. engine.h lists the steps, and says what the engine takes on trust."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tensord_native import libraries

MAX_THREADS = 64


def _load() -> tuple[Any, Any]:
    return libraries.load("engine")


@functools.cache
def constant(name: str) -> int:
    """The header's enumerator TD_NAME."""
    return int(getattr(_load()[1], f"TD_{name.upper()}"))


@dataclass(frozen=True)
class Layout:
    """A td_layout: how a kernel takes its operands and weights."""

    operand: str
    width: int
    group: int

    @property
    def operand_bytes(self) -> int:
        return 2 if self.operand == "int16" else 1


@dataclass(frozen=True)
class WinogradLayout:
    """A td_winograd_layout."""

    cost: int
    transform: int
    group: int
    block: int
    tiles: int


@dataclass(frozen=True, kw_only=True)
class InstructionSet:
    """A td_instruction_set, and the number by which steps name it."""

    number: int
    name: str
    runs_here: bool
    timed: bool
    product: Layout
    depthwise: Layout
    winograd: WinogradLayout
    depth_multiple: int
    x86_lanes: int


@functools.cache
def all_instruction_sets() -> Mapping[str, InstructionSet]:
    """Fastest first, and whether or not this CPU runs them. All give the same results."""
    ffi, library = _load()
    dtypes = {constant(dtype): dtype for dtype in ("uint8", "int8", "int16")}

    def layout(declared: Any) -> Layout:
        return Layout(dtypes[declared.operand], declared.width, declared.group)

    rows = itertools.takewhile(lambda row: row.name, map(library.td_instruction_set, itertools.count()))
    sets = (
        InstructionSet(
            number=number,
            name=os.fsdecode(ffi.string(row.name)),
            runs_here=bool(row.runs_here),
            timed=bool(row.timed),
            product=layout(row.product),
            depthwise=layout(row.depthwise),
            winograd=WinogradLayout(*(getattr(row.winograd, field.name) for field in fields(WinogradLayout))),
            depth_multiple=row.depth_multiple,
            x86_lanes=row.x86_lanes,
        )
        for number, row in enumerate(rows)
    )
    return {each.name: each for each in sets}


def instruction_sets() -> tuple[str, ...]:
    """The names of those that this CPU runs, fastest first."""
    return tuple(name for name, each in all_instruction_sets().items() if each.runs_here)


def encode(steps: Sequence[Mapping[str, Any]]) -> bytes:
    """An array of td_step. It holds no addresses, so it serves in another process too."""
    ffi, _ = _load()
    return bytes(ffi.buffer(ffi.new("struct td_step[]", steps)))


def address_of(data: memoryview) -> int:
    ffi, _ = _load()
    return int(ffi.cast("uintptr_t", ffi.from_buffer(data)))


class Team:
    """Threads that help one job at a time, and sleep in between. `threads` counts the caller."""

    def __init__(self, threads: int) -> None:
        ffi, library = _load()
        team = library.td_team_create(threads)
        if not team:
            raise OSError(ffi.errno, os.strerror(ffi.errno))
        self.pointer = ffi.gc(team, library.td_team_destroy)

    def close(self) -> None:
        _load()[0].release(self.pointer)


class EngineJob:
    """Steps joined to memory, which the caller keeps alive. `scratch` has an address for each thread."""

    def __init__(
        self, steps: bytes, buffers: Sequence[int], scratch: Sequence[int], team: Team | None
    ) -> None:
        ffi, library = _load()
        self._steps, self._team = ffi.from_buffer("struct td_step[]", steps), team
        self._addresses = ffi.new("uintptr_t[]", [*buffers, *scratch])
        pointers = ffi.cast("void **", self._addresses)
        self.failure: Any = ffi.new("uint32_t *")
        """Its one element becomes a td_failure when a run meets one, and stays so until it is cleared."""
        self._job: Any = ffi.new(
            "struct td_job *",
            {
                "steps": self._steps,
                "step_count": len(self._steps),
                "buffers": pointers,
                "scratch": pointers + len(buffers),
                "team": team.pointer if team else ffi.NULL,
                "failure": self.failure,
            },
        )
        self.run: Callable[[], None] = functools.partial(library.td_run, self._job)
        """One C call, with the GIL released."""

    def close(self) -> None:
        """From now on a run touches no memory."""
        self._job.step_count = 0

    def run_timed(self) -> list[float]:
        """Run, and return each step's seconds."""
        ffi, _ = _load()
        seconds = self._job.seconds = ffi.new("double[]", len(self._steps))
        try:
            self.run()
        finally:
            self._job.seconds = ffi.NULL
        return list(seconds)
