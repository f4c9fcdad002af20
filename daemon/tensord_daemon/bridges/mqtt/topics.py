"""The names of the topics. A name is always exactly one level, and different names are different levels."""

import contextlib
import hashlib
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from tensord import ConfigError

ONLINE, OFFLINE = b"online", b"offline"

_MAX_LEVEL_LENGTH = 200
_MACHINE_ID = Path("/etc/machine-id")


def level(name: str) -> str:
    """Escapes as in a URL, but only what MQTT reserves or forbids.

    An escape is `%` and two digits, so no other name gives the lone `%` of an empty or a shortened one.
    """
    text = "".join(
        char if char.isprintable() and char not in "/+#%" else quote(char, safe="", errors="surrogatepass")
        for char in name
    )
    if len(text) > _MAX_LEVEL_LENGTH:
        return f"{text[:_MAX_LEVEL_LENGTH]}%-{digest(text)}"
    return text or "%"


def digest(text: str) -> str:
    """Stands for the text where only letters and digits may."""
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def checked_prefix(option: str, prefix: str) -> str:
    """Unlike a name, it may have several levels."""
    prefix = prefix.removesuffix("/")
    if prefix.startswith("$") or any(level(part) != part for part in prefix.split("/")):
        raise ConfigError(
            f"{option} must be a topic without wildcards, %, empty levels or a leading $, not {prefix!r}"
        )
    return prefix


def board_name(given: str | None) -> str:
    """Boards often keep the host name of their image, so by default a digest of the machine's id is added."""
    if given is not None:
        if not (given and given.isprintable()):
            raise ConfigError(f"--name must be printable and not empty, not {given!r}")
        return given
    name = socket.gethostname().partition(".")[0]
    with contextlib.suppress(OSError):  # A container may have none.
        if machine := _MACHINE_ID.read_text().strip():
            return f"{name}-{digest(f'tensord {machine}')[:6]}"
    return name


@dataclass(frozen=True)
class BoardTopics:
    prefix: str
    name: str

    @property
    def root(self) -> str:
        return f"{self.prefix}/{level(self.name)}"

    @property
    def status(self) -> str:
        return f"{self.root}/status"

    @property
    def missed_events(self) -> str:
        return f"{self.root}/missed_events"

    @property
    def every_info(self) -> str:
        return f"{self.root}/cameras/+/info"


class CameraTopics:
    def __init__(self, board: BoardTopics, name: str) -> None:
        self.board = board
        self.name = name
        self.root = f"{board.root}/cameras/{level(name)}"
        self.info = f"{self.root}/info"
        self.status = f"{self.root}/status"
        self.events = f"{self.root}/events"
        self.snapshot = f"{self.root}/snapshot"
        self.best_class = f"{self.root}/class"

    def entries(self, zone: str, label: str | None) -> str:
        return _of_class(f"{self.root}/zones/{level(zone)}/entries", label)

    def crossings(self, line: str, direction: str, label: str | None) -> str:
        return _of_class(f"{self.root}/lines/{level(line)}/crossings/{level(direction)}", label)

    def count(self, zone: str | None, label: str | None) -> str:
        """None stands for the whole picture, and for all classes."""
        place = self.root if zone is None else f"{self.root}/zones/{level(zone)}"
        return _of_class(f"{place}/count", label)


def _of_class(topic: str, label: str | None) -> str:
    return topic if label is None else f"{topic}/{level(label)}"
