"""Where a source of pictures is, and what may be shown of that."""

from __future__ import annotations

import enum
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from tensord_shm.errors import InvalidArgumentError
from tensord_shm.text import choices

PROGRAM = "program"
OTHER_CAMERA = "camera:"
"""The two sources that have no address: a program's feed, and the start of `camera:NAME`."""

_USUAL_SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps")
_SCHEMES = frozenset((
    *_USUAL_SCHEMES, "amqp", "async", "bluray", "cache", "concat", "concatf", "crypto", "data", "dtls", "fd",
    "ffrtmpcrypt", "ffrtmphttp", "file", "ftp", "gopher", "gophers", "hls", "httpproxy", "ipfs", "ipns", "mmsh",
    "mmst", "pipe", "rist", "rtmfp", "rtmpe", "rtmpt", "rtmpte", "rtmpts", "rtp", "sap", "satip", "sctp", "sftp",
    "shared", "smb", "srt", "srtp", "subfile", "tcp", "tls", "udp", "udplite", "unix", "zmq",
))  # fmt: skip
"""All that some build of FFmpeg reads. They are listed here because the supervisor does not load FFmpeg."""

_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]*://)(?P<authority>[^/?#]*)(?P<rest>.*)", re.IGNORECASE | re.DOTALL
)
_URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+]*://[^\s'\"]\S*?(?=['\"]?(\s|$))", re.IGNORECASE)
_HOST = re.compile(r"(?P<name>\[[^\]]*\]|[^:]*)(:(?P<port>[0-9]*))?")
_USUAL_SCHEME = "|".join(_USUAL_SCHEMES)
_BROKEN_URL = re.compile(
    rf"[^/]*:(//|\\\\)|({_USUAL_SCHEME}) *(:|;|//)|[0-9]+(\.[0-9]+){{3}}:[0-9]", re.IGNORECASE
)
"""A slip in or before the `://`, or an IP address and a port with no scheme."""
_LOGIN = re.compile(
    rf"^([^/]*//|({_USUAL_SCHEME})/)?[^/]*:.*@|/.*(pass(word|wd)?|pwd)=", re.IGNORECASE | re.DOTALL
)
_PLAIN_SEGMENT = re.compile(r"[\w.-]*")
_HINT_OF_SECRET = re.compile(
    r"pass|pwd|secret|token|key|auth|login|user|admin|^(?=.*[0-9])(?=.*[a-z])[0-9a-z]{16,}", re.IGNORECASE
)
"""A word after which a path may go on with a password, or a long run of letters and digits, which may be a key."""
_ENCODING_ADVICE = "percent-encode these characters of a password: # as %23, / as %2F, ? as %3F, @ as %40"


class Medium(enum.Enum):
    FILE = enum.auto()
    DEVICE = enum.auto()
    NETWORK = enum.auto()


@dataclass(frozen=True)
class SourceAddress:
    name: str
    """For messages, logs and status. It holds no password."""
    medium: Medium
    location: str = field(repr=False)
    """A path or a URL, only for opening it."""

    @classmethod
    def parse(cls, text: str) -> SourceAddress:
        """A URL, the path of a V4L2 device, which need not exist yet, or the path of a file."""
        if url := _URL.fullmatch(text.strip()):
            if url["scheme"].lower() == "file://":
                return cls.parse(unquote(url["rest"]))
            _check_can_open(url)
            return cls(_name_of(url), Medium.NETWORK, url["scheme"].lower() + url["authority"] + url["rest"])
        if _is_meant_as_url(text) and not os.path.lexists(text):
            # It is not quoted, because there is no telling where its password is.
            raise InvalidArgumentError(
                "a source that looks like a camera's address is neither a file nor a URL; "
                "begin it with rtsp:// or http://"
            )
        is_device = text.startswith(("/dev/video", "/dev/v4l/")) or _is_char_device(Path(text))
        return cls(text, Medium.DEVICE if is_device else Medium.FILE, text)

    @property
    def advice(self) -> str:
        """To add to the message of a failure, if the URL may not mean what its writer meant."""
        url = _URL.fullmatch(self.location)
        return f"; {_ENCODING_ADVICE}" if url and _login_may_run_on(url) else ""


def anchored(source: str, folder: Path) -> str:
    """A camera's source, with a file's path made absolute."""
    if source == PROGRAM or source.startswith(OTHER_CAMERA) or is_url(source):
        return source
    path = folder / os.path.expanduser(source)  # noqa: PTH111
    # What may be a URL stays as it is, for `SourceAddress.parse` to refuse: as a path, its password would be shown.
    return source if _is_meant_as_url(source) and not os.path.lexists(path) else str(path)


def is_url(text: str) -> bool:
    return _URL.fullmatch(text.strip()) is not None


def hide_passwords(text: str) -> str:
    """The text with each URL in it cut down to its name."""
    return _URL_IN_TEXT.sub(lambda found: _URL.sub(_name_of, found[0]), text)


def _is_meant_as_url(text: str) -> bool:
    return bool(_BROKEN_URL.match(text.strip()) or _LOGIN.search(text))


def _check_can_open(url: re.Match[str]) -> None:
    scheme = url["scheme"].lower().removesuffix("://")
    if not _SCHEMES.issuperset(scheme.split("+")):  # As in crypto+https://, one may wrap another.
        # The rest is not quoted: in me://secret?@host, which has no scheme, it is a password.
        raise InvalidArgumentError(
            f"a URL has the unknown scheme {scheme!r}; {choices(scheme, _USUAL_SCHEMES)}"
        )
    # FFmpeg would take the start of such a password for a host or a port, and go there.
    if not (host := _HOST.fullmatch(_host(url))) or "@" in url["rest"].partition("#")[2]:
        raise InvalidArgumentError(f"{_name_of(url)} has no valid host and port; {_ENCODING_ADVICE}")
    if scheme in _USUAL_SCHEMES and not host["name"]:
        raise InvalidArgumentError(f"a URL has no host; write it as {scheme}://HOST/PATH")
    if float(host["port"] or 0) > 65535:  # It is not quoted: in rtsp://me:123456, it is a password.
        raise InvalidArgumentError(f"the port of a URL is over 65535; write it as {scheme}://HOST:PORT/PATH")


def _name_of(url: re.Match[str]) -> str:
    """Cameras take passwords before the host, in the path and in the query, so only what is plain is kept."""
    if _login_may_run_on(url) or not _HOST.fullmatch(_host(url)):
        return f"{url['scheme']}..."
    password = url["authority"].rpartition("@")[0].partition(":")[2]
    kept = []
    for segment in re.split(r"[?#]", url["rest"])[0].split("/"):
        if (
            not _PLAIN_SEGMENT.fullmatch(segment)
            or _HINT_OF_SECRET.search(segment)
            or (password and password in segment)
        ):
            kept.append("...")
            break
        kept.append(segment)
    return url["scheme"] + _host(url) + "/".join(kept)


def _host(url: re.Match[str]) -> str:
    return url["authority"].rpartition("@")[2]


def _login_may_run_on(url: re.Match[str]) -> bool:
    """In rtsp://me:12/34@host, as in http://host:80/?password=a@b, any part may be the password."""
    return ":" in url["authority"] and "@" in url["rest"]


def _is_char_device(path: Path) -> bool:
    try:
        return path.is_char_device()
    except OSError:
        return False
