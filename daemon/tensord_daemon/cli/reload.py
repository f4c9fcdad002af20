"""`tensord reload`. It sends SIGHUP, so the kernel decides who may, and then tells what came of it."""

import argparse
import os
import signal
import time

import tensord
from tensord_daemon.cameras.address import PROGRAM
from tensord_daemon.cli.common import add_runtime_dir
from tensord_daemon.cli.doctor import cameras, health
from tensord_daemon.cli.doctor.finding import show
from tensord_shm.protocol.status import Camera, Status

_POLL_SECONDS = 0.2
_CAMERA_SECONDS = 5.0
"""How long cameras get to connect, and to take up a new version of their model."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runtime_dir(parser)


def main(arguments: argparse.Namespace) -> int:
    with tensord.connect(arguments.runtime_dir) as runtime:
        before = runtime.status()
        _signal(before, arguments.parser.prog)
        status = _await_reload(runtime, before)
        if status.config_error:
            raise tensord.ConfigError(f"the old configuration stays: {status.config_error}")
        print(f"reloaded {status.config_path}", flush=True)
        deadline = time.monotonic() + _CAMERA_SECONDS
        while not all(map(_is_settled, status.cameras)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            status = runtime.status()
    findings = [*health.of_models(status), *map(cameras.condition, status.cameras)]
    show(findings)
    return int(any(finding.level == "problem" for finding in findings))


def _signal(status: Status, own_name: str) -> None:
    if not status.config_path:
        raise tensord.InvalidStateError(
            "the daemon has no configuration to reload; stop it, and run `tensord serve --config FILE`"
        )
    # Only if the daemon knows this process by its own pid does the daemon's pid mean the same here.
    if not any((client.name, client.pid) == (own_name, os.getpid()) for client in status.clients):
        raise tensord.PermissionDeniedError(
            "the daemon's process is not visible from here; run this on its host or in its container"
        )
    try:
        os.kill(status.pid, signal.SIGHUP)
    except PermissionError:
        raise tensord.PermissionDeniedError(
            "only root and the daemon's own account may reload it; for the service, "
            "run `sudo systemctl reload tensord`"
        ) from None
    except ProcessLookupError:
        raise tensord.DaemonUnavailableError("the daemon has just ended") from None


def _await_reload(runtime: tensord.Runtime, before: Status) -> Status:
    while (status := runtime.status()).pid == before.pid:
        if status.reloads > before.reloads:
            return status
        time.sleep(_POLL_SECONDS)
    raise tensord.DaemonUnavailableError("the daemon restarted during the reload; see `tensord status`")


def _is_settled(camera: Camera) -> bool:
    """An error may be from before the reload, so only time settles that."""
    if camera.state == "connecting":
        return camera.source == PROGRAM and bool(camera.task or not camera.model)
    return not camera.error
