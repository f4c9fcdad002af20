"""A real runtime's object and its stand-in, driven together."""

import numpy as np
import pytest


def assert_same(ours, real, where=""):
    """The same types, keys in the same order, dtypes, shapes and very values, all the way down."""
    assert type(ours) is type(real), where
    if isinstance(real, np.ndarray):
        np.testing.assert_array_equal(ours, real, strict=True, err_msg=where)
    elif isinstance(real, dict):
        assert list(ours) == list(real), where
        for key in real:
            assert_same(ours[key], real[key], f"{where}[{key!r}]")
    elif isinstance(real, list | tuple):
        assert len(ours) == len(real), where
        for index, pair in enumerate(zip(ours, real, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert ours == real, where


class Twins:
    def __init__(self, ours, real):
        self.ours, self.real = ours, real

    def make(self, action):
        return Twins(action(self.ours), action(self.real))

    def agree(self, action):
        """Returns what the action gives on both."""
        real = action(self.real)
        assert_same(action(self.ours), real)
        return real

    def refuse(self, action):
        """A handler for what the real one raises, by the name of its class, catches ours."""
        with pytest.raises(Exception) as real:
            action(self.real)
        with pytest.raises(Exception) as ours:
            action(self.ours)
        assert real.type.__name__ in [kind.__name__ for kind in ours.type.__mro__], (ours.value, real.value)


def noise(dtype, shape, seed=0):
    random = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return random.uniform(-1, 1, shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
