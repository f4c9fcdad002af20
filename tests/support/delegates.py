"""The test accelerator of delegate.c, and models for it."""

import subprocess
from pathlib import Path

from tensord_drivers.model.description import Tensor
from tests.support.needs import program
from tests.support.subjects import tflite_model


def build_delegate(folder, variant="ACCELERATOR"):
    """`variant` is one of the macros that the source describes."""
    library = Path(folder, f"lib{variant.lower()}.so")
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror", f"-D{variant}"]
    subprocess.run([program("cc"), *flags, Path(__file__).with_name("delegate.c"), "-o", library], check=True)
    return library


def negation(size):
    """A model that the accelerator runs whole."""
    tensors = [Tensor(name=name, dtype="float32", shape=(size,)) for name in "xy"]
    return tflite_model(tensors, [("NEG", [0], [1])], (0,), (1,))
