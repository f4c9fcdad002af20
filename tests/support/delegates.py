"""The test accelerator of delegate.c, and models for it."""

import subprocess
from pathlib import Path

from tensord_drivers.model.description import Tensor
from tests.support.needs import program
from tests.support.subjects import tflite_model


def build_delegate(folder, *, aborts=False):
    library = Path(folder, "libaborting.so" if aborts else "libaccelerator.so")
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *(["-DABORT_ON_LOAD"] if aborts else [])]
    subprocess.run([program("cc"), *flags, Path(__file__).with_name("delegate.c"), "-o", library], check=True)
    return library


def negation(size):
    """A model that the accelerator runs whole."""
    tensors = [Tensor(name=name, dtype="float32", shape=(size,)) for name in "xy"]
    return tflite_model(tensors, [("NEG", [0], [1])], (0,), (1,))
