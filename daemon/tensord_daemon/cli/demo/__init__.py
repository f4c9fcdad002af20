"""`tensord demo`: several camera processes share one small model, which reads the digits that they draw."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import shlex
import signal
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table

import tensord
from tensord_daemon.cli.common import add_json, add_runtime_dir, print_json, running_daemon
from tensord_daemon.cli.demo import camera, fed
from tensord_daemon.cli.demo.camera import CameraTally
from tensord_daemon.cli.demo.scene import HEIGHT, WIDTH

_DEFAULTS = {"cameras": 4, "rate": 30, "seconds": 5}
_WEB_DEFAULTS = {"cameras": 2, "rate": 15}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cameras", type=_number(int, 1, 32), metavar="N", help="default: 4; with --web, 2")
    add(
        "--rate",
        type=_number(float, 1, 10_000),
        help="frames per second of each (default: 30; with --web, 15)",
    )
    add("--seconds", type=_number(float, 0.1, 3600), help="default: 5; with --web, until Ctrl-C")
    add("--device", default="auto", help="what runs the model (default: auto)")
    add("--web", action="store_true", help="show cameras with boxes, tracks and events in a browser")
    add("--listen", metavar="HOST:PORT", help="with --web: the page's address (default: 127.0.0.1:8642)")
    add_json(parser)
    add_runtime_dir(parser)


def main(arguments: argparse.Namespace) -> int:
    for option, default in (_WEB_DEFAULTS if arguments.web else _DEFAULTS).items():
        setattr(arguments, option, getattr(arguments, option) or default)
    if not arguments.web:
        if arguments.listen:
            raise tensord.InvalidArgumentError("--listen goes with --web")
        return _show_table(arguments)
    if arguments.json or arguments.runtime_dir:
        raise tensord.InvalidArgumentError(
            "--web shows a daemon of its own on a page, so it takes neither --json nor --runtime-dir; "
            "for a daemon that is running, use tensord bridge web"
        )
    from tensord_daemon.cli.demo.parcels import show_page

    return show_page(arguments)


def _show_table(arguments: argparse.Namespace) -> int:
    running = running_daemon(arguments)
    with running or _launch(arguments) as runtime:
        # Only its configuration gives a daemon cameras, so on one that is running each process has a stream.
        model = (
            runtime.compile(camera.MODEL, device=arguments.device)
            if running
            else runtime.open(fed.MODEL_NAME)
        )
        device = model.device
        with _cameras(runtime, device if running else None, arguments) as pipes:
            if arguments.json:
                *_, tallies = _watch(pipes)
                print_json({"device": device, "cameras": tallies})
                return 0
            print(
                f"Each camera is a process that draws digits into shared {WIDTH}x{HEIGHT} NV12 frames, "
                f"{arguments.rate:g} a second.\nThe daemon crops, resizes and quantizes them, and reads them "
                f"with one int8 model on the device {device!r}.",
                flush=True,
            )
            if not running:
                watch = shlex.join(["tensord", "watch", f"--runtime-dir={runtime.runtime_dir}"])
                print(f"Any program can subscribe to the answers meanwhile, such as: {watch}", flush=True)
            console = Console()
            with Live(console=console, auto_refresh=False, transient=True) as live:
                for tallies in _watch(pipes):
                    live.update(_table(tallies), refresh=True)
            console.print(_table(tallies))
    print("Next, try your own model: tensord run MODEL PHOTO")
    return 0


def _launch(arguments: argparse.Namespace) -> tensord.Runtime:
    with tempfile.NamedTemporaryFile(prefix="tensord-demo-", suffix=".toml", buffering=0) as file:
        file.write(fed.configuration(camera.MODEL, arguments.device, arguments.cameras))
        return tensord.launch(config=file.name)


@contextlib.contextmanager
def _cameras(
    runtime: tensord.Runtime, device: str | None, arguments: argparse.Namespace
) -> Iterator[list[Connection]]:
    """A pipe to each camera's process."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pipes = []
        for number in range(1, arguments.cameras + 1):
            ours, theirs = context.Pipe()
            settings = number, runtime.runtime_dir, device, arguments.rate, arguments.seconds, theirs
            process = context.Process(target=camera.run, args=settings)
            # It inherits this, so Ctrl-C reaches only us, even while the camera is still importing.
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            process.start()
            signal.signal(signal.SIGINT, handler)
            stack.callback(process.join)
            stack.callback(process.terminate)
            theirs.close()
            pipes.append(stack.enter_context(ours))
        yield pipes


def _watch(pipes: list[Connection]) -> Iterator[list[CameraTally]]:
    """Starts the cameras together, once all are ready, and gives their tallies whenever one changes."""
    tallies = {pipe: _receive(pipe) for pipe in pipes}
    for pipe in pipes:
        pipe.send("start")
    running = set(pipes)
    while running:
        for pipe in running.intersection(wait(running)):
            if tally := _receive(pipe):
                tallies[pipe] = tally
            else:
                running.remove(pipe)
        yield [tally for tally in tallies.values() if tally]


def _receive(pipe: Connection) -> CameraTally | None:
    try:
        message: CameraTally | tensord.Error | None = pipe.recv()
    except (EOFError, ConnectionError):
        raise tensord.Error("a camera process of the demo died") from None
    if isinstance(message, tensord.Error):
        raise message
    return message


def _table(tallies: list[CameraTally]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("camera", "frames/s", "latency, ms", "p99, ms", "done", "dropped", "right"):
        table.add_column(heading, justify="right")
    for tally in tallies:
        table.add_row(
            str(tally.camera),
            f"{tally.rate:.1f}",
            f"{tally.latency_ms:.2f}",
            f"{tally.latency_p99_ms:.2f}",
            str(tally.done),
            str(tally.dropped),
            f"{tally.right / max(tally.done, 1):.1%}",
        )
    return table


def _number(kind: type[float] | type[int], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"expected a number from {least:g} to {most:g}, not {text}")
        return value

    return number
