"""What several commands share."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

import tensord
from tensord_shm.protocol.status import ModelStatus


def add_runtime_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runtime-dir",
        type=Path,
        metavar="DIR",
        help="the daemon's folder (default: $TENSORD_RUNTIME_DIR, $XDG_RUNTIME_DIR/tensord, /run/tensord)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    """An argparse type."""

    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def open_served(
    runtime: tensord.Runtime, arguments: argparse.Namespace, **metadata: Any
) -> tensord.CompiledModel | None:
    """The served model that MODEL names, or None for a file. A file comes first, and only it takes --device."""
    name = arguments.model
    if "/" in name or os.path.lexists(name):
        return None
    if arguments.device:
        raise tensord.NotFoundError(
            f"there is no model file {name}, and --device needs one: a served model runs where its configuration says"
        )
    try:
        return runtime.open(name, **metadata)
    except tensord.NotFoundError as error:
        if "labels" in metadata and not os.path.lexists(metadata["labels"]):
            raise
        raise tensord.NotFoundError(f"there is no model file {name}, and {error}") from None


def model_name(model: ModelStatus) -> str:
    """One that was compiled from bytes has none."""
    return model.name or model.digest[:12]


def print_json(value: object) -> None:
    """In UTF-8, whatever the locale."""
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
    sys.stdout.buffer.flush()


def running_daemon(arguments: argparse.Namespace) -> tensord.Runtime | None:
    """A daemon that --runtime-dir names has to be there."""
    try:
        return tensord.connect(arguments.runtime_dir)
    except tensord.DaemonUnavailableError:
        if arguments.runtime_dir:
            raise
    return None


def connect_or_launch(arguments: argparse.Namespace) -> tensord.Runtime:
    """The running daemon, or else a private one."""
    return running_daemon(arguments) or tensord.launch()
