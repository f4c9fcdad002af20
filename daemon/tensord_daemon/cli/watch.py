"""`tensord watch`: results or events on standard output, and the cameras' troubles on standard error."""

import argparse
import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

import tensord
from tensord_daemon.cli.common import add_json, add_runtime_dir, positive, print_json
from tensord_daemon.cli.run.findings import Answer, as_json, describe, name_of
from tensord_shm.text import printable

_BACKLOG = 256
"""Results of each camera that may wait for a pipe whose reader pauses."""
_GLANCE_SECONDS = 1.0

_T = TypeVar("_T", tensord.Result, tensord.Event)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cameras", nargs="*", metavar="CAMERA", help="default: all")
    parser.add_argument("--events", action="store_true", help="print events, and not results")
    parser.add_argument("--count", type=positive(int), metavar="N", help="stop after N results or events")
    add_runtime_dir(parser)
    add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    names = arguments.cameras
    with tensord.connect(arguments.runtime_dir) as runtime:
        cameras = _SilenceReporter(runtime, names)
        if not (names or cameras.latest):
            raise tensord.NotFoundError(
                "the daemon has no camera that you may see; add a [cameras.NAME] to its configuration"
            )
        with contextlib.suppress(KeyboardInterrupt):
            if arguments.events:
                with runtime.events(*names, jpegs=False) as events, cameras.following():
                    for event in _taken(events, arguments):
                        _print_event(event, arguments)
            else:
                results = runtime.subscribe(*names, frames=False, backlog=_BACKLOG)
                with results, cameras.following():
                    for result in _taken(results, arguments):
                        _print_result(result, cameras.has_model(result.camera), arguments)
    return 0


class _SilenceReporter:
    """Says why a camera is silent. That takes a thread, since a daemon that is away keeps a caller waiting."""

    def __init__(self, runtime: tensord.Runtime, names: Sequence[str]) -> None:
        self._runtime = runtime
        self._names = names
        self._stopped = threading.Event()
        self.latest = self._list()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        threading.Thread(target=self._follow, daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()

    def has_model(self, name: str | None) -> bool:
        return not any(camera.name == name and not camera.model for camera in self.latest)

    def _list(self) -> list[tensord.Camera]:
        return [each for each in self._runtime.cameras() if each.name in self._names or not self._names]

    def _follow(self) -> None:
        told: list[str] = []
        while not self._stopped.wait(_GLANCE_SECONDS):
            try:
                self.latest = self._list()
                troubles = [text for camera in self.latest for text in (camera.error, camera.notice) if text]
            except tensord.Error as error:
                troubles = [str(error)]
            for text in troubles:
                if text not in told and not self._stopped.is_set():
                    _note(text)
            told = troubles


def _taken(subscription: tensord.Subscription[_T], arguments: argparse.Namespace) -> Iterator[_T]:
    """In JSON a gap is a line among the others too, so that a reader who counts cannot miss it."""
    told = 0
    for item in itertools.islice(subscription, arguments.count):
        if missed := subscription.dropped - told:
            told += missed
            _note(f"{missed} {'events' if arguments.events else 'results'} were missed")
            if arguments.json:
                print_json({"missed": missed})
        yield item


def _print_result(result: tensord.Result, has_model: bool, arguments: argparse.Namespace) -> None:
    answers: Sequence[Answer]
    try:
        kind, answers = "detections", result.detections()
    except tensord.UnsupportedModelError:
        kind, answers = "classes", result.top_k()
    if arguments.json:
        found = {kind: list(map(as_json, answers))} if has_model else {}
        print_json({"camera": result.camera, "sequence": result.sequence, "time": result.time, **found})
    else:
        text = "; ".join(describe(answer).lstrip() for answer in answers) or "nothing found"
        _print_line(result.time, f"{result.camera} frame {result.sequence}{f': {text}' if has_model else ''}")


def _print_event(event: tensord.Event, arguments: argparse.Namespace) -> None:
    found = event.detection
    if arguments.json:
        details: dict[str, Any] = {
            "name": event.name,
            "direction": event.direction,
            "detection": found and as_json(found),
        }
        present = {key: value for key, value in details.items() if value is not None}
        print_json({"camera": event.camera, "kind": event.kind, "time": event.time, **present})
    else:
        subject = f"{name_of(found)} #{found.track}" if found else None
        words = subject, event.kind, event.name, event.direction and f"going {event.direction}"
        _print_line(event.time, f"{event.camera}: {' '.join(filter(None, words))}")


def _print_line(time: float, text: str) -> None:
    clock = datetime.fromtimestamp(time).astimezone().time().isoformat("milliseconds")
    print(clock, printable(text), flush=True)


def _note(text: str) -> None:
    print(f"tensord: {printable(text)}", file=sys.stderr)
