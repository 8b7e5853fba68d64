"""Who may talk to the server."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers

from embedstore.errors import InputError
from embedstore.service.limits import ForbiddenError, UnauthorizedError

SHORTEST_TOKEN = 16

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d+)?")


class Access:
    """The server listens at `host`, and is also known as any of `hostnames`."""

    def __init__(
        self, host: str = "127.0.0.1", token: str | None = None, hostnames: Sequence[str] = ()
    ) -> None:
        if token is not None and not re.fullmatch(rf"[!-~]{{{SHORTEST_TOKEN},}}", token):
            raise InputError(f"The token must be at least {SHORTEST_TOKEN} ASCII characters, with no spaces.")
        if token is None and not all(map(_is_loopback, [host, *hostnames])):
            raise InputError(
                "Other machines could reach this server, so it needs a token; "
                "set EMBEDSTORE_TOKEN to a secret, "
                "such as the output of: openssl rand -hex 16"
            )
        self.host, self.token = host, token
        own = () if _is_loopback(host) else (host, socket.gethostname())
        self._names = {name.lower() for name in (*own, *hostnames)}

    def check(self, headers: Headers, *, is_public: bool) -> None:
        """What `is_public` holds no data, so it needs no token and may be linked to."""
        host = headers.get("host", "").lower()
        match = _HOST.fullmatch(host)
        name = match and (match[1] or match[2])
        # A page can point its own name at this machine, but it cannot make an address its name.
        if not name or not (_is_loopback(name) or name in self._names or (self.token and _address(name))):
            raise ForbiddenError(
                "The Host header names another server; the operator can add a name with --hostname."
            )
        if is_public:
            return
        is_own_origin = "origin" not in headers or headers["origin"].lower().partition("://")[2] == host
        if not is_own_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise ForbiddenError("Requests from the pages of other sites are refused.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self.token and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), self.token.encode())
        ):
            raise UnauthorizedError("This server needs its token, in the header Authorization: Bearer TOKEN.")


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name.lower() == "localhost"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
