"""`tensord serve`."""

import argparse
import contextlib
import logging
import os
import shutil
import signal
import socket
from pathlib import Path

from tensord_daemon import logs
from tensord_daemon.asyncio_without_tls import asyncio
from tensord_daemon.supervisor.main import Supervisor
from tensord_shm import exec_settings
from tensord_shm.errors import ConfigError, Error, PermissionDeniedError
from tensord_shm.protocol import framing
from tensord_shm.protocol.control import SOCKET_NAME, Done, Failure, runtime_dirs

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runtime-dir",
        type=Path,
        metavar="DIR",
        help="where the sockets go (default: $TENSORD_RUNTIME_DIR, $XDG_RUNTIME_DIR/tensord, /run/tensord)",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="a TOML configuration, which `tensord reload` reads again",
    )
    parser.add_argument(
        "--log-level",
        type=str.lower,
        choices=["debug", "info", "warning", "error"],
        default="info",
        help="default: info",
    )
    # For tensord.launch(): a socket that hears how the start went, and whose closing ends the daemon.
    parser.add_argument("--launcher", type=int, help=argparse.SUPPRESS)


def main(arguments: argparse.Namespace) -> int:
    logs.configure(arguments.log_level)
    os.environ.pop(exec_settings.VARIABLE, None)  # Even under `tensord exec`, workers need the real runtimes.
    # Both are inherited. The daemon must hear SIGTERM, and while SIGCHLD is ignored it cannot learn why a worker died.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    runtime_dir = runtime_dirs(arguments.runtime_dir)[0]
    if arguments.launcher is None:
        try:
            if os.environ.get("LISTEN_PID") != str(os.getpid()):
                check_vacant(runtime_dir)
            asyncio.run(_serve(runtime_dir, arguments.config))
        except (ConfigError, PermissionDeniedError) as error:
            log.error("%s", error)
            return os.EX_CONFIG  # The unit does not restart on this: trying again would not help.
        return 0
    with socket.socket(fileno=arguments.launcher) as launcher:
        launcher.set_inheritable(False)
        try:
            asyncio.run(_serve(runtime_dir, arguments.config, launcher))
        except Error as error:
            _tell(launcher, Failure.of(error))
            return 1
        finally:
            shutil.rmtree(runtime_dir, ignore_errors=True)
    return 0


def check_vacant(runtime_dir: Path) -> None:
    """Whoever binds the socket takes it from its listener. That may be systemd, which holds no lock."""
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.setblocking(False)
        probe.connect(str(runtime_dir / SOCKET_NAME))
        raise ConfigError(
            f"another tensord is serving {runtime_dir}; stop it, and tensord.socket if it is a service, "
            "or use another runtime directory"
        )


def _tell(launcher: socket.socket, outcome: Done | Failure) -> None:
    with contextlib.suppress(ConnectionError):  # It has given up already.
        framing.send(launcher, 0, outcome)


async def _serve(runtime_dir: Path, config: Path | None, launcher: socket.socket | None = None) -> None:
    supervisor = Supervisor(runtime_dir, config)

    def on_ready() -> None:
        if launcher:
            _tell(launcher, Done())
            asyncio.get_running_loop().add_reader(launcher, supervisor.stopping.set)

    await supervisor.run(on_ready)
