"""Where an HTTP bridge listens, and who may use it there."""

import codecs
import ipaddress
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensord import ConfigError
from tensord_daemon.bridges.sockets import binding_to
from tensord_shm.linux import SOMAXCONN

_TOKEN = re.compile(rb"[!-~]{16,1024}")


@dataclass(frozen=True)
class ListenAddress:
    family: socket.AddressFamily
    where: Any
    """As `socket.bind` takes it. A name is resolved once, so that what is checked is what is bound."""

    @classmethod
    def parse(cls, text: str) -> "ListenAddress":
        if text.startswith("unix:") and (path := text.removeprefix("unix:")):
            return cls(socket.AF_UNIX, path)
        if not (match := re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", text)) or int(match[2]) > 65535:
            raise ConfigError(f"--listen takes HOST:PORT or unix:PATH, not {text!r}")
        try:
            family, *_, where = socket.getaddrinfo(match[1], int(match[2]), type=socket.SOCK_STREAM)[0]
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot find the address of {match[1]!r}: {error}") from None
        return cls(family, where)

    def __str__(self) -> str:
        if self.family == socket.AF_UNIX:
            return f"unix:{self.where}"
        return ("[{}]:{}" if self.family == socket.AF_INET6 else "{}:{}").format(*self.where)

    def check_exposure(self, *, has_token: bool, allow_unauthenticated: bool, shared_memory: bool) -> None:
        if self.family == socket.AF_UNIX or ipaddress.ip_address(self.where[0]).is_loopback:
            return
        if shared_memory:
            raise ConfigError(f"--shared-memory needs a loopback address or a Unix socket, not {self}")
        if not has_token and not allow_unauthenticated:
            raise ConfigError(
                f"other machines can reach {self}; give a --token-file, or --allow-unauthenticated "
                f"if anybody there may run the models"
            )

    def listen(self) -> socket.socket:
        try:
            if self.family != socket.AF_UNIX:
                return socket.create_server(self.where, family=self.family, backlog=SOMAXCONN)
            with binding_to(Path(self.where)):
                return socket.create_server(self.where, family=self.family, backlog=SOMAXCONN)
        except OSError as error:
            raise ConfigError(f"cannot listen at {self}: {error}; choose another with --listen") from None


def read_token(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            token = file.read(4096).removeprefix(codecs.BOM_UTF8).strip()
    except OSError as error:
        raise ConfigError(f"cannot read the token file {path}: {error.strerror}") from None
    if not _TOKEN.fullmatch(token):
        raise ConfigError(
            f"{path} must hold one token of 16 to 1024 ASCII characters without spaces; "
            f"make one with `openssl rand -hex 32`"
        )
    return token
