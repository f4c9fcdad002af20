"""Using a driver as a worker does, without a daemon."""

import fcntl
import importlib.metadata
import math
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import pytest

from tensord_drivers import CompileOptions, DeviceSettings, DeviceUnavailableError, ModelSource
from tensord_shm import linux

_SEALS = linux.F_SEAL_SHRINK | linux.F_SEAL_GROW | linux.F_SEAL_WRITE


def driver_class(name):
    [entry] = importlib.metadata.entry_points(group="tensord.drivers", name=name)
    return entry.load()


def open_driver(name, **settings):
    """Skips if the runtime is not installed."""
    try:
        driver = driver_class(name)(DeviceSettings())
    except DeviceUnavailableError as error:
        pytest.skip(str(error))
    return driver_class(name)(DeviceSettings(**settings)) if settings else driver


def source_of(model, *, name="", companions=None):
    """A sealed copy of a file, or of bytes."""
    if isinstance(model, Path):
        name, model = model.name, model.read_bytes()
    fd = linux.memfd_create("model")
    os.write(fd, model)
    fcntl.fcntl(fd, linux.F_ADD_SEALS, _SEALS)
    data = memoryview(mmap.mmap(fd, 0, mmap.MAP_PRIVATE, mmap.PROT_READ) if model else b"")
    others = {key: memoryview(content) for key, content in (companions or {}).items()}
    source = ModelSource(name, data, f"/proc/self/fd/{fd}", others)
    weakref.finalize(source, os.close, fd)
    return source


def compile_model(driver, model, *, exported=None, companions=None, **options):
    source = model if isinstance(model, ModelSource) else source_of(model, companions=companions)
    exported = source_of(exported) if exported else None
    program = driver.compile(source, CompileOptions(**options), exported)
    program.test_sources = source, exported  # They must outlive it.
    return program


def shared_bytes(nbytes):
    """Memory as the interface promises it, but no better aligned than that."""
    return np.frombuffer(mmap.mmap(-1, 64 + nbytes + 2 * mmap.PAGESIZE), np.uint8, nbytes, 64)


def shared_copy(array):
    array = np.asarray(array)
    copy = shared_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Bound:
    """A binding with fresh buffers. Each output gets `room` bytes, or enough for its default shape."""

    def __init__(self, instance, signature, arrays, room=None):
        self.inputs = [shared_copy(array) for array in arrays]
        self.buffers = [
            shared_bytes(port.nbytes(port.default_shape) if room is None else room)
            for port in signature.outputs
        ]
        self.binding = instance.bind(self.inputs, self.buffers)

    def poison(self, byte):
        for buffer in self.buffers:
            buffer[...] = byte
        return self

    def run(self, *arrays):
        """Copies of the outputs. `in_place` then says which were in their buffers."""
        for target, array in zip(self.inputs, arrays, strict=False):
            target[...] = array
        outputs = self.binding.run()
        self.in_place = [
            output.ctypes.data == buffer.ctypes.data
            for output, buffer in zip(outputs, self.buffers, strict=True)
        ]
        return [np.array(output) for output in outputs]


def run_once(program, *arrays, signature=0, room=None):
    instance = program.instantiate(signature)
    bound = Bound(instance, program.signatures[signature], arrays, room)
    try:
        return bound.run()
    finally:
        bound.binding.close()
        instance.close()


def random_tensor(rng, dtype, shape):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    return rng.uniform(-1, 1, math.prod(shape)).astype(dtype).reshape(shape)


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
