"""The `state` option: outputs become the next run's inputs, and the caller sees neither.

Each carried tensor has two pieces of memory. A run reads one and writes the other, and they change places once
it has succeeded. So nothing is copied, and a run that fails leaves the state as it was.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tensord_daemon.worker.mapping import zeroed_region
from tensord_daemon.worker.regions import MappedRegion
from tensord_drivers import Binding, Instance, Program
from tensord_shm.errors import BudgetExceededError, InvalidArgumentError, RunFailedError
from tensord_shm.specs import Cost, PortSpec, Shape, Signature
from tensord_shm.text import choices, size

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_GROWTH_BYTES = 64 << 20
"""By how much all of an instance's state may outgrow the size that it starts from, which is what the budgets count."""


@dataclass(frozen=True)
class Carried:
    """Which ports of one of the driver's signatures are state."""

    signature: Signature
    pairs: tuple[tuple[int, PortSpec], ...]
    """The index of each such output, with its input."""

    @classmethod
    def of(cls, signature: Signature, state: Mapping[str, str]) -> Carried:
        inputs = {port.name: port for port in (*signature.inputs, *signature.optional_inputs)}
        pairs = {}
        for index, output in enumerate(signature.outputs):
            if output.name in state and (port := inputs.get(state[output.name])):
                _check_pair(output, port)
                pairs[port.name] = index, port
        return cls(signature, tuple(pairs.values()))

    @property
    def visible(self) -> Signature:
        """The signature without them."""
        whole, names = self.signature, {port.name for _, port in self.pairs}
        hidden = {index for index, _ in self.pairs}
        return replace(
            whole,
            inputs=tuple(port for port in whole.inputs if port.name not in names),
            outputs=tuple(port for index, port in enumerate(whole.outputs) if index not in hidden),
            optional_inputs=tuple(port for port in whole.optional_inputs if port.name not in names),
        )

    @property
    def nbytes(self) -> int:
        return 2 * sum(port.nbytes(port.default_shape) for _, port in self.pairs)

    def added_to(self, cost: Cost) -> Cost:
        return replace(cost, working_bytes=cost.working_bytes + self.nbytes)

    def all_shapes(self, visible: Sequence[Shape]) -> list[Shape]:
        """Of the driver's inputs, with the state at its first shapes."""
        names, given = {port.name for _, port in self.pairs}, iter(visible)
        return [port.default_shape if port.name in names else next(given) for port in self.signature.inputs]


def find_carried(signatures: Sequence[Signature], state: Mapping[str, str]) -> list[Carried]:
    """For each signature. A pair applies to those that have both of its ports, and some signature must."""
    found = [Carried.of(signature, state) for signature in signatures]
    outputs = [port.name for signature in signatures for port in signature.outputs]
    inputs = [port.name for each in signatures for port in (*each.inputs, *each.optional_inputs)]
    for output, name in state.items():
        if output in inputs and name in outputs and (output not in outputs or name not in inputs):
            raise InvalidArgumentError(f"state goes from output to input, so write {name!r}: {output!r}")
        for side, wanted, names in (("output", output, outputs), ("input", name, inputs)):
            if wanted not in names:
                raise InvalidArgumentError(
                    f"state names the {side} {wanted!r}, which the model lacks; {choices(wanted, names)}"
                )
        if not any(port.name == name for each in found for _, port in each.pairs):
            raise InvalidArgumentError(f"no signature has both the output {output!r} and the input {name!r}")
    return found


def _check_pair(output: PortSpec, port: PortSpec) -> None:
    if output.dtype != port.dtype:
        fault = f"it is {output.dtype}, not {port.dtype}"
    elif output.quantization != port.quantization:
        fault = "its scale or zero point is another"
    elif not output.dynamic and not port.dynamic and output.shape != port.shape:
        fault = f"its shape is {output.shape}, not {port.shape}"
    else:
        return
    raise InvalidArgumentError(f"output {output.name!r} cannot become input {port.name!r}: {fault}")


