"""A model at fixed input shapes: the engine's steps, and the buffers that they name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from tensord_drivers.model.refusals import UnsupportedOperationError
from tensord_drivers.runtimes.native.runnable import Block, BufferPlace, PlannedPort, RunnablePlan
from tensord_drivers.runtimes.native.steps import memory
from tensord_drivers.runtimes.native.steps.records import Record, Step
from tensord_drivers.runtimes.native.steps.values import Buffer, Value, View
from tensord_drivers.runtimes.native.steps.window import Window
from tensord_native import engine
from tensord_native.packing import round_up
from tensord_shm.specs import ALIGNMENT

_MAX_WORKING_BYTES = 1 << 31
_COMMON_FIELDS = {field.name for field in fields(Step)}


def needed(steps: Sequence[Step], results: Sequence[Value]) -> list[Step]:
    """The steps that the results depend on."""
    wanted = {value.buffer for value in results}
    kept = []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.writes):
            kept.append(step)
            wanted.update(step.reads)
    return kept[::-1]


class EnginePlan:
    """Immutable, and shared by instances. `buffers` starts with those of the inputs, then the outputs."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        threads: int,
        multiply_adds: Mapping[int, int],
    ) -> None:
        """`multiply_adds` are those of each operation, as its operator counts them."""
        self.steps, self.inputs, self.outputs = steps, inputs, outputs
        self.threads = threads
        self._multiply_adds = multiply_adds

        slots = {value.buffer: slot for slot, value in enumerate([*inputs, *outputs])}
        lifetimes: dict[Buffer, memory.Lifetime] = {}
        for index, step in enumerate(steps):
            for buffer in step.reads + step.writes:
                slot = slots.setdefault(buffer, len(slots))
                if slot >= len(inputs) + len(outputs) and buffer.data is None:
                    first = lifetimes[buffer].first if buffer in lifetimes else index
                    lifetimes[buffer] = memory.Lifetime(buffer.nbytes, first, index)
        self.buffers = list(slots)
        offsets, arena_bytes = memory.place(list(lifetimes.values()))
        offset_of = dict(zip(lifetimes, offsets, strict=True))
        self.scratch_bytes = round_up(max((step.scratch_bytes for step in steps), default=0), ALIGNMENT)
        self.working_bytes = arena_bytes + threads * self.scratch_bytes
        if self.working_bytes > _MAX_WORKING_BYTES:
            raise UnsupportedOperationError(
                f"its activations would take {self.working_bytes:,} bytes, "
                f"and the limit is {_MAX_WORKING_BYTES:,}"
            )

        self.runnable = RunnablePlan(
            steps=engine.encode([_encode_step(step, slots) for step in steps]),
            inputs=[PlannedPort(x.dtype, x.shape, x.buffer.nbytes) for x in inputs],
            outputs=[PlannedPort(y.dtype, y.shape, y.buffer.nbytes) for y in outputs],
            places=[
                BufferPlace(offset=offset_of.get(buffer, 0))
                if buffer.data is None
                else BufferPlace(Block(buffer.data.data))
                for buffer in self.buffers[len(inputs) + len(outputs) :]
            ],
            scratch_offsets=[arena_bytes + thread * self.scratch_bytes for thread in range(threads)],
            working_bytes=self.working_bytes,
        )

    def multiply_adds(self, steps: Iterable[Step]) -> int:
        """Of the operations that these of its steps serve."""
        served = {index for step in steps for index in step.operations}
        return sum(self._multiply_adds.get(index, 0) for index in served)


def _encode_step(step: Step, slots: Mapping[Buffer, int]) -> dict[str, Any]:
    """A td_step, as cffi takes it."""
    assert step.instruction_set is not None
    return {
        "kind": engine.constant(step.kind),
        "tasks": step.tasks,
        "instruction_set": step.instruction_set.number,
        step.kind: _encode(step, slots),
    }


def _encode(field: Any, slots: Mapping[Buffer, int]) -> Any:
    match field:
        case int() | float():
            return field
        case None:
            return ()
        case str():
            return engine.constant(field)
        case Value():
            return slots[field.buffer], 0
        case View():
            return slots[field.buffer], field.start * field.value.itemsize
        case Window():
            return field.encode()
        case Record():
            names = (each.name for each in fields(field) if each.name not in _COMMON_FIELDS)
            return {name: _encode(getattr(field, name), slots) for name in names}
        case tuple() if hasattr(field, "_asdict"):
            return {name: _encode(part, slots) for name, part in field._asdict().items()}
        case tuple():
            return [_encode(part, slots) for part in field]
    return field
