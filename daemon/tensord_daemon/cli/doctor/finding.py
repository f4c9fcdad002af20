"""What the checks report. `tensord doctor --json` prints a list of these."""

import grp
import pwd
from collections.abc import Iterable
from typing import Literal

import msgspec

from tensord_daemon.logs import printable_lines
from tensord_shm.text import printable


class Finding(msgspec.Struct, frozen=True):
    level: Literal["ok", "note", "warning", "problem"]
    """A problem stops something that was asked for. A warning may, and a note does not."""
    check: Literal[
        "socket", "group", "version", "configuration", "worker", "device", "model", "camera", "node"
    ]
    text: str
    fix: str = ""


def show(findings: Iterable[Finding]) -> None:
    for finding in findings:
        print(f"{finding.level:8} {finding.check:13}", f"\n{'':25}".join(printable_lines(finding.text)))
        if finding.fix:
            print(f"{'':8} {'fix:':>13} {printable(finding.fix)}")


def user_name(uid: int) -> str:
    """The number where there is no name, as in a container."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)
