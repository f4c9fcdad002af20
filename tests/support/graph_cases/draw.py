"""The randomness and the records that generators of cases share."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Case:
    inputs: list
    oracle: object
    """From the inputs, with floats as float64, to the output or a list of them."""
    attributes: dict = field(default_factory=dict)
    fixed_axes: tuple = ()
    """Those that the operation cannot have dynamic."""


@dataclass
class Fixed:
    """An input that must be a constant."""

    array: np.ndarray


@dataclass
class Weights:
    """An input whose shape is fixed, and which may be quantized along `axis`."""

    array: np.ndarray
    axis: int = 0


def fixed(values):
    return Fixed(np.array(values, np.int32))


ACTIVATIONS = {"none": lambda x: x, "relu": lambda x: np.maximum(x, 0), "relu6": lambda x: np.clip(x, 0, 6)}


class Draw:
    def __init__(self, seed, floats_only=False):
        self.rng = np.random.default_rng(seed)
        self.floats_only = floats_only

    def integer(self, low, high):
        """Both ends included."""
        return int(self.rng.integers(low, high + 1))

    def integers(self, count, low, high):
        return [self.integer(low, high) for _ in range(count)]

    def real(self, low, high):
        return float(np.float32(self.rng.uniform(low, high)))

    def flag(self):
        return bool(self.integer(0, 1))

    def choice(self, options):
        return list(options)[self.integer(0, len(options) - 1)]

    def shape(self, min_rank=1, max_rank=5):
        return tuple(self.integers(self.integer(min_rank, max_rank), 1, 4))

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def axes(self, rank):
        """Distinct, in any order, some counted from the end."""
        chosen = self.rng.permutation(rank)[: self.integer(1, rank)]
        return [int(axis) - rank * self.flag() for axis in chosen]

    def floats(self, shape, low=-4, high=4):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def dtype(self, *others):
        """Of numbers: float32 half of the time."""
        if self.floats_only or self.flag():
            return "float32"
        return self.choice(others or ("int32", "int64", "int8", "uint8", "int16"))

    def numbers(self, shape, dtype, low=-4, high=4):
        if dtype == "float32":
            return self.floats(shape, low, high)
        return np.asarray(self.rng.integers(low, high + 1, shape)).astype(dtype)

    def data(self, shape):
        """Something to move about."""
        return self.numbers(shape, self.dtype("int32", "int64", "int8", "uint8", "int16", "uint32", "bool"))

    def broadcastable(self, shape):
        kept = shape[self.integer(0, len(shape)) :] if self.flag() else shape
        return tuple(1 if self.integer(0, 3) == 0 else size for size in kept)

    def activation(self):
        name = self.choice(ACTIVATIONS)
        return name, ACTIVATIONS[name]
