"""Tensors as the planner sees them: where their bytes lie, and what they stand for."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensord_drivers.model.arithmetic import BYTES, RANGES, Scaling
from tensord_drivers.model.refusals import UnsupportedOperationError
from tensord_native.packing import Array
from tensord_shm.specs import ALIGNMENT, ITEM_SIZES, QuantParams, Shape

MAX_TENSOR_BYTES = 1 << 30
"""Keeps every size and offset within the steps' 32-bit fields."""


def aligned_bytes(count: int) -> Array:
    memory = np.zeros(count + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:count]


def check_size(nbytes: int, what: str) -> None:
    if nbytes > MAX_TENSOR_BYTES:
        raise UnsupportedOperationError(
            f"{what} would take {nbytes:,} bytes, and the limit is {MAX_TENSOR_BYTES:,}"
        )


@dataclass(eq=False)
class Buffer:
    nbytes: int
    data: Array | None = None
    """A constant's bytes."""


@dataclass(frozen=True, kw_only=True)
class Value:
    """Contiguous elements that fill a buffer."""

    buffer: Buffer
    shape: Shape
    dtype: str
    flipped: bool = False
    """The top bit of each byte is inverted: int8 is stored as uint8 or the reverse, as the kernels prefer."""
    quantization: QuantParams | None = None

    @classmethod
    def allocate(cls, shape: Shape, dtype: str) -> Value:
        if 0 in shape:
            raise UnsupportedOperationError(f"a tensor of shape {shape} is empty")
        nbytes = math.prod(shape) * ITEM_SIZES[dtype]
        check_size(nbytes, f"a tensor of shape {shape}")
        return cls(buffer=Buffer(nbytes), shape=shape, dtype=dtype)

    @classmethod
    def constant(cls, array: Array) -> Value:
        """An aligned copy."""
        data = aligned_bytes(array.nbytes)
        data.view(array.dtype).reshape(array.shape)[...] = array
        return cls(buffer=Buffer(array.nbytes, data), shape=array.shape, dtype=array.dtype.name)

    def like(self, shape: Shape) -> Value:
        """New memory for the same kind of elements."""
        return replace(self, buffer=Value.allocate(shape, self.dtype).buffer, shape=shape)

    def reshaped(self, *shape: int) -> Value:
        assert math.prod(shape) == self.size
        return replace(self, shape=shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def stored(self) -> str:
        return BYTES[self.dtype == "int8"] if self.flipped else self.dtype

    @property
    def offset(self) -> int:
        """What turns a stored element into its value."""
        return RANGES[self.dtype][0] - RANGES[self.stored][0]

    @property
    def flip(self) -> int:
        """What to XOR into a stored byte to make it unsigned, or back."""
        return 0x80 if self.stored == "int8" else 0

    @cached_property
    def scaling(self) -> Scaling:
        return Scaling.of(self.dtype, self.quantization)

    @property
    def scale(self) -> np.float32:
        return self.scaling.scale

    @property
    def zero_point(self) -> int:
        return self.scaling.zero_point

    @property
    def stored_zero(self) -> int:
        """The stored element that stands for zero."""
        return self.zero_point - self.offset

    def view(self) -> View:
        strides = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return View(self, self.shape, strides)


@dataclass(frozen=True)
class View:
    """Some of a value's elements. Strides and the start count elements."""

    value: Value
    shape: Shape
    strides: tuple[int, ...]
    start: int = 0

    @property
    def buffer(self) -> Buffer:
        return self.value.buffer

    def select(self, axis: int, indices: range) -> View:
        assert (
            not indices
            or 0 <= min(indices[0], indices[-1]) <= max(indices[0], indices[-1]) < self.shape[axis]
        )
        return View(
            self.value,
            (*self.shape[:axis], len(indices), *self.shape[axis + 1 :]),
            (*self.strides[:axis], self.strides[axis] * indices.step, *self.strides[axis + 1 :]),
            self.start + self.strides[axis] * indices.start,
        )

    def permuted(self, axes: Shape) -> View:
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return View(self.value, shape, strides, self.start)

    def broadcast(self, shape: Shape) -> View:
        own = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return View(self.value, shape, (0,) * (len(shape) - len(own)) + own, self.start)
