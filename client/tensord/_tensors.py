"""Where all of an executor's tensors are, and a run on them: its record, its copies and the shapes it leaves."""

from tensord._link.runner import Runner
from tensord._link.session import Session
from tensord._memory import Memory
from tensord._ports import Binding
from tensord._preprocess import Placement
from tensord_shm.errors import InvalidArgumentError, ProtocolError
from tensord_shm.protocol import runs
from tensord_shm.specs import PortSpec, Shape

_REPLY_BYTES = runs.REPLY.size

Picture = tuple[tuple[PortSpec, Shape] | None, Placement | None]
"""The input that held a picture, and where a frame was placed in it."""


class Tensors:
    """Only the holder of the runner's guard changes anything."""

    def __init__(
        self, session: Session, runner: Runner, inputs: list[Binding], outputs: list[Binding]
    ) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.has_run = False
        self._session = session
        self._runner = runner
        self._entries = b""
        """The port entries of the next run, or empty if a binding has changed."""
        self._plain = True
        """Only the executor's own memory is bound, so a run is nothing but its record."""
        self._shapes = b""
        """Of the outputs, as the latest reply gave them."""
        self._picture: Picture | None = None
        """Of the latest run, if it had a frame."""

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(binding.shape for binding in self.inputs)

    @property
    def nbytes(self) -> int:
        return sum(binding.spec.nbytes(binding.shape) for binding in self.inputs + self.outputs)

    def picture(self) -> Picture:
        """Without a frame, the first input is taken to hold it."""
        return self._picture or (next(((first.spec, first.shape) for first in self.inputs), None), None)

    def resize(
        self, binding: Binding, shape: Shape, memory: Memory | None, *, for_frame: bool = False
    ) -> None:
        """Give an input a shape and its memory, or change nothing."""
        spec = binding.spec
        if shape != binding.shape:
            spec.check_shape(shape)
        if memory:
            binding.check_room("input", shape, memory.nbytes)
        if shape != binding.shape:
            shapes = tuple(shape if other is binding else other.shape for other in self.inputs)
            self._runner.admit(
                shapes, sum(other.spec.nbytes(size) for other, size in zip(self.inputs, shapes, strict=True))
            )
        # An abandoned run may yet convert its frame into this memory, over what the caller is about to write.
        endangered = binding.frame and not for_frame and self._runner.pending
        if endangered or (not memory and spec.nbytes(shape) > binding.own_bytes):
            binding.grow(self._session, 0 if memory else spec.nbytes(shape))
            self._entries = b""
        if shape != binding.shape or memory is not binding.given:
            binding.shape, binding.given = shape, memory
            self._entries = b""

    def redirect(self, output: Binding, memory: Memory) -> None:
        if output.given is not memory:
            output.given = memory
            self._entries = b""
            self.has_run = False

    def review(self) -> None:
        """Call it after any change to a binding."""
        self._plain = not any(
            each.given or each.frame or each.destination is not None for each in self.inputs + self.outputs
        )

    def release(self) -> None:
        self.inputs, self.outputs, self.has_run = [], [], False

    def run(self, deadline: int) -> None:
        runner = self._runner
        self.has_run = False
        runner.prepare(deadline)
        if not self._entries:
            self._encode_entries()
        if self._plain:
            self._picture = None
            reply = runner.exchange(runs.RUN, 0, self._entries, deadline)
            if reply[1] != runs.OK or reply[_REPLY_BYTES:] != self._shapes:
                self._complete(reply, deadline)
        else:
            self._run_on_shared_memory(deadline)
        self.has_run = True

    def _run_on_shared_memory(self, deadline: int) -> None:
        frames = []
        reads = [
            (binding.given, binding.spec.nbytes(binding.shape)) for binding in self.inputs if binding.given
        ]
        self._picture = None
        for index, binding in reversed(list(enumerate(self.inputs))):
            if binding.frame:
                frame, conversion = binding.frame
                memory = frame._open()
                reads.append((memory, frame.nbytes))
                frames.append(runs.FRAME.pack(index, memory._open().handle.number, conversion.record))
                self._picture = ((binding.spec, binding.shape), conversion.placement)
        writes = [(binding.given, True) for binding in self.outputs if binding.given]
        wanted = [*((memory, False) for memory, _ in reads), *writes]
        runner = self._runner
        try:
            runner.claim(wanted)
            for memory, nbytes in reads:
                memory._before_reading(nbytes)
            reply = runner.exchange(runs.RUN, len(frames), b"".join(frames) + self._entries, deadline)
            self._complete(reply, deadline)
        finally:
            runner.unclaim(wanted)

        for binding in self.outputs:
            if binding.given:
                binding.given._after_writing(binding.spec.nbytes(binding.shape))
            if (destination := binding.destination) is not None:
                if destination.shape != binding.shape:
                    raise InvalidArgumentError(
                        f"output {binding.spec.name!r} has the shape {binding.shape}, "
                        f"but set_output was given an array of {destination.shape}"
                    )
                destination[...] = binding.view()

    def _complete(self, reply: bytes, deadline: int) -> None:
        if (shapes := reply[_REPLY_BYTES:]) != self._shapes:
            decoded = runs.decode_shapes(shapes)
            if len(decoded) != len(self.outputs):
                raise ProtocolError(f"the worker reported {len(decoded)} outputs, not {len(self.outputs)}")
            for binding, shape in zip(self.outputs, decoded, strict=True):
                binding.shape = shape
            self._shapes = shapes
        if reply[1] == runs.TOO_SMALL:
            self._entries = b""
            for binding in self.outputs:
                if binding.given:
                    binding.check_room("output", binding.shape, binding.given.nbytes)
                elif (needed := binding.spec.nbytes(binding.shape)) > binding.own_bytes:
                    binding.grow(self._session, needed, deadline / 1e9)
            self._encode_entries()
            if self._runner.exchange(runs.COLLECT, 0, self._entries, deadline)[1] != runs.OK:
                raise ProtocolError("the worker asked twice for larger outputs")

    def _encode_entries(self) -> None:
        entries = [binding.entry(binding.shape) for binding in self.inputs]
        self._entries = runs.encode_ports(entries + [binding.entry(()) for binding in self.outputs])
