"""The `tensord` command.

A command is a module or package here, listed in COMMANDS, with `add_arguments(parser)` and
`main(arguments) -> int`. Only the chosen one is imported, so that the supervisor stays small. It reports a
failure by raising one of tensord's errors. `tensord_daemon.cli.common` has what commands share.
"""

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from tensord_daemon import __version__
from tensord_daemon.cameras.address import hide_passwords
from tensord_daemon.logs import printable_lines
from tensord_shm.errors import Error
from tensord_shm.standard_streams import fill_standard_descriptors

COMMANDS = {
    "serve": "run the daemon in the foreground",
    "reload": "have the daemon read its configuration again, and show what came of it",
    "demo": "let several cameras share one small model, and show how they do",
    "run": "run a model on photos, videos, cameras or .npy arrays",
    "exec": "run an unchanged Python program, with the daemon in the place of LiteRT and ONNX Runtime",
    "inspect": "show a model's ports, operators and cost, and which devices can run it",
    "bench": "time a model on every device that can run it",
    "quantize": "make a fast int8 model of a float one, and check that it gives the same answers",
    "devices": "list the devices, and say why any is unavailable",
    "status": "show the running daemon's workers, models, cameras and clients",
    "top": "show the status, live",
    "watch": "print the results or the events of the daemon's cameras, as they come",
    "bridge": "serve a live page, MQTT and Home Assistant, Frigate, or KServe v2 and Triton clients",
    "doctor": "check the socket, the group, versions, drivers, cameras and device nodes, and name the fix",
    "service": "install or remove the systemd service, or check a configuration",
}


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviated flag: a later release's new flag would break the scripts that used one."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(allow_abbrev=False, **keywords)
        self.set_defaults(parser=self)  # The innermost command's wins.

    def error(self, message: str) -> NoReturn:
        super().error(hide_passwords(message))  # It quotes the arguments, which may be cameras' URLs.


def main(argv: Sequence[str] | None = None) -> int:
    fill_standard_descriptors()
    for fd, stream in enumerate(("stdout", "stderr"), 1):
        if getattr(sys, stream) is None:  # Python found it closed.
            setattr(sys, stream, open(fd, "w", closefd=False))  # noqa: SIM115
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="tensord", description="The inference service for Linux edge boards.")
    parser.add_argument("--version", action="version", version=f"tensord {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(main=command.main)
    arguments, unknown = parser.parse_known_args(words or ["--help"])
    if unknown:  # argparse would show the usage of `tensord` itself, which has none of the command's options.
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    sys.argv[:1] = [arguments.parser.prog]  # By this name the status lists the process as a client.
    warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a letter of a name.
    try:
        status: int = arguments.main(arguments)
        sys.stdout.flush()
    except Error as error:
        _complain(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As with `| head`. Python would complain once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def _complain(text: str) -> None:
    print("tensord: " + "\n  ".join(printable_lines(text)), file=sys.stderr)
