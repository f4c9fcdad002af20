"""A model at fixed input shapes: the engine's steps, and the buffers that they name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensord_drivers.runtimes.native.steps import memory
from tensord_drivers.runtimes.native.steps.values import Buffer, UnsupportedError, Value, View
from tensord_drivers.runtimes.native.steps.window import Window
from tensord_native import engine
from tensord_native.packing import round_up
from tensord_shm.specs import ALIGNMENT

_MAX_WORKING_BYTES = 1 << 31


@dataclass(frozen=True, kw_only=True)
class Step:
    kind: str
    fields: Mapping[str, Any]
    """Of the struct in engine.h, with a Value or View for each address and a Step for each step within.

    A step writes the addresses named output*, and reads the others.
    """
    operation: int
    """The index of the operation that it serves."""
    tasks: int = 1
    scratch_bytes: int = 0
    macs: int = 0

    def _buffers(self, written: bool) -> Iterator[Buffer]:
        for name, field in self.fields.items():
            if isinstance(field, Step):
                yield from field._buffers(written)
            elif isinstance(field, (Value, View)) and name.startswith("output") == written:
                yield (field if isinstance(field, Value) else field.value).buffer

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(self._buffers(written=True))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(self._buffers(written=False))


def needed(steps: Sequence[Step], results: Sequence[Value]) -> list[Step]:
    """The steps that the results depend on."""
    wanted = {value.buffer for value in results}
    kept = []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.writes):
            kept.append(step)
            wanted.update(step.reads)
    return kept[::-1]


class Plan:
    """Immutable, and shared by instances. `buffers` starts with those of the inputs, then the outputs."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        instruction_set: str,
        threads: int,
    ) -> None:
        self.steps, self.inputs, self.outputs = steps, inputs, outputs
        self.instruction_set, self.threads = instruction_set, threads
        self.macs = sum(step.macs for step in steps)

        slots = {value.buffer: slot for slot, value in enumerate([*inputs, *outputs])}
        lifetimes: dict[Buffer, memory.Lifetime] = {}
        for index, step in enumerate(steps):
            for buffer in step.reads + step.writes:
                slot = slots.setdefault(buffer, len(slots))
                if slot >= len(inputs) + len(outputs) and buffer.data is None:
                    first = lifetimes[buffer].first if buffer in lifetimes else index
                    lifetimes[buffer] = memory.Lifetime(buffer.nbytes, first, index)
        self.buffers = list(slots)
        offsets, self._arena_bytes = memory.place(list(lifetimes.values()))
        self._offsets = dict(zip(lifetimes, offsets, strict=True))
        self.scratch_bytes = round_up(max((step.scratch_bytes for step in steps), default=0), ALIGNMENT)
        self.working_bytes = self._arena_bytes + threads * self.scratch_bytes
        if self.working_bytes > _MAX_WORKING_BYTES:
            raise UnsupportedError(
                f"its activations would take {self.working_bytes:,} bytes, "
                f"and the limit is {_MAX_WORKING_BYTES:,}"
            )

        def encode(field: Any) -> Any:
            if isinstance(field, Step):
                return {name: encode(inner) for name, inner in field.fields.items()}
            if isinstance(field, Window):
                return field.encode()
            if isinstance(field, Value):
                return slots[field.buffer], 0
            if isinstance(field, View):
                return slots[field.value.buffer], field.start * field.value.itemsize
            return field

        self.encoded = engine.Steps([(step.kind, step.tasks, encode(step)) for step in steps])

    def job(self, ports: Sequence[int], working: int, team: engine.Team | None) -> engine.Job:
        """Join to the addresses of the inputs and outputs, and of `working_bytes` of aligned memory."""
        own = [
            working + self._offsets[buffer] if buffer.data is None else buffer.data.ctypes.data
            for buffer in self.buffers[len(ports) :]
        ]
        scratch = [
            working + self._arena_bytes + thread * self.scratch_bytes for thread in range(self.threads)
        ]
        return engine.Job(self.encoded, self.instruction_set, [*ports, *own], scratch, team)
