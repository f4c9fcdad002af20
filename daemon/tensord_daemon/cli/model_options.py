"""The options with which `run` and `quantize` are told how to feed a model and read it."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tensord._answers import DECODERS
from tensord._preprocess import FITS
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.frames import FILTERS
from tensord_shm.specs import Metadata

METADATA = ("labels", "mean", "scale", "channel_order", "fit", "pad", "decoder")
"""What is said once about the model."""
CONVERSION = ("fit", "filter", "mean", "scale", "channel_order", "pad", "size")


def add_conversion(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("from a picture to the input").add_argument
    add("--fit", choices=FITS, help="default: the model's own, or stretch")
    add("--filter", choices=FILTERS, help="default: bilinear for boxes and masks, or else area")
    add("--mean", type=_numbers, metavar="X[,Y,Z]", help="the input is (pixel - mean) * scale")
    add("--scale", type=_numbers, metavar="X[,Y,Z]", help="such as 1/255")
    add("--channel-order", choices=("rgb", "bgr"), help="default: the model's own, or rgb")
    add("--pad", type=int, metavar="LEVEL", help="the gray of the bars (default: the model's own, or 0)")
    add("--size", type=_size, metavar="WxH", help="for a model that takes any size")


def add_answers(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    """Returns the group, for the command's own options of this kind."""
    group = parser.add_argument_group("from the outputs to answers")
    add = group.add_argument
    add(
        "--labels",
        type=Path,
        metavar="FILE",
        help="the classes' names, as text, CSV, YAML or JSON (default: the model's own)",
    )
    add("--decoder", choices=tuple(DECODERS), help="default: by the shapes of the outputs")
    return group


def given(arguments: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def check_pad(arguments: argparse.Namespace, metadata: Metadata) -> None:
    if arguments.pad is not None and metadata.fit not in ("letterbox", "top_left"):
        raise InvalidArgumentError("--pad is for --fit letterbox or top_left: no other fit leaves bars")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def _numbers(text: str) -> tuple[float, ...]:
    try:
        parts = [part.partition("/") for part in text.split(",")]
        return tuple(float(top) / float(bottom if slash else 1) for top, slash, bottom in parts)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(
            f"expected numbers such as 127.5 or 1/58,1/57,1/57, not {text!r}"
        ) from None


def fraction(text: str) -> float:
    numbers = _numbers(text)
    if len(numbers) != 1 or not 0 <= numbers[0] <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, not {text!r}")
    return numbers[0]


def _size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected a size such as 320x240, not {text!r}")
    return int(width), int(height)
