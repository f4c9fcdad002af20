"""How each camera is doing, and whether the daemon can open those that are device nodes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tensord_daemon.cameras.address import PROGRAM
from tensord_daemon.cli.doctor import nodes
from tensord_daemon.cli.doctor.finding import Finding
from tensord_daemon.cli.doctor.health import RELOAD
from tensord_shm.protocol.status import Camera

_ENOUGH_PICTURES = 50
"""Before so many were due, those that were dropped while the model warmed up would weigh too much."""


def check(cameras: Sequence[Camera], daemon: nodes.Process | None) -> Iterator[Finding]:
    for camera in cameras:
        yield condition(camera)
        yield from _warnings(camera)
        node = Path(camera.source)
        if daemon and camera.error and node.is_relative_to("/dev") and node.is_char_device():
            yield nodes.judge(daemon, node)


def condition(camera: Camera) -> Finding:
    name = camera.name
    if camera.state == "ended" and camera.error:
        return Finding("problem", "camera", camera.error, f"remove the cause, then {RELOAD}")
    if camera.state == "ended":
        return Finding("note", "camera", f"{name} has played {camera.source} to its end")
    if camera.state == "connecting" and camera.source == PROGRAM:
        return Finding("warning", "camera", camera.error or f"{name} waits for a program to feed it")
    if camera.error:
        return Finding("problem", "camera", camera.error, "remove the cause; the camera keeps trying")
    if camera.state == "connecting":
        return Finding("note", "camera", f"{name} is connecting to {camera.source}")
    pictures = f"{camera.width}x{camera.height} from {camera.source}"
    return Finding("ok", "camera", f"{name} streams {pictures}, with {camera.rate:.1f} results a second")


def _warnings(camera: Camera) -> Iterator[Finding]:
    if camera.notice:
        yield Finding("warning", "camera", camera.notice)
    if (camera.outages or camera.restarts) and camera.last_error and not camera.error:
        counts = f"outages so far: {camera.outages}, restarts of its process: {camera.restarts}"
        text = f"{camera.last_error} (it has recovered; {counts})"
        yield Finding("warning", "camera", text, "the daemon's log shows when")
    due = camera.results + camera.dropped
    if camera.state == "streaming" and due >= _ENOUGH_PICTURES and camera.dropped > camera.results:
        text = f"{camera.name} drops {camera.dropped / due:.0%} of its pictures, because its model is busy"
        yield Finding("warning", "camera", text, "lower its rate, set motion = true, or use a smaller model")
