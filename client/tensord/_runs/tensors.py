"""The buffers of all of an executor's ports, and their form in a run's record and its reply."""

from msgspec.structs import replace

from tensord._answers import Placement
from tensord._claims import Claims
from tensord._runs.buffers import PortBuffer
from tensord_shm.errors import InvalidArgumentError, ProtocolError
from tensord_shm.protocol import runs
from tensord_shm.specs import PortSpec, Shape

Picture = tuple[tuple[PortSpec, Shape] | None, Placement | None]
"""The input that held a picture, and where a frame was placed in it."""


class ExecutorTensors:
    """Only the call that has the executor's turn changes it.

    What it remembers for speed is forgotten before a change and not after, so that no interrupt leaves it stale.
    """

    def __init__(self, inputs: list[PortBuffer], outputs: list[PortBuffer]) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.optional_inputs: dict[int, PortBuffer] = {}
        """Those that are set, by their place among the signature's."""
        self.has_run = False
        """Whether the outputs hold the result of a run."""
        self.plain_entries: bytes | None = None
        """The port entries if only the executor's own memory is bound, so that a run is nothing but its record.
        Otherwise empty, and None until `review`."""
        self.output_shapes = b""
        """As the latest reply gave them."""
        self._entries = b""
        self._picture: Picture | None = None
        """Of the latest run, if it had a frame."""

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(buffer.shape for buffer in self.inputs)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.inputs + self.outputs)

    def picture(self) -> Picture:
        """Without a frame, the first input is taken to hold it."""
        return self._picture or (next(((first.spec, first.shape) for first in self.inputs), None), None)

    def set_input(self, index: int, new: PortBuffer) -> None:
        old = self.inputs[index]
        if new.shape != old.shape or new.own is not old.own or new.given is not old.given:
            self.plain_entries, self._entries = None, b""
        elif bool(new.frame) != bool(old.frame):
            self.plain_entries = None
        self.inputs[index] = new

    def set_optional_input(self, index: int, new: PortBuffer | None) -> None:
        old = self.optional_inputs.get(index)
        if not (old and new and old.own is new.own and old.shape == new.shape):
            self.plain_entries, self._entries = None, b""
        if new:
            self.optional_inputs[index] = new
        else:
            self.optional_inputs.pop(index, None)

    def set_output(self, index: int, new: PortBuffer) -> None:
        if new.given is not self.outputs[index].given:
            self.has_run = False
        self.plain_entries, self._entries = None, b""
        self.outputs[index] = new

    def entries(self) -> bytes:
        """The port entries of the next record."""
        if not self._entries:
            inputs = [buffer.entry(buffer.shape) for buffer in self.inputs]
            outputs = [buffer.entry(()) for buffer in self.outputs]
            optional = map(self.optional_inputs.get, range(max(self.optional_inputs, default=-1) + 1))
            given = [buffer.entry(buffer.shape) if buffer else runs.DEFAULT_ENTRY for buffer in optional]
            self._entries = runs.encode_ports(inputs + outputs + given)
        return self._entries

    def review(self) -> None:
        """Find out whether the next run is a plain one."""
        buffers = self.inputs + self.outputs
        if any(each.given or each.frame or each.destination is not None for each in buffers):
            self.plain_entries = b""
        else:
            self._picture = None
            self.plain_entries = self.entries()

    def wanted_claims(self) -> dict[Claims, bool]:
        """On the application's memory that the next run uses, and whether the run writes it."""
        wanted = {}
        for buffer in self.inputs:
            if memory := buffer.frame[0]._open() if buffer.frame else buffer.given:
                wanted[memory._open().claims] = False
        for buffer in self.outputs:
            if buffer.given:
                wanted[buffer.given._open().claims] = True
        return wanted

    def stage_inputs(self) -> list[bytes]:
        """Copy what the worker may not map, and return the record's frame entries."""
        frames = []
        self._picture = None
        for index, buffer in reversed(list(enumerate(self.inputs))):
            if buffer.given and not buffer.given.zero_copy:
                buffer.given._before_reading(buffer.nbytes)
            elif buffer.frame:
                frame, conversion = buffer.frame
                memory = frame._open()
                memory._before_reading(frame.nbytes)
                frames.append(runs.FRAME.pack(index, memory._open().handle.number, conversion.record))
                self._picture = ((buffer.spec, buffer.shape), conversion.placement)
        return frames

    def take_output_shapes(self, encoded: bytes) -> None:
        if encoded == self.output_shapes:
            return
        shapes = runs.decode_shapes(encoded)
        if len(shapes) != len(self.outputs):
            raise ProtocolError(f"the worker reported {len(shapes)} outputs, not {len(self.outputs)}")
        self.output_shapes = b""
        self.outputs = [
            replace(buffer, shape=shape) for buffer, shape in zip(self.outputs, shapes, strict=True)
        ]
        self.output_shapes = encoded

    def deliver_outputs(self) -> None:
        """Copy them to memory that the worker may not map, and to the arrays of `set_output`."""
        for buffer in self.outputs:
            if buffer.given and not buffer.given.zero_copy:
                buffer.given._after_writing(buffer.nbytes)
            if (destination := buffer.destination) is not None:
                if destination.shape != buffer.shape:
                    raise InvalidArgumentError(
                        f"output {buffer.spec.name!r} has the shape {buffer.shape}, "
                        f"but set_output was given an array of {destination.shape}"
                    )
                destination[...] = buffer.view()

    def release(self) -> None:
        self.has_run = False
        self.inputs, self.outputs, self.optional_inputs = [], [], {}
