"""`tensord bridge web`, which `tensord demo --web` runs too."""

import argparse
import importlib.util
import ipaddress
import logging
import re
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tensord import ConfigError
from tensord_daemon import logs
from tensord_daemon.bridges.access import ListenAddress, read_token
from tensord_daemon.bridges.web.tokens import kept_token, page_addresses, write_private
from tensord_daemon.cli.common import add_runtime_dir, positive
from tensord_daemon.supervisor.models.cache import default_folder
from tensord_daemon.supervisor.systemd import ServiceManager

log = logging.getLogger(__name__)

DEFAULT_ADDRESS = "127.0.0.1:8642"
DEFAULT_RATE = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_runtime_dir(parser)
    add("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="or unix:PATH (default: %(default)s)")
    add(
        "--allow-host",
        type=_host_name,
        action="append",
        default=[],
        metavar="NAME",
        help="a further name by which browsers reach this machine; may be repeated",
    )
    add("--token-file", type=Path, metavar="FILE", help="use the token in this file, and make none")
    add(
        "--state-dir",
        type=Path,
        metavar="DIR",
        help="where the token and the address are kept (default: web/ in $STATE_DIRECTORY or $XDG_STATE_HOME/tensord)",
    )
    add(
        "--rate",
        type=positive(float),
        default=DEFAULT_RATE,
        help="the most pictures a second that are shown of each camera (default: %(default)s)",
    )
    add("--always-listen", action="store_true", help="collect events and load also while no page is open")


def run(arguments: argparse.Namespace) -> None:
    check_installed()
    address = ListenAddress.parse(arguments.listen)
    folder = arguments.state_dir or default_folder("state") / "web"
    token = read_token(arguments.token_file) if arguments.token_file else kept_token(folder)

    def announce(bound: ListenAddress) -> None:
        addresses = page_addresses(bound, token)
        try:
            write_private(folder / "address", "".join(f"{each}\n" for each in addresses).encode())
            log.info("the page's address, with its token, is in %s", folder / "address")
        except ConfigError as error:  # With --token-file, the bridge can do without a folder.
            log.warning("%s", error)
        if not logs.is_journal(sys.stdout):
            print_addresses(addresses)
        log.info("listening at %s", bound)
        ServiceManager().notify("READY=1")

    with address.listen() as listener:
        serve_page(
            listener,
            token,
            arguments.runtime_dir,
            announce,
            host_names=[host_of(arguments.listen), *arguments.allow_host],
            rate=arguments.rate,
            always_listen=arguments.always_listen,
        )


def check_installed() -> None:
    for package in ("aiohttp", "uvloop"):
        if not importlib.util.find_spec(package):
            raise ConfigError(f"the page needs {package}: pip install 'tensord[web]'")


def serve_page(
    listener: socket.socket,
    token: bytes,
    runtime_dir: Path | None,
    on_ready: Callable[[ListenAddress], None],
    *,
    host_names: Sequence[str],
    rate: float,
    always_listen: bool,
) -> None:
    """Until SIGTERM or SIGINT."""
    from tensord_daemon.bridges.http_server import serve
    from tensord_daemon.bridges.web.app import WebRoutes
    from tensord_daemon.bridges.web.guard import Guard
    from tensord_daemon.bridges.web.hub import Hub

    bound = ListenAddress(listener.family, listener.getsockname())
    if bound.family != socket.AF_UNIX and not ipaddress.ip_address(bound.where[0]).is_loopback:
        log.warning(
            "the token and the pictures are not encrypted; on a network of strangers, use SSH or a TLS proxy"
        )
    routes = WebRoutes(Hub(runtime_dir, rate=rate, always_listen=always_listen), Guard(token, host_names))
    serve(routes.application(), listener, lambda: on_ready(bound))


def print_addresses(addresses: Sequence[str]) -> None:
    print("Open this in a browser. Whoever has it can see the cameras:", *addresses, sep="\n    ", flush=True)


def host_of(listen: str) -> str:
    return listen.rpartition(":")[0]


def _host_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,253}", text):
        raise argparse.ArgumentTypeError(
            f"give a name such as board.lan, with no scheme or port, not {text!r}"
        )
    return text
