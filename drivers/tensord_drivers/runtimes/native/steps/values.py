"""Tensors as the planner sees them: where their bytes lie, and what they stand for."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from tensord_native.packing import Array
from tensord_shm.specs import ALIGNMENT, ITEM_SIZES, QuantParams, Shape

BYTES = ("int8", "uint8")
QUANTIZED = (*BYTES, "int16")
RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767)}

MAX_TENSOR_BYTES = 1 << 30
"""Keeps every size and offset within the steps' 32-bit fields."""


class RefusalError(Exception):
    """Why an operation cannot be planned, worded to follow its name."""


class UnsupportedError(RefusalError):
    """The operation may be sound, but the engine does not run it."""


class MalformedError(RefusalError):
    """The operation contradicts itself or its tensors."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise MalformedError(reason)


def check_size(nbytes: int, what: str) -> None:
    if nbytes > MAX_TENSOR_BYTES:
        raise UnsupportedError(f"{what} would take {nbytes:,} bytes, and the limit is {MAX_TENSOR_BYTES:,}")


def aligned_bytes(count: int) -> Array:
    memory = np.zeros(count + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:count]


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
            raise UnsupportedError(f"a tensor of shape {shape} is empty")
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

    @property
    def scale(self) -> np.float32:
        return np.float32(self._per_tensor().scales[0])

    @property
    def zero_point(self) -> int:
        zero_point = self._per_tensor().zero_points[0]
        low, high = RANGES[self.dtype]
        require(low <= zero_point <= high, f"the zero point {zero_point} does not fit {self.dtype}")
        if self.dtype == "int16" and zero_point:
            raise UnsupportedError("int16 needs a zero point of 0")
        return zero_point

    @property
    def stored_zero(self) -> int:
        """The stored element that stands for zero."""
        return self.zero_point - self.offset

    def _per_tensor(self) -> QuantParams:
        if self.quantization is None:
            raise UnsupportedError(f"its {self.dtype} tensors are not quantized")
        if len(self.quantization.scales) > 1:
            raise UnsupportedError("only weights can be quantized per channel")
        return self.quantization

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

    def array(self) -> Array:
        """The elements of a constant."""
        size = self.value.itemsize
        strides = [
            stride * size if count > 1 else 0 for stride, count in zip(self.strides, self.shape, strict=True)
        ]
        return np.ndarray(self.shape, self.value.dtype, self.value.buffer.data, self.start * size, strides)
