"""What several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import msgspec

import tensord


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


def served_name(runtime: tensord.Runtime, model: str) -> bool:
    """Whether a MODEL argument names a served model. A file of that name comes first."""
    return not Path(model).exists() and any(
        each.served and each.name == model for each in runtime.status().models
    )


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def connect_or_launch(arguments: argparse.Namespace) -> tensord.Runtime:
    """The running daemon, or else a private one. A daemon that --runtime-dir names has to be there."""
    try:
        return tensord.connect(arguments.runtime_dir)
    except tensord.DaemonUnavailableError:
        if arguments.runtime_dir:
            raise
    return tensord.launch()