class _CarriedTensor:
    """One carried tensor. It starts as real zeros, or for an optional input as the model's own value."""

    def __init__(self, port: PortSpec, *, optional: bool) -> None:
        self.port = port
        self.first_bytes = port.nbytes(port.default_shape)
        self.memory = [zeroed_region(self.first_bytes), zeroed_region(self.first_bytes)]
        """The next run reads the first and writes the second."""
        self.shape: Shape | None = None if optional else port.default_shape
        if port.quantization and not optional:
            value = self.memory[0].tensor(port, port.default_shape).array
            value[...] = port.quantization.quantize(value)

    def check(self, result: NDArray[Any]) -> None:
        if not self.port.takes(result.shape):
            raise RunFailedError(
                f"the state {self.port.name!r} came out as {result.shape}, but the model takes {self.port.shape}"
            )

    def take(self, result: NDArray[Any]) -> None:
        """Make this the value that the next run reads."""
        written = self.memory[1]
        if result.nbytes > written.nbytes:
            written = zeroed_region(result.nbytes * 3 // 2)
        if result.ctypes.data != written.address or not result.flags.c_contiguous:
            written.tensor(self.port, result.shape).array[...] = result
        self.memory, self.shape = [written, self.memory[0]], result.shape


class CarryingInstance(Instance):
    def __init__(
        self,
        program: Program,
        all_carried: Sequence[Carried],
        signature: int,
        inner: Instance,
        slots: dict[PortSpec, _CarriedTensor] | None = None,
    ) -> None:
        """`slots` are a sibling's. Signatures share one if their inputs have the same name, type and shape."""
        self.inner = inner
        self.carried = all_carried[signature]
        self.clears_outputs = not program.defines_outputs
        self._program, self._all_carried = program, all_carried
        self._all_slots = {} if slots is None else slots
        self.slots = []
        for _, port in self.carried.pairs:
            if port not in self._all_slots:
                self._all_slots[port] = _CarriedTensor(
                    port, optional=port in self.carried.signature.optional_inputs
                )
            self.slots.append(self._all_slots[port])

    def bind(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> Binding:
        return self.bind_optional(inputs, outputs, {})

    def bind_optional(
        self,
        inputs: Sequence[NDArray[Any]],
        outputs: Sequence[NDArray[np.uint8]],
        optional_inputs: Mapping[str, NDArray[Any]],
    ) -> Binding:
        return _CarryingBinding(self, inputs, outputs, optional_inputs)

    def sibling(self, signature: int) -> Instance:
        program = self._program
        inner = self.inner.sibling(signature) if program.stateful else program.instantiate(signature)
        return CarryingInstance(program, self._all_carried, signature, inner, self._all_slots)

    def close(self) -> None:
        self.inner.close()


@dataclass(slots=True)
class _Side:
    """The driver's binding for one way in which the state can lie."""

    binding: Binding
    memory: list[MappedRegion]
    """Of the slots. Holding it keeps the identities in this side's key from being given to other regions."""
    in_place: Sequence[NDArray[Any]] | None = None
    """The results of a run that wrote all the state in place, and changed none of its shapes."""


class _CarryingBinding(Binding):
    def __init__(
        self,
        instance: CarryingInstance,
        inputs: Sequence[NDArray[Any]],
        outputs: Sequence[NDArray[np.uint8]],
        optional_inputs: Mapping[str, NDArray[Any]],
    ) -> None:
        self._instance = instance
        self._inputs, self._outputs, self._optional_inputs = inputs, outputs, optional_inputs
        self._sides: dict[object, _Side] = {}
        """The latest two, which alternate for as long as the state keeps its shapes."""
        self._visible: list[NDArray[Any]] = []

    def run(self) -> Sequence[NDArray[Any]]:
        slots = self._instance.slots
        key = tuple([(id(slot.memory[0]), id(slot.memory[1]), slot.shape) for slot in slots])
        side = self._sides.get(key) or self._bind(key)
        if self._instance.clears_outputs:
            for slot in slots:
                slot.memory[1].array.fill(0)
        results = side.binding.run()
        if results is side.in_place:
            for slot in slots:
                slot.memory.reverse()
            return self._visible
        return self._carry(side, results)

    def close(self) -> None:
        while self._sides:
            self._sides.popitem()[1].binding.close()
        self._inputs, self._outputs, self._optional_inputs, self._visible = (), (), {}, []

    def _bind(self, key: object) -> _Side:
        instance = self._instance
        if len(self._sides) == 2:
            self._sides.pop(next(iter(self._sides))).binding.close()
        values = {
            slot.port.name: slot.memory[0].tensor(slot.port, slot.shape).array
            for slot in instance.slots
            if slot.shape is not None
        }
        rooms = {
            index: slot.memory[1].array
            for (index, _), slot in zip(instance.carried.pairs, instance.slots, strict=True)
        }
        signature, given, bound = instance.carried.signature, iter(self._inputs), iter(self._outputs)
        inputs = [values.pop(port.name) if port.name in values else next(given) for port in signature.inputs]
        outputs = [rooms[index] if index in rooms else next(bound) for index in range(len(signature.outputs))]
        if optional := {**self._optional_inputs, **values}:
            binding = instance.inner.bind_optional(inputs, outputs, optional)
        else:
            binding = instance.inner.bind(inputs, outputs)
        self._sides[key] = _Side(binding, [piece for slot in instance.slots for piece in slot.memory])
        return self._sides[key]

    def _carry(self, side: _Side, results: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        indices = [index for index, _ in self._instance.carried.pairs]
        state = [(slot, results[index]) for slot, index in zip(self._instance.slots, indices, strict=True)]
        for slot, result in state:
            slot.check(result)
        if sum(result.nbytes - slot.first_bytes for slot, result in state) > MAX_GROWTH_BYTES:
            raise BudgetExceededError(
                f"the state would grow by more than {size(MAX_GROWTH_BYTES)}; call reset_state"
            )
        settled = all(
            result.shape == slot.shape and result.ctypes.data == slot.memory[1].address
            for slot, result in state
        )
        for slot, result in state:
            slot.take(result)
        visible = [result for index, result in enumerate(results) if index not in indices]
        # The same list for both sides tells the worker that nothing has moved.
        if list(map(_place, visible)) != list(map(_place, self._visible)):
            self._visible = visible
            for other in self._sides.values():
                other.in_place = None
        side.in_place = results if settled else None
        return self._visible


def _place(array: NDArray[Any]) -> object:
    return array.ctypes.data, array.shape, array.strides
