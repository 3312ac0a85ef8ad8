"""Who may use the live page: the socket, the two tokens, and the checks of Host and Origin."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from aiohttp import web

from townsim.cli.listener import listen


class Access:
    """A listening socket, with a token that gives full control and one that only watches."""

    def __init__(self, host: str, port: int) -> None:
        self.socket, name, port, self.is_local = listen(host, port)
        self._names = {"localhost", name.lower().strip("[]")}
        self._token, self._watch_token = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self.watch_path = f"/?token={self._watch_token}"
        origin = f"http://{name}:{port}"
        self.url, self.watch_url = f"{origin}/?token={self._token}", origin + self.watch_path

    def has_control(self, request: web.Request) -> bool:
        """Whether a request has full control, or else may only watch. Any other is refused."""
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if not self._is_ours(host):
            raise web.HTTPForbidden(text="This server does not go by that name.")
        if origin not in (None, f"http://{host}"):
            raise web.HTTPForbidden(text="Requests from other sites are refused.")
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        given = request.query.get("token", bearer).encode(errors="replace")
        if secrets.compare_digest(given, self._token.encode()):
            return True
        if secrets.compare_digest(given, self._watch_token.encode()):
            return False
        raise web.HTTPForbidden(text="Open the whole link that townsim printed, with its token.")

    def _is_ours(self, host: str) -> bool:
        """Another site can point a name of its own at this machine. A tunnel changes the port."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or ipaddress.ip_address(name).is_loopback >= self.is_local
        except ValueError:
            return False
