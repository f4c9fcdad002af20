"""`--shape` and sample files, which tell `bench` and `inspect` what a model's inputs are like."""

import argparse
import re
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensord
from tensord_daemon.media.arrays import read_array
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.specs import Shape

Samples = dict[str, NDArray[Any]]

_MAX_ARCHIVE_BYTES = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "samples",
        nargs="*",
        metavar="SAMPLE",
        help="inputs: .npy files in the model's order, NAME=FILE.npy, or an .npz file with their names",
    )
    parser.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME=1,576",
        help="the shape of a dynamic input; may be repeated",
    )


def read_inputs(
    runtime: tensord.Runtime, arguments: argparse.Namespace, device: str
) -> tuple[Samples, dict[str, Shape]]:
    """The samples, and the `shapes` to compile the file with."""
    required: list[str] = []
    optional: list[str] = []
    if arguments.samples:
        with runtime.compile(Path(arguments.model), device=device) as model:
            required, optional = (
                [port.name for port in ports] for ports in (model.inputs, model.optional_inputs)
            )
    samples = read_samples(arguments.samples, lambda: required)
    return samples, shapes_of(
        arguments, {name: array for name, array in samples.items() if name not in optional}
    )


def read_samples(words: Sequence[str], input_names: Callable[[], Sequence[str]]) -> Samples:
    """`input_names` is called only for files that come without a name."""
    named: list[tuple[str, NDArray[Any]]] = []
    unnamed = []
    for word in words:
        name, _, file = ("", "", word) if Path(word).exists() else word.rpartition("=")
        if not Path(file).exists():
            raise InvalidArgumentError(f"there is no sample file {file}")
        if name:
            named.append((name, read_array(Path(file))))
        elif Path(file).suffix.lower() == ".npz":
            named += _read_archive(Path(file))
        else:
            unnamed.append(read_array(Path(file)))
    samples = dict(named)
    if len(samples) < len(named):
        raise InvalidArgumentError("two samples are for the same input")
    free = [name for name in input_names() if name not in samples] if unnamed else []
    if len(unnamed) > len(free):
        raise InvalidArgumentError(
            f"{len(unnamed)} samples have no name, but only {len(free)} inputs are left"
        )
    return samples | dict(zip(free, unnamed, strict=False))


def shapes_of(arguments: argparse.Namespace, samples: Samples) -> dict[str, Shape]:
    shapes = {name: array.shape for name, array in samples.items()}
    for name, shape in arguments.shape:
        if shapes.setdefault(name, shape) != shape:
            raise InvalidArgumentError(f"input {name!r} is given two shapes, {shapes[name]} and {shape}")
    return shapes


def _named_shape(text: str) -> tuple[str, Shape]:
    """Sizes may be written as Python, ONNX's tools or people do: (1, 576), [1,576] or 1x576."""
    name, _, listed = text.rpartition("=")
    sizes = [size for size in re.split(r"[\s,xX×]+", listed.strip().strip("()[]")) if size]
    if not name or not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and its sizes, such as input=1,576")
    return name, tuple(map(int, sizes))


def _read_archive(path: Path) -> list[tuple[str, NDArray[Any]]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_ARCHIVE_BYTES:
                raise ValueError("it holds more than 1 GiB")
        with np.load(path) as arrays:
            return [(name, np.asarray(array)) for name, array in arrays.items()]
    except Exception as error:  # A header is Python source, and numpy lets its parser's errors through.
        raise InvalidArgumentError(f"{path} is no .npz file of samples: {error}") from None
