"""The options of `tensord run`. One that is left out is None, and takes the client's default."""

from __future__ import annotations

import argparse
from collections.abc import Collection

from tensord_daemon.cli.common import add_json, add_runtime_dir
from tensord_daemon.cli.model_options import (
    CONVERSION,
    add_answers,
    add_conversion,
    check_pad,
    count,
    fraction,
    given,
)
from tensord_daemon.cli.run.sources import Kind
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.specs import Metadata

DEFAULT_TOP = 3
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
    add("--frames", type=count, metavar="N", help="stop each video or camera after N results")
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

    add_conversion(parser)
    add = add_answers(parser).add_argument
    add(
        "--top",
        type=count,
        metavar="K",
        help=f"at most K answers (default: {DEFAULT_TOP} classes, all boxes)",
    )
    add("--threshold", type=fraction, help="the least score (default: 0.5 for boxes, none for classes)")
    add("--iou", type=fraction, help="of two boxes that overlap by more, one is dropped (default: 0.45)")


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
    check_pad(arguments, metadata)
    if metadata.decoder == "class_map" and (idle := given(arguments, DETECTION)):
        raise InvalidArgumentError(
            f"--{next(iter(idle))} is for scores, and this model gives each pixel a class"
        )
