"""`tensord top`."""

import argparse
import contextlib
import itertools
import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

import tensord
from tensord_daemon.cli import status
from tensord_daemon.cli.common import add_json, add_runtime_dir, positive, print_json
from tensord_daemon.cli.tables import line, show
from tensord_shm.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--interval", type=positive(float), default=1.0, metavar="SECONDS", help="default: 1")
    parser.add_argument("--count", type=positive(int), metavar="N", help="stop after N updates")
    add_runtime_dir(parser)
    add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    console = Console()
    with tensord.connect(arguments.runtime_dir, timeout=2) as runtime, contextlib.ExitStack() as stack:
        live = None
        if console.is_terminal and not arguments.json:
            live = stack.enter_context(Live(console=console, screen=not arguments.count, auto_refresh=False))
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        for update in itertools.islice(_updates(runtime, arguments.interval), arguments.count):
            if arguments.json:
                if isinstance(update, tensord.Error):
                    print_json({"error": {"code": update.code, "message": printable(str(update))}})
                else:
                    print_json(update)
                continue
            view = line(update) if isinstance(update, tensord.Error) else status.view(update)
            if live:
                live.update(view, refresh=True)
            else:
                show(view, "")
    return 0


def _updates(runtime: tensord.Runtime, interval: float) -> Iterator[tensord.Status | tensord.Error]:
    while True:
        try:
            yield runtime.status()
        except tensord.DaemonUnavailableError as error:  # Watching a restart is one of the uses.
            yield error
        time.sleep(interval)
