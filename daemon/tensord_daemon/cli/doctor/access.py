"""Why this process can or cannot reach a daemon."""

import grp
import os
import shlex
import stat
from collections.abc import Iterator
from pathlib import Path

from tensord_daemon.cli.doctor.finding import Finding, group_name, user_name
from tensord_daemon.cli.service.units import SERVICE, SOCKET, UnitScope
from tensord_daemon.supervisor.main import read_config
from tensord_shm.errors import ConfigError, Error
from tensord_shm.protocol.control import SOCKET_NAME, runtime_dirs

_PACKAGED_UNITS = Path("/lib/systemd/system")


def admitted(runtime_dir: Path) -> Iterator[Finding]:
    group = (runtime_dir / SOCKET_NAME).stat().st_gid
    yield Finding(
        "ok", "group", f"{user_name(os.geteuid())} may use it, as may the group {group_name(group)}"
    )


def refused(runtime_dir: Path | None, error: Error) -> Iterator[Finding]:
    barriers = filter(None, (_barrier(folder / SOCKET_NAME) for folder in runtime_dirs(runtime_dir)))
    if not (path := next(barriers, None)):
        yield Finding("problem", "socket", str(error), "look for a denial by AppArmor or SELinux")
        return
    info = path.stat()
    user, group = user_name(os.geteuid()), group_name(info.st_gid)
    needed = stat.S_IXGRP if stat.S_ISDIR(info.st_mode) else stat.S_IWGRP
    if not info.st_mode & needed or not info.st_gid:
        yield Finding(
            "problem",
            "group",
            f"{path} ({stat.filemode(info.st_mode)}) is only for {user_name(info.st_uid)}",
            "run as that user, or share a daemon with `sudo tensord service install`",
        )
        return
    try:
        members = grp.getgrgid(info.st_gid).gr_mem
    except KeyError:
        state = f"this process is not in the group {group}"
        fix = f"start the container with --group-add {group}"
    else:
        if user in members:
            state = f"{user} joined the group {group} after this session began"
            fix = f"log in again, or run `newgrp {shlex.quote(group)}`"
        else:
            state = f"{user} is not in the group {group}"
            fix = f"run `{shlex.join(['sudo', 'usermod', '-aG', group, user])}`, then log in again"
    yield Finding("problem", "group", f"no permission to open {path}: {state}", fix)


def absent(runtime_dir: Path | None, error: Error) -> Iterator[Finding]:
    reason = str(error).partition(". Start one")[0]
    scope = next(filter(None, map(_installed, runtime_dirs(runtime_dir))), None)
    if not scope:
        fix = "run `tensord serve`, or `sudo tensord service install` for a daemon that starts at boot"
        yield Finding("problem", "socket", reason, fix)
        return
    # Only the socket's own unit brings back a socket that was deleted.
    command = " ".join([*scope.systemctl, "restart", SOCKET, SERVICE])
    fix = f"run `{'' if scope.user else 'sudo '}{command}`; if that fails, `{scope.journalctl}` says why"
    yield Finding("problem", "socket", reason, fix)
    try:
        read_config(scope.config)
    except ConfigError as fault:
        yield Finding(
            "problem", "configuration", str(fault), "correct the file; the daemon cannot start with it"
        )


def _barrier(socket: Path) -> Path | None:
    """The first thing on the way to the socket that stops this process."""
    for path, right in (*((folder, os.X_OK) for folder in reversed(socket.parents)), (socket, os.W_OK)):
        if not path.exists():
            return None
        if not os.access(path, right, effective_ids=True):
            return path
    return None


def _installed(runtime_dir: Path) -> UnitScope | None:
    """The service that should be serving this directory."""
    for scope in (UnitScope(user=False), UnitScope(user=True)):
        folders = [scope.unit_folder] if scope.user else [scope.unit_folder, _PACKAGED_UNITS]
        if runtime_dir == scope.runtime_dir and any((folder / SERVICE).exists() for folder in folders):
            return scope
    return None
