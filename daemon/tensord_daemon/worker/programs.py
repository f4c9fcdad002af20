"""Applies the options that mean the same on every device, `shapes` and `state`, to what a driver has compiled."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from tensord_daemon.worker.state.carrying import CarryingInstance, find_carried
from tensord_drivers import CompileOptions, Instance, Program
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.specs import Cost, PortSpec, Shape, Signature
from tensord_shm.text import choices


def with_options(program: Program, options: CompileOptions) -> Program:
    """The program as clients see it. Closing either closes both."""
    return _AdaptedProgram(program, options) if options.shapes or options.state else program


def with_state(program: Program, options: CompileOptions) -> Sequence[Signature]:
    """If `with_options` hides ports of the program, its signatures with them."""
    return _starting_from(program.signatures, options.shapes) if options.state else ()


class _AdaptedProgram(Program):
    def __init__(self, program: Program, options: CompileOptions) -> None:
        self._program = program
        self._carries = bool(options.state)
        self._carried = find_carried(_starting_from(program.signatures, options.shapes), options.state)
        self.signatures = [carried.visible for carried in self._carried]
        self.stateful = program.stateful or self._carries
        self.backend = program.backend
        self.weight_bytes = program.weight_bytes
        self.defines_outputs = program.defines_outputs
        self.copies_weights = program.copies_weights
        self.on_fallback = program.on_fallback
        self.may_be_slower = program.may_be_slower
        self.metadata = program.metadata
        self.warnings = program.warnings

    def instantiate(self, signature: int) -> Instance:
        instance = self._program.instantiate(signature)
        return (
            CarryingInstance(self._program, self._carried, signature, instance) if self._carries else instance
        )

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        carried = self._carried[signature]
        return carried.added_to(self._program.cost(signature, carried.all_shapes(shapes)))

    def export(self) -> bytes | None:
        return self._program.export()

    def close(self) -> None:
        self._program.close()


def _starting_from(signatures: Sequence[Signature], shapes: Mapping[str, Shape]) -> list[Signature]:
    """A shape applies to each input of that name that takes it, and some input must."""
    inputs = [port for signature in signatures for port in signature.inputs]
    started: dict[PortSpec, PortSpec] = {}
    for name, shape in shapes.items():
        if not (named := [port for port in inputs if port.name == name]):
            advice = choices(name, dict.fromkeys(port.name for port in inputs))
            raise InvalidArgumentError(f"shapes names the input {name!r}, which the model lacks; {advice}")
        if not (takers := [port for port in named if port.takes(shape)]):
            named[0].check_shape(shape)
        started |= {port: replace(port, default_shape=shape) for port in takers}
    return [
        replace(each, inputs=tuple(started.get(port, port) for port in each.inputs)) for each in signatures
    ]
