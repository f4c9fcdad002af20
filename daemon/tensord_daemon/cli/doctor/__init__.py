"""`tensord doctor`. It changes nothing, and exits with 1 if it finds a problem."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import tensord
from tensord_daemon.cli.common import add_json, add_runtime_dir, print_json
from tensord_daemon.cli.doctor import access, cameras, health, nodes
from tensord_daemon.cli.doctor.finding import Finding, show
from tensord_shm.protocol.control import SOCKET_NAME


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runtime_dir(parser)
    add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    findings = list(_check(arguments.runtime_dir))
    if arguments.json:
        print_json(findings)
    else:
        show(findings)
    return int(any(finding.level == "problem" for finding in findings))


def _check(runtime_dir: Path | None) -> Iterator[Finding]:
    try:
        with tensord.connect(runtime_dir) as runtime:
            status, devices = runtime.status(), runtime.devices()
    except tensord.PermissionDeniedError as error:
        yield from access.refused(runtime_dir, error)
    except tensord.DaemonUnavailableError as error:
        yield from access.absent(runtime_dir, error)
    except tensord.ProtocolError as error:
        yield Finding("problem", "version", str(error), health.SAME_RELEASE)
    except tensord.Error as error:
        yield Finding("problem", "socket", str(error))
    else:
        yield Finding("ok", "socket", f"the daemon answers at {runtime.runtime_dir / SOCKET_NAME}")
        yield from access.admitted(runtime.runtime_dir)
        yield from health.of_daemon(status)
        yield from health.of_devices(devices)
        yield from health.of_models(status)
        daemon = nodes.daemon_process(status)
        yield from cameras.check(status.cameras, daemon)
        yield from nodes.check(daemon)
