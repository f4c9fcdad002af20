"""A model's inputs and outputs, and the memory that an executor has bound to them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord._link.session import Session
from tensord._memory import Frame, Memory, Region
from tensord._preprocess import Conversion
from tensord_shm.errors import BufferTooSmallError, InvalidArgumentError, NotFoundError
from tensord_shm.protocol import runs
from tensord_shm.specs import ALIGNMENT, PortSpec, QuantParams, Shape, Signature
from tensord_shm.text import choices

Key = int | str | None

_SMALLEST_DYNAMIC_OUTPUT = 4096


@dataclass(frozen=True)
class Port:
    """An input or output of a model."""

    name: str
    index: int
    dtype: np.dtype[Any]
    shape: Shape
    """-1 where dynamic."""
    quantization: QuantParams | None
    zero_copy: bool
    """Whether the runtime itself reads or writes the shared memory."""


def ports_of(specs: Sequence[PortSpec]) -> tuple[Port, ...]:
    return tuple(
        Port(spec.name, index, np.dtype(spec.dtype), spec.shape, spec.quantization, spec.zero_copy)
        for index, spec in enumerate(specs)
    )


def find(names: Sequence[str], key: Key, what: str) -> int:
    """The index of a port or signature. Without a key, the first."""
    if isinstance(key, str):
        if key not in names:
            raise NotFoundError(f"the model has no {what} named {key!r}; {choices(key, names)}")
        return names.index(key)
    try:
        index = 0 if key is None else operator.index(key)
    except TypeError:
        raise InvalidArgumentError(
            f"an {what} is chosen by its index or its name, not by {type(key).__name__}"
        ) from None
    if not -len(names) <= index < len(names):
        raise NotFoundError(f"the model has no {what} {index}: it has {len(names)}")
    return index % len(names)


class Binding:
    """Where one port's tensor is: in the executor's own memory, or in memory that the application gave."""

    def __init__(self, spec: PortSpec, region: Region, offset: int, nbytes: int) -> None:
        self.spec = spec
        self.shape = spec.default_shape
        self.given: Memory | None = None
        self.frame: tuple[Frame, Conversion] | None = None
        """What the worker fills an input from."""
        self.destination: NDArray[Any] | None = None
        """What an output is copied to."""
        self.own(region, offset, nbytes)

    def own(self, region: Region, offset: int, nbytes: int) -> None:
        self._region = region
        self._offset = offset
        self.own_bytes = nbytes
        self._view: NDArray[Any] | None = None

    def entry(self, shape: Shape) -> runs.PortEntry:
        if self.given:
            return runs.PortEntry(self.given._open().handle.number, 0, self.given.nbytes, shape)
        return runs.PortEntry(self._region.handle.number, self._offset, self.own_bytes, shape)

    def view(self) -> NDArray[Any]:
        if self.given:
            return self._shaped(self.given.array)
        if self._view is None or self._view.shape != self.shape:
            self._view = self._shaped(self._region.array[self._offset :])
        return self._view

    def check_room(self, side: str, shape: Shape, nbytes: int) -> None:
        if (needed := self.spec.nbytes(shape)) > nbytes:
            raise BufferTooSmallError(
                f"{side} {self.spec.name!r} needs {needed} bytes for {self.spec.dtype} {shape}, "
                f"but the memory has {nbytes}"
            )

    def grow(self, session: Session, nbytes: int, deadline: float = float("inf")) -> None:
        """Move to new memory of the executor's own, with room to spare if it has to grow again and again."""
        nbytes = _aligned(max(nbytes, self.own_bytes * 3 // 2))
        self.own(Region.allocate(session, nbytes, deadline), 0, nbytes)

    def _shaped(self, buffer: NDArray[np.uint8]) -> NDArray[Any]:
        return buffer[: self.spec.nbytes(self.shape)].view(self.spec.dtype).reshape(self.shape)


def bind_defaults(session: Session, signature: Signature) -> tuple[list[Binding], list[Binding]]:
    """Bindings for all ports, in one piece of memory."""
    sizes = [_aligned(spec.nbytes(spec.default_shape)) for spec in signature.inputs]
    for spec in signature.outputs:
        sizes.append(_aligned(max(spec.nbytes(spec.default_shape), _SMALLEST_DYNAMIC_OUTPUT * spec.dynamic)))
    region = Region.allocate(session, max(sum(sizes), ALIGNMENT))
    bindings = []
    offset = 0
    for spec, nbytes in zip((*signature.inputs, *signature.outputs), sizes, strict=True):
        bindings.append(Binding(spec, region, offset, nbytes))
        offset += nbytes
    return bindings[: len(signature.inputs)], bindings[len(signature.inputs) :]


def as_tensor(spec: PortSpec, value: Any) -> NDArray[Any]:
    """An array must have the port's dtype: a silent cast of pixels or of quantized values is a wrong answer."""
    if isinstance(value, int | float | complex | list | tuple) and not isinstance(value, np.generic):
        try:
            natural = np.asarray(value)
            exact = natural.astype(spec.dtype)
            if exact.dtype.kind in "fc" or np.array_equal(exact, natural):
                return exact
        except (TypeError, ValueError, OverflowError):
            pass
        raise InvalidArgumentError(f"input {spec.name!r} takes {spec.dtype}, which cannot hold these values")
    array = np.asarray(value)
    if array.dtype != spec.dtype:
        quantize = spec.quantization and array.dtype.kind == "f"
        advice = "port.quantization.quantize(array)" if quantize else f"array.astype({spec.dtype!r})"
        raise InvalidArgumentError(f"input {spec.name!r} takes {spec.dtype}, not {array.dtype}; try {advice}")
    return array


def _aligned(nbytes: int) -> int:
    return max(nbytes + -nbytes % ALIGNMENT, ALIGNMENT)
