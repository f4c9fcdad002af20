"""Where the tensor of each of an executor's ports is."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensord._calls import Call
from tensord._link.session import DaemonSession
from tensord._memory import Frame, Memory, Region
from tensord._preprocess import Conversion
from tensord_shm.errors import BufferTooSmallError
from tensord_shm.protocol import runs
from tensord_shm.specs import ALIGNMENT, PortSpec, Shape, Signature

_SMALLEST_DYNAMIC_OUTPUT = 4096


class OwnMemory:
    """The part of the executor's own memory that belongs to one port."""

    def __init__(self, region: Region, offset: int, nbytes: int) -> None:
        self.region = region
        self.offset = offset
        self.nbytes = nbytes
        self._view: NDArray[Any] | None = None

    @classmethod
    def allocate(cls, session: DaemonSession, nbytes: int, call: Call) -> OwnMemory:
        return cls(Region.allocate(session, _aligned(nbytes), call), 0, _aligned(nbytes))

    def view(self, spec: PortSpec, shape: Shape) -> NDArray[Any]:
        view = self._view
        if view is None or view.shape != shape:
            view = self._view = _shaped(self.region.array[self.offset :], spec, shape)
        return view

    def successor(self, session: DaemonSession, nbytes: int, call: Call) -> OwnMemory:
        """New memory that holds `nbytes`. If that is more, it has room to spare, in case it grows again."""
        nbytes = _aligned(max(nbytes, self.nbytes * 3 // 2)) if nbytes > self.nbytes else self.nbytes
        return OwnMemory.allocate(session, nbytes, call)


class PortBuffer(msgspec.Struct, frozen=True, eq=False):
    """It never changes but is replaced, in one step, so that no interrupt leaves a port half moved."""

    spec: PortSpec
    shape: Shape
    """An input's present one, or an output's in the latest run."""
    own: OwnMemory
    given: Memory | None = None
    """The application's memory, which is used in place of `own`."""
    frame: tuple[Frame, Conversion] | None = None
    """What the worker fills an input from."""
    destination: NDArray[Any] | None = None
    """What an output is copied to."""

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes(self.shape)

    def view(self) -> NDArray[Any]:
        if self.given:
            return _shaped(self.given.array, self.spec, self.shape)
        return self.own.view(self.spec, self.shape)

    def entry(self, shape: Shape) -> runs.PortEntry:
        if self.given:
            return runs.PortEntry(self.given._open().handle.number, 0, self.given.nbytes, shape)
        return runs.PortEntry(self.own.region.handle.number, self.own.offset, self.own.nbytes, shape)


def check_room(side: str, spec: PortSpec, shape: Shape, nbytes: int) -> None:
    if (needed := spec.nbytes(shape)) > nbytes:
        raise BufferTooSmallError(
            f"{side} {spec.name!r} needs {needed} bytes for {spec.dtype} {shape}, but the memory has {nbytes}"
        )


def allocate_buffers(
    session: DaemonSession, signature: Signature, call: Call
) -> tuple[list[PortBuffer], list[PortBuffer]]:
    """For all inputs and all outputs, at their default shapes, in one piece of memory."""
    sizes = [_aligned(spec.nbytes(spec.default_shape)) for spec in signature.inputs]
    for spec in signature.outputs:
        sizes.append(_aligned(max(spec.nbytes(spec.default_shape), _SMALLEST_DYNAMIC_OUTPUT * spec.dynamic)))
    region = Region.allocate(session, max(sum(sizes), ALIGNMENT), call)
    buffers = []
    offset = 0
    for spec, nbytes in zip((*signature.inputs, *signature.outputs), sizes, strict=True):
        buffers.append(PortBuffer(spec, spec.default_shape, OwnMemory(region, offset, nbytes)))
        offset += nbytes
    return buffers[: len(signature.inputs)], buffers[len(signature.inputs) :]


def _shaped(memory: NDArray[np.uint8], spec: PortSpec, shape: Shape) -> NDArray[Any]:
    return memory[: spec.nbytes(shape)].view(spec.dtype).reshape(shape)


def _aligned(nbytes: int) -> int:
    return max(nbytes + -nbytes % ALIGNMENT, ALIGNMENT)
