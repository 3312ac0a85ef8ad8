"""Opens the socket on which a command serves, as `--host` and `--port` ask."""

import ipaddress
import socket
from typing import NamedTuple

from townsim.errors import UsageError


class Listener(NamedTuple):
    """A listening socket, with the name and the port that a URL gives it."""

    socket: socket.socket
    name: str
    port: int
    is_local: bool


def listen(host: str, port: int) -> Listener:
    if not host.strip():  # which would mean every address
        raise UsageError("--host needs an address, such as 127.0.0.1.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        opened = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(
            f"cannot listen on {host} at port {port}: {cause}. Give another --host or --port."
        ) from None
    bound, port = opened.getsockname()[:2]
    address = ipaddress.ip_address(bound)
    name = socket.gethostname() if address.is_unspecified else host
    return Listener(opened, f"[{name}]" if ":" in name else name, port, address.is_loopback)
