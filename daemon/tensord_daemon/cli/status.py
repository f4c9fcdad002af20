"""`tensord status`."""

import argparse

import tensord
from tensord_daemon.cli.common import add_json, add_runtime_dir, print_json
from tensord_daemon.cli.tables import show, status_view


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runtime_dir(parser)
    add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    with tensord.connect(arguments.runtime_dir) as runtime:
        status = runtime.status()
    if arguments.json:
        print_json(status)
    else:
        show(status_view(status))
    return 0
