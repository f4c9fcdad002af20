"""`tensord exec`: become a program whose Python processes import the stand-ins in place of the runtimes."""

import argparse
import os
import re
import shutil
import signal
import site
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import msgspec

import tensord
from tensord._link.launch import PrivateDaemon
from tensord_daemon.cli.common import add_runtime_dir, connect_or_launch, positive
from tensord_shm import exec_settings
from tensord_shm.text import choices

_PACKAGE = Path(tensord.__file__).parent
_STARTUP = _PACKAGE / "compat" / "_startup"
_PYTHON = re.compile(r"python[\d.]*")
_LONGEST_FIRST_LINE = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--device NAME] [--threads N] [--runtime-dir DIR] -- PROGRAM [ARGUMENT ...]"
    parser.add_argument(
        "--device",
        metavar="NAME",
        help="for models that ask for no delegate or provider; auto takes the fastest, whose numbers may differ "
        "(default: the runtime that the program imports)",
    )
    parser.add_argument(
        "--threads",
        type=positive(int),
        default=1,
        metavar="N",
        help="for each run, where the program names no number (default: 1)",
    )
    add_runtime_dir(parser)
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="PROGRAM", help="with its arguments")


def main(arguments: argparse.Namespace) -> int:
    command = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not command:
        raise tensord.InvalidArgumentError("name a program, as in: tensord exec -- python3 app.py")
    program = _find(command[0])
    _check_reads_environment(program, command[1:])
    with connect_or_launch(arguments) as runtime:
        if arguments.device not in (None, "auto"):
            _check_device(runtime, arguments.device)
        if isinstance(daemon := runtime._session.private_daemon, PrivateDaemon):
            print(
                "tensord: no daemon is running, so this program gets a private one",
                file=sys.stderr,
                flush=True,
            )
            daemon.keep_across_exec()
        for number in (
            signal.SIGPIPE,
            signal.SIGXFSZ,
        ):  # Python ignores these, which the program would inherit.
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execve(program, command, os.environ | _environment(arguments, runtime))
        except OSError as error:
            raise tensord.InvalidArgumentError(f"cannot run {program}: {error.strerror}") from None


def _environment(arguments: argparse.Namespace, runtime: tensord.Runtime) -> dict[str, str]:
    # Those that Python itself added to the path, in its order, and not what PYTHONPATH or the current folder did.
    installed = {*site.getsitepackages(), site.getusersitepackages(), str(_PACKAGE.parent)}
    settings = exec_settings.Settings(
        device=arguments.device,
        threads=arguments.threads,
        python=EXTENSION_SUFFIXES[0],
        folders=tuple(folder for folder in sys.path if folder in installed),
    )
    return {
        exec_settings.VARIABLE: msgspec.json.encode(settings).decode(),
        "TENSORD_RUNTIME_DIR": str(runtime.runtime_dir),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
    }


def _find(name: str) -> str:
    if found := shutil.which(name):
        return found
    if Path(name).is_file():
        raise tensord.InvalidArgumentError(f"{name} is no command; try: tensord exec -- python3 {name}")
    raise tensord.NotFoundError(f"there is no program {name}")


def _check_device(runtime: tensord.Runtime, name: str) -> None:
    devices = {device.name: device for device in runtime.devices()}
    if name not in devices:
        raise tensord.NotFoundError(f"there is no device {name!r}; {choices(name, ['auto', *devices])}")
    if not devices[name].available:
        raise tensord.DeviceUnavailableError(devices[name].reason)


def _check_reads_environment(program: str, words: Sequence[str]) -> None:
    """With some flags, Python would not hear of the stand-ins, and the program would quietly use the real runtime."""
    command = [program, *words]
    if os.access(program, os.R_OK):
        with Path(program).open("rb") as file:
            if (line := file.readline(_LONGEST_FIRST_LINE)).startswith(b"#!"):
                command = [*os.fsdecode(line[2:]).split(), program]
    while command and (Path(command[0]).name == "env" or command[0].startswith("-")):
        del command[0]
    if command and _PYTHON.fullmatch(Path(command[0]).name) and (flag := _isolating_flag(command[1:])):
        raise tensord.InvalidArgumentError(
            f"Python's flag -{flag} keeps the stand-ins out; run the program as `{command[0]} SCRIPT`, without it"
        )


def _isolating_flag(words: Sequence[str]) -> str | None:
    remaining = iter(words)
    for word in remaining:
        # Plain flags, then perhaps one that takes a value: c and m end Python's own arguments, W and X do not.
        if not (flags := re.fullmatch(r"-([^-cmWX]*)(?:([cmWX])(.*))?", word, re.DOTALL)):
            break
        if found := re.search("[EIS]", flags[1]):
            return found[0]
        if flags[2] in ("c", "m") or word == "-":
            break
        if flags[2] and not flags[3]:
            next(remaining, None)
    return None
