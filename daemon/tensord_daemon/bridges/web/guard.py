"""Who may use the page: a request needs a known Host, no foreign Origin, and the token."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable

from aiohttp import web

_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+))(?::[0-9]{1,5})?")
_TOKEN_PROTOCOL = "token."
"""A browser can give a WebSocket no Authorization header. It offers this and the token's hex as a subprotocol."""


class Guard:
    """Its methods raise the reply to a request that may not pass."""

    def __init__(self, token: bytes, host_names: Iterable[str]) -> None:
        self._token = token
        machine = socket.gethostname()
        own_names = ("localhost", machine, f"{machine.partition('.')[0]}.local")
        self._host_names = {_plain(name) for name in (*own_names, *host_names)}

    def check_host(self, request: web.Request) -> None:
        """A foreign site can point its own name at this machine, and so become the page's origin.

        It cannot do that with a bare address, so all addresses pass.
        """
        if not (host := _HOST.fullmatch(request.headers.get("Host", "").lower())):
            raise web.HTTPBadRequest(text="the request has no valid Host header")
        name = _plain(host["address"] or host["name"])
        if name not in self._host_names and not _is_address(name):
            raise web.HTTPForbidden(
                text=f"the bridge does not answer to the name {name[:253]}; "
                "use its IP address, or start it with --allow-host and that name"
            )

    def check_origin(self, request: web.Request) -> None:
        host, origin = request.headers["Host"].lower(), request.headers.get("Origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise web.HTTPForbidden(
                text="the request comes from a page of another origin; a proxy must pass the Host header on"
            )

    def check_token(self, request: web.Request) -> None:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        protocols = map(str.strip, request.headers.get("Sec-WebSocket-Protocol", "").split(","))
        if scheme.lower() == "bearer":
            given, expected = bearer.strip(), self._token
        else:
            given = next((each for each in protocols if each.startswith(_TOKEN_PROTOCOL)), "")
            expected = (_TOKEN_PROTOCOL + self._token.hex()).encode()
        if not hmac.compare_digest(given.encode(errors="replace"), expected):
            fault = "the token is wrong" if given else "the page needs a token"
            raise web.HTTPUnauthorized(
                text=f"{fault}; open the address that the bridge printed",
                headers={"WWW-Authenticate": "Bearer"},
            )


def _plain(name: str) -> str:
    return name.lower().removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
