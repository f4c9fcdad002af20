"""Whether the service's account can run this installation. One in a home folder often belongs to its user alone."""

import os
import pwd
import shlex
import stat
import subprocess
from pathlib import Path

import tensord_daemon
from tensord_shm.errors import PermissionDeniedError

NAME = "tensord"

_NOBODY = 65534
_HIDDEN_BY_THE_SANDBOX = (Path("/tmp"), Path("/var/tmp"))
_ELSEWHERE = (
    "Install tensord where every account can read it, as in a virtual environment made with "
    "`sudo /usr/bin/python3 -m venv /opt/tensord`, or run `tensord service install --user` without sudo"
)


def check_can_run(python: Path) -> None:
    """Try it, as that account and without the caller's environment. Only root can."""
    package = Path(tensord_daemon.__file__)
    needed = [python, python.resolve(), package, package.resolve()]
    refusal = f"the service's account cannot run {python}"
    for folder in _HIDDEN_BY_THE_SANDBOX:
        if any(path.is_relative_to(folder) for path in needed):
            raise PermissionDeniedError(f"{refusal}: the service has a {folder} of its own.\n  {_ELSEWHERE}")
    if failure := _try(python):
        if closed := _first_closed(needed):
            failure = (
                f"{closed} is closed to it. To open it to every account: chmod o+x {shlex.quote(str(closed))}"
            )
        raise PermissionDeniedError(f"{refusal}: {failure}\n  {_ELSEWHERE}")


def _try(python: Path) -> str:
    """Why it failed, if it did."""
    try:
        entry = pwd.getpwnam(NAME)
        uid, gid, groups = entry.pw_uid, entry.pw_gid, os.getgrouplist(NAME, entry.pw_gid)
    except KeyError:  # It will be as much of a stranger to these files.
        uid, gid, groups = _NOBODY, _NOBODY, []
    try:
        result = subprocess.run(
            [python, "-s", "-c", "import tensord_daemon.cli.serve, tensord_daemon.worker.service"],
            user=uid,
            group=gid,
            extra_groups=groups,
            env={},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return str(error.strerror)
    if result.returncode:
        return result.stderr.strip().rpartition("\n")[2] or f"it exited with status {result.returncode}"
    return ""


def _first_closed(paths: list[Path]) -> Path | None:
    folders = (folder for path in paths for folder in reversed(path.parents))
    return next((folder for folder in folders if not folder.stat().st_mode & stat.S_IXOTH), None)
