"""The cameras of the demo's own daemon: their configuration, and one as the program that feeds it sees it."""

import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

import tensord
from tensord_daemon.cli.demo.scene import HEIGHT, WIDTH

MODEL_NAME = "digits"
_BACKLOG = 64
_GLANCE_SECONDS = 0.05
_PATIENCE_SECONDS = 60.0


def configuration(model: Path, device: str, count: int) -> bytes:
    """A JSON string is a TOML string too."""
    path, device = (msgspec.json.encode(text).decode() for text in (str(model), device))
    lines = [f"[models.{MODEL_NAME}]", f"model_path = {path}", f"device = {device}", 'fit = "center_crop"']
    for number in range(1, count + 1):
        lines += [f"[cameras.{_name(number)}]", 'source = "program"', f'model = "{MODEL_NAME}"']
    return "\n".join(lines).encode()


class FedCamera:
    """A feed and a subscription to the same camera, with the methods that a stream has."""

    def __init__(self, runtime: tensord.Runtime, number: int) -> None:
        self._runtime = runtime
        self._name = _name(number)
        self._feed = runtime.feed(self._name, WIDTH, HEIGHT, "nv12")
        self._results = runtime.subscribe(self._name, frames=False, backlog=_BACKLOG)
        self._answered = 0
        self._is_finished = True
        self.acquire, self.submit = self._feed.acquire, self._feed.submit
        # The answer to a blank picture shows that the camera has opened its model.
        self.submit(self.acquire())
        list(self)
        self._is_finished = False

    @property
    def submitted(self) -> int:
        return self._feed.submitted

    def finish(self) -> None:
        """Let the iteration end with the result of the last picture, which no other can overtake."""
        self._is_finished = True

    def close(self) -> None:
        self._feed.close()
        self._results.close()

    def __iter__(self) -> Iterator[tensord.Result]:
        heard = time.monotonic()
        while not (self._is_finished and self._answered == self.submitted):
            if result := self._results.get(_GLANCE_SECONDS):
                heard, self._answered = time.monotonic(), result.sequence + 1
                yield result
            elif time.monotonic() - heard > _PATIENCE_SECONDS:
                errors = [each.error for each in self._runtime.cameras() if each.name == self._name]
                raise tensord.Error(next(filter(None, errors), f"the camera {self._name} gives no results"))


def _name(number: int) -> str:
    return f"demo{number}"
