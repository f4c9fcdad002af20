"""`tensord service`: systemd units for a tensord that pip installed."""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tensord_daemon.cli.serve import check_vacant
from tensord_daemon.cli.service import account, units
from tensord_daemon.cli.service.check import check
from tensord_daemon.cli.service.units import UnitScope
from tensord_daemon.supervisor.main import read_config
from tensord_shm.errors import ConfigError, InvalidStateError, PermissionDeniedError
from tensord_shm.text import printable

_DEBIAN_PACKAGE = Path("/usr/lib/tensord/bundled")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, action, summary in (
        ("install", _install, "write the units, start the daemon, and have it start at boot"),
        ("uninstall", _uninstall, "stop the daemon and remove the units, but not the configuration"),
    ):
        subparser = actions.add_parser(name, help=summary)
        subparser.add_argument("--user", action="store_true", help="for this user only; needs no root")
        subparser.set_defaults(action=action)
    subparser = actions.add_parser("check", help="check a configuration file, without loading its models")
    subparser.add_argument("file", type=Path, metavar="FILE")
    subparser.set_defaults(action=_check)


def main(arguments: argparse.Namespace) -> int:
    try:
        arguments.action(arguments)
    except OSError as error:
        raise ConfigError(f"cannot use {error.filename}: {error.strerror}") from None
    return 0


def _check(arguments: argparse.Namespace) -> None:
    doubts = check(arguments.file)
    for doubt in doubts:
        _say(f"warning: {doubt}")
    _say(f"{arguments.file} is valid" + (", but names files that are not there" if doubts else ""))


def _install(arguments: argparse.Namespace) -> None:
    scope = _scope(arguments, "install")
    python = Path(sys.executable)
    files = units.render(scope, python)

    # Whatever can be foreseen to fail does so before anything is changed.
    if not scope.user:
        if _DEBIAN_PACKAGE.exists():
            raise InvalidStateError(
                "the Debian package tensord already provides the service; use that one, or remove it first"
            )
        account.check_can_run(python)
    for path in files:
        if os.path.lexists(path) and not units.is_ours(path):
            raise InvalidStateError(
                f"{path} was not written by `tensord service install`; move it away first"
            )
    if scope.config.exists():
        read_config(scope.config)
    if _run(*scope.systemctl, "show", "--value", "--property=ActiveState", units.SOCKET) != "active":
        check_vacant(scope.runtime_dir)

    os.umask(0o022)  # The service's account has to read these, whatever root's habits.
    if not scope.config.exists():
        files[scope.config] = units.template("tensord.toml")
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        _say(f"wrote {path}")
    if not scope.user:
        _run("systemd-sysusers", str(units.ACCOUNTS))
    _run(*scope.systemctl, "daemon-reload")
    _run(*scope.systemctl, "enable", units.SERVICE)
    _run(*scope.systemctl, "restart", units.SERVICE, advice=f"`{scope.journalctl}` says why")
    _run(*scope.systemctl, "try-restart", *units.BRIDGES)

    _say(f"tensord is running. Its configuration is {scope.config}, and `{scope.journalctl}` shows its log.")
    if scope.user:
        _say("To have it run while you are logged out: loginctl enable-linger")
    else:
        user = shlex.quote(os.environ.get("SUDO_USER", "USER"))
        _say(f"To let a user in, from the next login on: sudo usermod -aG {account.NAME} {user}")


def _uninstall(arguments: argparse.Namespace) -> None:
    scope = _scope(arguments, "uninstall")
    written = [path for path in scope.files if units.is_ours(path)]
    if not written:
        _say(f"nothing to remove: `tensord service install` has written no unit to {scope.unit_folder}")
        return
    if names := [path.name for path in written if path.name in units.UNITS]:
        _run(*scope.systemctl, "disable", "--now", *names)
    for path in written:
        path.unlink()
        _say(f"removed {path}")
    _run(*scope.systemctl, "daemon-reload")
    _say(f"kept {scope.config}, the state and the cache{'' if scope.user else ', and the accounts'}")


def _scope(arguments: argparse.Namespace, action: str) -> UnitScope:
    if not Path("/run/systemd/system").is_dir():
        raise InvalidStateError(
            "systemd does not run this machine; have its init run `tensord serve` instead"
        )
    if not arguments.user and os.geteuid():
        command = shlex.join(["sudo", sys.executable, "-m", "tensord_daemon", "service", action])
        raise PermissionDeniedError(
            f"only root can {action} the system's service; run `{command}`, or add --user"
        )
    return UnitScope(arguments.user)


def _run(*command: str, advice: str = "") -> str:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        lines = [f"`{shlex.join(command)}` failed:", *result.stderr.splitlines(), advice]
        raise InvalidStateError("\n  ".join(filter(None, lines)))
    return result.stdout.strip()


def _say(text: str) -> None:
    print(printable(text), flush=True)
