"""The options of `tensord run`. One that is left out is None, and takes the client's default."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tensord._answers import DECODERS
from tensord._preprocess import FITS
from tensord_daemon.cli.common import add_json, add_runtime_dir
from tensord_daemon.cli.run.sources import Kind
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.frames import FILTERS
from tensord_shm.specs import Metadata

DEFAULT_TOP = 3
METADATA = ("labels", "mean", "scale", "channel_order", "fit", "pad", "decoder")
"""What is said once about the model."""
CONVERSION = ("fit", "filter", "mean", "scale", "channel_order", "pad", "size")
DETECTION = ("threshold", "iou")
ANSWERS = ("labels", "top", "decoder", *DETECTION)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, or the name of a model that the daemon serves")
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a photo, a video file, a V4L2 camera such as /dev/video0, an rtsp:// or http:// camera, or an input as "
        "FILE.npy or NAME=FILE.npy",
    )
    add("--device", help="what compiles the model file (default: auto)")
    add("--signature", metavar="NAME", help="which of the model's entry points to run (default: the first)")
    add("--priority", choices=("low", "medium", "high"), default="medium", help="default: medium")
    add("--frames", type=_count, metavar="N", help="stop each video or camera after N results")
    add(
        "--hardware-decoding",
        action="store_const",
        const=True,
        help="decode videos and cameras on a GPU or video engine, or say why not",
    )
    add(
        "--output",
        metavar="PATH",
        help="write the picture or video with the answers drawn, or to .npy or .npz the raw outputs; "
        "a folder takes one file for each source",
    )
    add_json(parser)
    add_runtime_dir(parser)

    add = parser.add_argument_group("from a picture to the input").add_argument
    add("--fit", choices=FITS, help="default: the model's own, or stretch")
    add("--filter", choices=FILTERS, help="default: bilinear for boxes and masks, or else area")
    add("--mean", type=_numbers, metavar="X[,Y,Z]", help="the input is (pixel - mean) * scale")
    add("--scale", type=_numbers, metavar="X[,Y,Z]", help="such as 1/255")
    add("--channel-order", choices=("rgb", "bgr"), help="default: the model's own, or rgb")
    add("--pad", type=int, metavar="LEVEL", help="the gray of the bars (default: the model's own, or 0)")
    add("--size", type=_size, metavar="WxH", help="for a model that takes any size")

    add = parser.add_argument_group("from the outputs to answers").add_argument
    add(
        "--labels",
        type=Path,
        metavar="FILE",
        help="the classes' names, as text, CSV, YAML or JSON (default: the model's own)",
    )
    add(
        "--top",
        type=_count,
        metavar="K",
        help=f"at most K answers (default: {DEFAULT_TOP} classes, all boxes)",
    )
    add("--threshold", type=_fraction, help="the least score (default: 0.5 for boxes, none for classes)")
    add("--iou", type=_fraction, help="of two boxes that overlap by more, one is dropped (default: 0.45)")
    add("--decoder", choices=tuple(DECODERS), help="default: by the shapes of the outputs")


def given(arguments: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def check_all_apply(arguments: argparse.Namespace, kinds: Collection[Kind]) -> None:
    """Raise if an option would have no effect on any of the sources."""
    for names, needs, what in (
        (CONVERSION, {Kind.PHOTO, Kind.CLIP, Kind.CAMERA}, "pictures"),
        (("frames", "hardware_decoding"), {Kind.CLIP, Kind.CAMERA}, "videos and cameras"),
    ):
        if needs.isdisjoint(kinds) and (idle := given(arguments, names)):
            flag = next(iter(idle)).replace("_", "-")
            raise InvalidArgumentError(f"--{flag} is for {what}, and there is none among the sources")


def check_all_suit(arguments: argparse.Namespace, metadata: Metadata) -> None:
    """Raise if an option would have no effect with this model."""
    if arguments.pad is not None and metadata.fit not in ("letterbox", "top_left"):
        raise InvalidArgumentError("--pad is for --fit letterbox or top_left: no other fit leaves bars")
    if metadata.decoder == "class_map" and (idle := given(arguments, DETECTION)):
        raise InvalidArgumentError(
            f"--{next(iter(idle))} is for scores, and this model gives each pixel a class"
        )


def _count(text: str) -> int:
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


def _fraction(text: str) -> float:
    numbers = _numbers(text)
    if len(numbers) != 1 or not 0 <= numbers[0] <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, not {text!r}")
    return numbers[0]


def _size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected a size such as 320x240, not {text!r}")
    return int(width), int(height)
