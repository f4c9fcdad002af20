"""Where the broker is, and how the bridge and the broker know each other."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tensord import ConfigError

_PLAIN_PORT, _TLS_PORT = 1883, 8883
_MAX_PASSWORD_LENGTH = 8192


@dataclass(frozen=True)
class BrokerAddress:
    host: str
    port: int
    tls: bool

    @classmethod
    def parse(cls, text: str, *, tls: bool) -> "BrokerAddress":
        """The port that is registered for TLS turns it on, so that a forgotten option gives no password away."""
        if "@" in text:
            raise ConfigError("--broker takes no login; give it with --username and --password-file")
        refusal = ConfigError(f"--broker takes HOST or HOST:PORT, with an IPv6 address in [], not {text!r}")
        try:
            url = urlsplit(text if "://" in text else f"mqtt://{text}")
            host, port = (url.hostname or "").encode("idna").decode(), url.port
        except ValueError:
            raise refusal from None
        if not host or port == 0 or url.scheme not in ("mqtt", "mqtts") or url.path.strip("/") or url.query:
            raise refusal
        tls = tls or url.scheme == "mqtts" or port == _TLS_PORT
        return cls(host, port or (_TLS_PORT if tls else _PLAIN_PORT), tls)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class BrokerLogin:
    username: str | None
    password_file: Path | None

    def __post_init__(self) -> None:
        if self.password_file and not self.username:
            raise ConfigError("--password-file needs a --username")
        if self.username and not self.username.isprintable():
            raise ConfigError(f"--username must be printable, not {self.username!r}")
        self.read_password()

    def read_password(self) -> str | None:
        """No message quotes the file."""
        if not (path := self.password_file):
            return None
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(_MAX_PASSWORD_LENGTH + 1)
        except OSError as error:
            raise ConfigError(f"cannot read the password file {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ConfigError(f"the password file {path} is not UTF-8; save it as UTF-8") from None
        password = text.strip()
        if not password or len(text) > _MAX_PASSWORD_LENGTH or "\n" in password or "\0" in password:
            raise ConfigError(f"the password file {path} must hold one line of UTF-8: the password alone")
        return password


@dataclass(frozen=True)
class Broker:
    address: BrokerAddress
    login: BrokerLogin
    tls: ssl.SSLContext | None

    def __str__(self) -> str:
        return f"the broker at {self.address}"


def tls_context(ca_file: Path | None, cert_file: Path | None, key_file: Path | None) -> ssl.SSLContext:
    """It verifies the broker's certificate and name, against `ca_file` alone or else the system's authorities."""
    if key_file and not cert_file:
        raise ConfigError("--key-file needs a --cert-file")
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ConfigError(
            f"cannot read PEM certificates from --ca-file {ca_file}: {error.strerror}"
        ) from None
    if cert_file:
        try:
            context.load_cert_chain(cert_file, key_file, password="")  # Or OpenSSL would ask the terminal.
        except OSError as error:
            raise ConfigError(
                f"cannot read a PEM certificate from {cert_file} and its key, without a passphrase, from "
                f"{key_file or cert_file}: {error.strerror}"
            ) from None
    return context
