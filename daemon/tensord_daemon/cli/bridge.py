"""`tensord bridge KIND`. A bridge is imported only when it is chosen."""

import argparse
import logging
import os
import signal
from pathlib import Path
from typing import get_args

from tensord import ConfigError
from tensord_daemon import logs
from tensord_daemon.bridges.access import ListenAddress, read_token
from tensord_daemon.cli import bridge_mqtt, bridge_web
from tensord_daemon.cli.common import add_runtime_dir
from tensord_daemon.supervisor.models.cache import default_folder
from tensord_daemon.supervisor.systemd import ServiceManager
from tensord_shm.specs import Priority

log = logging.getLogger(__name__)

_LARGE_FRAME_BYTES = 8 << 20
_KSERVE_PACKAGES = ("aiohttp", "uvloop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    bridges = parser.add_subparsers(title="bridges", metavar="BRIDGE", required=True)

    frigate = bridges.add_parser("frigate", help="answer the ZMQ detector of Frigate 0.17 and later")
    frigate.set_defaults(bridge=_frigate)
    add_runtime_dir(frigate)
    frigate.add_argument(
        "--endpoint",
        default="ipc:///tmp/cache/zmq_detector",
        metavar="ZMQ_URL",
        help="ipc://PATH or tcp://HOST:PORT (default, as in Frigate: %(default)s)",
    )
    frigate.add_argument(
        "--state-dir",
        type=Path,
        metavar="DIR",
        help="where uploads are kept (default: frigate/ in $STATE_DIRECTORY or $XDG_STATE_HOME/tensord)",
    )
    frigate.add_argument("--device", default="auto", help="what runs the models (default: %(default)s)")
    frigate.add_argument(
        "--priority",
        type=str.lower,
        choices=get_args(Priority),
        default="medium",
        help="default: %(default)s",
    )
    frigate.add_argument(
        "--timeout-ms",
        type=_positive,
        default=200,
        metavar="MS",
        help="Frigate's request_timeout_ms, after which a reply counts as late (default: %(default)s)",
    )
    frigate.add_argument(
        "--max-model-mib",
        type=_positive,
        default=256,
        metavar="MIB",
        help="the largest upload (default: %(default)s)",
    )

    kserve = bridges.add_parser("kserve", help="serve the configured models to KServe v2 and Triton clients")
    kserve.set_defaults(bridge=_kserve)
    add_runtime_dir(kserve)
    kserve.add_argument(
        "--listen", default="127.0.0.1:8000", metavar="HOST:PORT", help="or unix:PATH (default: %(default)s)"
    )
    access = kserve.add_mutually_exclusive_group()
    access.add_argument(
        "--token-file", type=Path, metavar="FILE", help="require the bearer token in this file"
    )
    access.add_argument(
        "--allow-unauthenticated", action="store_true", help="listen beyond loopback without a token"
    )
    kserve.add_argument(
        "--shared-memory",
        action="store_true",
        help="let local clients keep tensors in POSIX segments that they own",
    )
    kserve.add_argument(
        "--max-body-mib",
        type=_positive,
        default=64,
        metavar="MIB",
        help="the largest request, also after decompression (default: %(default)s)",
    )

    mqtt = bridges.add_parser("mqtt", help="publish the cameras to MQTT and Home Assistant")
    mqtt.set_defaults(bridge=bridge_mqtt.run)
    bridge_mqtt.add_arguments(mqtt)

    web = bridges.add_parser("web", help="show the cameras, their events and the load in a browser")
    web.set_defaults(bridge=bridge_web.run)
    bridge_web.add_arguments(web)


def main(arguments: argparse.Namespace) -> int:
    logs.configure("info")
    _keep_freed_memory()
    try:
        arguments.bridge(arguments)
    except ConfigError as error:
        log.error("%s", error)
        return os.EX_CONFIG  # The units do not restart on this: trying again would not help.
    return 0


def _frigate(arguments: argparse.Namespace) -> None:
    from tensord_daemon.bridges.frigate.models import FrigateModels
    from tensord_daemon.bridges.frigate.server import Server
    from tensord_daemon.bridges.frigate.store import Store

    store = Store(arguments.state_dir or default_folder("state") / "frigate")
    models = FrigateModels(store, arguments.runtime_dir, arguments.device, arguments.priority)
    server = Server(
        store, models, timeout=arguments.timeout_ms / 1e3, max_model_bytes=arguments.max_model_mib << 20
    )
    signals, signalled = os.pipe()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    os.set_blocking(signalled, False)
    signal.set_wakeup_fd(signalled)  # Whichever thread the kernel picks for the signal.
    endpoint = server.start(arguments.endpoint)
    if not endpoint.startswith(("ipc://", "tcp://127.", "tcp://[::1]")):
        log.warning(
            "Frigate's protocol has no authentication: whoever can reach %s can load models", endpoint
        )
    _announce(endpoint)
    os.read(signals, 1)
    server.stop()


def _kserve(arguments: argparse.Namespace) -> None:
    address = ListenAddress.parse(arguments.listen)
    token = read_token(arguments.token_file) if arguments.token_file else None
    address.check_exposure(
        has_token=token is not None,
        allow_unauthenticated=arguments.allow_unauthenticated,
        shared_memory=arguments.shared_memory,
    )
    try:
        from tensord_daemon.bridges.http_server import serve
        from tensord_daemon.bridges.kserve.app import Routes
        from tensord_daemon.bridges.kserve.repository import Repository
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _KSERVE_PACKAGES:
            raise
        raise ConfigError(f"the KServe bridge needs {package}: pip install 'tensord[kserve]'") from None

    routes = Routes(
        Repository(arguments.runtime_dir),
        token=token,
        shared_memory=arguments.shared_memory,
        max_body_bytes=arguments.max_body_mib << 20,
    )
    with address.listen() as listener:
        bound = ListenAddress(address.family, listener.getsockname())
        serve(routes.application(), listener, lambda: _announce(str(bound)))


def _keep_freed_memory() -> None:
    """glibc would hand each frame's buffers back to the kernel, and fault them in again for the next one.

    That costs more than all the rest. It stops doing so for blocks up to the largest that it has seen freed.
    """
    bytes(_LARGE_FRAME_BYTES)


def _announce(address: str) -> None:
    log.info("listening at %s", address)
    ServiceManager().notify("READY=1")


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= 10**6):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 1000000, not {text!r}")
    return int(text)
