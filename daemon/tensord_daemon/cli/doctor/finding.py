"""What the checks report. `tensord doctor --json` prints a list of these."""

import grp
import pwd
from typing import Literal

import msgspec


class Finding(msgspec.Struct, frozen=True):
    level: Literal["ok", "note", "warning", "problem"]
    """A problem stops something that was asked for. A warning may, and a note does not."""
    check: Literal[
        "socket", "group", "version", "configuration", "worker", "device", "model", "camera", "node"
    ]
    text: str
    fix: str = ""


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
