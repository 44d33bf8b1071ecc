"""This machine's addresses and ports."""

import ipaddress
import os
import socket
from urllib.parse import urlsplit

from aioice.ice import get_host_addresses

from gateway.base.errors import UserError


def listen(host: str, port: int, shared: bool = False) -> socket.socket:
    """The system spreads connections over all `shared` listeners of a port."""
    try:
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server((host, port), family=family, backlog=2048, reuse_port=shared)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UserError(
            f"cannot listen on {host}:{port} ({cause}); choose another --host or --port"
        ) from error


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def own_addresses(host: str) -> list[str]:
    """What a listener on `host` can be reached at."""
    if host not in ("0.0.0.0", "::"):
        return [host]
    return [*get_host_addresses(use_ipv4=True, use_ipv6=host == "::"), "127.0.0.1"]


def address_towards(host: str) -> str:
    """The one local address from which `host` is reached. Connecting a UDP socket sends nothing."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def url_of(scheme: str, listener: socket.socket, host: str | None = None) -> str:
    bound, port = listener.getsockname()[:2]
    host = host or own_addresses(bound)[0]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def reachable_url(scheme: str, listener: socket.socket, store: str | None, named: str | None) -> str:
    """The URL of `listener` for others: with the host `named`, or else our address towards the store."""
    host, store_host = listener.getsockname()[0], urlsplit(store or "").hostname
    if not named and store_host and ipaddress.ip_address(host).is_unspecified:
        try:
            host = address_towards(store_host)
        except OSError as error:
            raise UserError(f"cannot find the store's host {store_host}; check --store") from error
    return url_of(scheme, listener, named or host)
