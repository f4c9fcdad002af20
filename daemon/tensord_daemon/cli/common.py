"""What several commands share."""

import argparse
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
