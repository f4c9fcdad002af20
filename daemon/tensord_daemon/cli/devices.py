"""`tensord devices`."""

import argparse

from tensord_daemon.cli.common import add_json, add_runtime_dir, connect_or_launch, print_json
from tensord_shm.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runtime_dir(parser)
    add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    with connect_or_launch(arguments) as runtime:
        devices = runtime.devices()
    if arguments.json:
        print_json(devices)
        return 0
    width = max((len(device.name) for device in devices), default=0)
    for device in sorted(devices, key=lambda device: not device.available):
        state = (
            f"{device.version}, on {device.hardware}" if device.available else f"unavailable: {device.reason}"
        )
        print(printable(f"{device.name:{width}}  {state}"))
    return 0
