"""The files of packaging/systemd, fitted to an installation.

They are written for the Debian package. A pip install differs in its command, and a user's service also lacks
the paragraphs that need root.
"""

import os
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.control import SYSTEM_RUNTIME_DIR

SOCKET, SERVICE = "tensord.socket", "tensord.service"
BRIDGES = ("tensord-frigate.service", "tensord-kserve.service", "tensord-mqtt.service", "tensord-web.service")
UNITS = (SOCKET, SERVICE, *BRIDGES)
ACCOUNTS = Path("/etc/sysusers.d/tensord.conf")

_HEADER = "# Written by `tensord service install`, which replaces it. Make changes with `systemctl edit`.\n"
_COMMAND = "/usr/bin/tensord"
_SYSTEM_ONLY = "# System-wide only"


@dataclass(frozen=True)
class UnitScope:
    """The system's service manager, or this user's."""

    user: bool

    @property
    def systemctl(self) -> tuple[str, ...]:
        return ("systemctl", "--user") if self.user else ("systemctl",)

    @property
    def journalctl(self) -> str:
        return "journalctl --user-unit tensord" if self.user else "sudo journalctl -u tensord"

    @property
    def config(self) -> Path:
        return self._settings / "tensord" / "tensord.toml"

    @property
    def runtime_dir(self) -> Path:
        if self.user:
            return Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}", "tensord")
        return SYSTEM_RUNTIME_DIR

    @property
    def unit_folder(self) -> Path:
        return self._settings / "systemd" / ("user" if self.user else "system")

    @property
    def files(self) -> dict[Path, str]:
        """What an installation consists of, and the template of each."""
        return {self.unit_folder / name: name for name in UNITS} | (
            {} if self.user else {ACCOUNTS: "tensord.sysusers"}
        )

    @property
    def _settings(self) -> Path:
        """What %E means in a unit."""
        if self.user:
            return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return Path("/etc")


def template(name: str) -> str:
    return (resources.files("tensord_daemon") / "systemd" / name).read_text(encoding="utf-8")


def render(scope: UnitScope, python: Path) -> dict[Path, str]:
    command = f"{_executable(python)} -m tensord_daemon"
    files = {}
    for path, name in scope.files.items():
        text = template(name)
        if scope.user:
            text = "\n\n".join(part for part in text.split("\n\n") if not part.startswith(_SYSTEM_ONLY))
            text = text.replace("WantedBy=multi-user.target", "WantedBy=default.target")
        files[path] = _HEADER + text.replace(_COMMAND, command)
    return files


def is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_HEADER.encode())


def _executable(path: Path) -> str:
    """A path as the first word of ExecStart. There, systemd has no way to write the characters refused here."""
    text = str(path)
    if not text.isprintable() or not set(text).isdisjoint("\"'\\$"):
        raise InvalidArgumentError(
            f"systemd cannot run {text!r}; install tensord under a path without quotes, backslashes, "
            "dollar signs and control characters, such as /opt/tensord"
        )
    return '"{}"'.format(text.replace("%", "%%"))
