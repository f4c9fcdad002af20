"""The binding of the C engine. engine.h describes the steps, and what the engine takes on trust."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import cffi

MAX_THREADS = 64

_FASTEST_FIRST = ("avx512", "avx2", "neondot", "neon", "portable")


@functools.cache
def _load() -> tuple[cffi.FFI, Any]:
    files = resources.files("tensord_native")
    ffi = cffi.FFI()
    ffi.cdef(re.sub(r"(?m)^#.*$", "", (files / "engine.h").read_text()))
    return ffi, ffi.dlopen(str(files / "libtensord_engine.so"))


@functools.cache
def constant(name: str) -> int:
    """The header's enumerator TD_NAME."""
    return int(getattr(_load()[1], f"TD_{name.upper()}"))


def instruction_sets() -> tuple[str, ...]:
    """Those that this CPU runs, fastest first. All give the same results."""
    return tuple(name for name in _FASTEST_FIRST if _load()[1].td_supports(constant(name)))


class Steps:
    """An array of td_step, from each one's kind, number of tasks and fields."""

    def __init__(self, steps: Sequence[tuple[str, int, Mapping[str, Any]]]) -> None:
        records = [{"kind": constant(kind), "tasks": tasks, kind: fields} for kind, tasks, fields in steps]
        self.array = _load()[0].new("struct td_step[]", records)

    def __bytes__(self) -> bytes:
        return bytes(_load()[0].buffer(self.array))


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


class Job:
    """Steps joined to memory, which the caller keeps alive. `scratch` has an address for each thread."""

    def __init__(
        self,
        steps: Steps,
        instruction_set: str,
        buffers: Sequence[int],
        scratch: Sequence[int],
        team: Team | None,
    ) -> None:
        ffi, library = _load()
        self._steps, self._team = steps, team
        self._addresses = ffi.new("uintptr_t[]", [*buffers, *scratch])
        pointers = ffi.cast("void **", self._addresses)
        self._job: Any = ffi.new(
            "struct td_job *",
            {
                "steps": steps.array,
                "step_count": len(steps.array),
                "instruction_set": constant(instruction_set),
                "buffers": pointers,
                "scratch": pointers + len(buffers),
                "team": team.pointer if team else ffi.NULL,
            },
        )
        self.run: Callable[[], None] = functools.partial(library.td_run, self._job)
        """One C call, with the GIL released."""

    def run_timed(self) -> list[float]:
        """Run, and return each step's seconds."""
        ffi, _ = _load()
        seconds = self._job.seconds = ffi.new("double[]", len(self._steps.array))
        try:
            self.run()
        finally:
            self._job.seconds = ffi.NULL
        return list(seconds)
