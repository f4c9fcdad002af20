"""A run's port entries, checked and turned into regions. Made once, and reused while the entries stay the same."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tensord_daemon.worker.mapping import Mapping, zeroed_region
from tensord_daemon.worker.regions import MappedRegion
from tensord_shm.errors import (
    BudgetExceededError,
    BufferTooSmallError,
    InvalidArgumentError,
    NotFoundError,
    ProtocolError,
)
from tensord_shm.protocol import runs
from tensord_shm.specs import ALIGNMENT, PortSpec, Shape, Signature


@dataclass(eq=False, slots=True)
class RunBuffers:
    inputs: list[MappedRegion]
    outputs: list[MappedRegion]
    """Flat bytes."""
    mappings: tuple[Mapping, ...] = ()
    """Of each input, then of each output, then of each optional input that is given."""
    dma_bufs: tuple[Mapping, ...] = ()
    batch_key: Hashable = None
    """Runs of one model can be merged if their buffers have the same key, unless that is None."""
    optional_inputs: dict[str, MappedRegion] = field(default_factory=dict)
    """Those that the run gives."""
    input_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.input_bytes = sum(region.nbytes for region in self.inputs)


def find_mapping(memories: dict[int, Mapping], handle: int) -> Mapping:
    if (mapping := memories.get(handle)) is None:
        raise NotFoundError(f"this connection has no memory with the handle {handle}")
    return mapping


def client_buffers(
    ports: bytes, signature: Signature, memories: dict[int, Mapping], allowed_input_bytes: int
) -> RunBuffers:
    """The buffers that a run record's port entries name, in the memory of its connection."""
    entries = runs.decode_ports(ports)
    count = len(signature.inputs)
    end = count + len(signature.outputs)
    if not end <= len(entries) <= end + len(signature.optional_inputs):
        raise ProtocolError(
            f"the run record has {len(entries)} port entries, but the model has "
            f"{count} inputs and {len(signature.outputs)} outputs"
        )
    optional = [
        pair for pair in zip(signature.optional_inputs, entries[end:], strict=False) if pair[1].memory
    ]
    entries[end:] = [entry for _, entry in optional]
    mappings = tuple(find_mapping(memories, entry.memory) for entry in entries)
    windows = [_window(entry, mapping) for entry, mapping in zip(entries, mappings, strict=True)]

    inputs = [_input(*each) for each in zip(signature.inputs, entries, windows, strict=False)]
    given = {
        spec.name: _input(spec, entry, window)
        for (spec, entry), window in zip(optional, windows[end:], strict=True)
    }
    if (total := sum(region.nbytes for region in inputs)) > allowed_input_bytes:
        raise BudgetExceededError(
            f"inputs of {total} bytes are over the {allowed_input_bytes} admitted; send Resize first"
        )

    for index, spec in enumerate(signature.outputs, count):
        if not mappings[index].writable:
            raise InvalidArgumentError(f"output {spec.name!r} is bound to read-only memory")
        if not spec.dynamic:
            _check_room("output", spec, spec.shape, windows[index])
        if any(windows[index].overlaps(other) for other in windows[:index] + windows[end:]):
            raise InvalidArgumentError(f"output {spec.name!r} overlaps the memory of another port")
    dma_bufs = tuple(mapping for mapping in dict.fromkeys(mappings) if mapping.dma_buf)
    return RunBuffers(inputs, windows[count:end], mappings, dma_bufs, optional_inputs=given)


def private_buffers(
    signature: Signature, shapes: Sequence[Shape], output_bytes: Sequence[int] = ()
) -> RunBuffers:
    """Zeroed memory of the worker's own. Without `output_bytes`, each output has room for its default shape."""
    inputs = zip(signature.inputs, shapes, strict=True)
    sizes = output_bytes or [spec.nbytes(spec.default_shape) for spec in signature.outputs]
    return RunBuffers(
        [zeroed_region(spec.nbytes(shape)).tensor(spec, shape) for spec, shape in inputs],
        [zeroed_region(nbytes) for nbytes in sizes],
    )


def default_buffers(signature: Signature) -> RunBuffers:
    return private_buffers(signature, [spec.default_shape for spec in signature.inputs])


def _input(spec: PortSpec, entry: runs.PortEntry, window: MappedRegion) -> MappedRegion:
    spec.check_shape(entry.shape)
    _check_room("input", spec, entry.shape, window)
    return window.tensor(spec, entry.shape)


def _window(entry: runs.PortEntry, mapping: Mapping) -> MappedRegion:
    if entry.offset + entry.nbytes > mapping.nbytes:
        raise BufferTooSmallError(
            f"memory {entry.memory} has {mapping.nbytes} bytes, too few for {entry.nbytes} at offset {entry.offset}"
        )
    if entry.offset % ALIGNMENT:
        raise InvalidArgumentError(
            f"a tensor must start at a multiple of {ALIGNMENT} bytes, not {entry.offset}"
        )
    return mapping.region.part(entry.offset, entry.nbytes)


def _check_room(side: str, spec: PortSpec, shape: Shape, window: MappedRegion) -> None:
    if (needed := spec.nbytes(shape)) > window.nbytes:
        raise BufferTooSmallError(
            f"{side} {spec.name!r} needs {needed} bytes, but its memory has {window.nbytes}"
        )
