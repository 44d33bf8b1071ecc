"""Where a peer listens, and which helpers it may contact. By default: the gateway's own address, and none."""

import errno
import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from aiortc import RTCConfiguration, RTCIceServer, RTCPeerConnection

from duplex.errors import CallError
from gateway.base.errors import UserError
from gateway.base.network import own_addresses
from gateway.rtc import hooks, sdp

_SERVER = re.compile(
    r"(stun|turns?):(?://)?(?:([^:@]+):([^@]+)@)?([\w.-]+(?::\d+)?(?:\?transport=(?:udp|tcp))?)"
)


class Ice:
    def __init__(
        self,
        host: str,
        port_range: str | None = None,
        public_ip: str | None = None,
        servers: Sequence[str] = (),
    ) -> None:
        self._address = ipaddress.ip_address(socket.getaddrinfo(host, 0)[0][4][0])
        self._ports = _ports(port_range)
        self._next_port = 0
        try:
            self._public_ip = public_ip and str(ipaddress.ip_address(public_ip))
        except ValueError:
            raise UserError(f"--ice-public-ip takes an IP address, not {public_ip!r}") from None
        self._servers = [_server(text) for text in servers]

    @property
    def servers_for_browsers(self) -> list[dict[str, Any]]:
        fields = ("urls", "username", "credential")
        return [
            {name: getattr(server, name) for name in fields if getattr(server, name)}
            for server in self._servers
        ]

    @cached_property
    def _machines_addresses(self) -> list[str]:
        return own_addresses("::")

    def new_peer(self) -> RTCPeerConnection:
        hooks.accept_more_h264()
        return RTCPeerConnection(RTCConfiguration(iceServers=self._servers))

    def bind(self, peer: RTCPeerConnection, offer: str = "") -> None:
        hooks.bind(peer, self._open_sockets, self._public_ip, self._local_firefox(offer))

    def can_reach(self, host: str) -> bool:
        """Names are never resolved: a peer that offers only `.local` ones is found by its own checks."""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        relayed = any(str(server.urls).startswith("turn") for server in self._servers)
        return not address.is_multicast and (address.is_loopback or not self._address.is_loopback or relayed)

    def _local_firefox(self, offer: str) -> tuple[str, int] | None:
        """Where a Firefox on this machine listens. It never sends to loopback, so it needs another socket."""
        if self._address.is_loopback and sdp.is_from_firefox(offer):
            for candidate in sdp.candidates(offer):
                if candidate.protocol.lower() == "udp" and candidate.ip in self._machines_addresses:
                    return candidate.ip, candidate.port
        return None

    def _open_sockets(self) -> list[socket.socket]:
        addresses = [str(self._address)] if self._public_ip else own_addresses(str(self._address))
        for _ in self._ports:
            # In rotation, so that a new call does not get the last one's stray packets.
            port = self._ports[self._next_port % len(self._ports)]
            self._next_port += 1
            with ExitStack() as opened:
                try:
                    sockets = [_bound(opened, address, port) for address in addresses]
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                    continue
                opened.pop_all()
                return sockets
        raise CallError("no_free_port", "every UDP port of --ice-port-range is in use")


def _bound(opened: ExitStack, address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    udp = opened.enter_context(socket.socket(family, socket.SOCK_DGRAM))
    udp.bind((address, port))
    return udp


def _ports(text: str | None) -> range:
    if text is None:
        return range(1)  # Port 0: any.
    bounds = re.fullmatch(r"(\d+)-(\d+)", text)
    if not bounds or not 0 < int(bounds[1]) <= int(bounds[2]) < 65536:
        raise UserError(f"--ice-port-range takes FIRST-LAST, such as 40000-40099, not {text!r}")
    return range(int(bounds[1]), int(bounds[2]) + 1)


def _server(text: str) -> RTCIceServer:
    parts = _SERVER.fullmatch(text)
    if not parts or (parts[1] == "stun") != (parts[2] is None) or (parts[1] == "stun" and "?" in text):
        raise UserError("--ice-server takes stun:HOST:PORT or turn:USER:PASSWORD@HOST:PORT")
    return RTCIceServer(
        f"{parts[1]}:{parts[4]}", parts[2] and unquote(parts[2]), parts[3] and unquote(parts[3])
    )
