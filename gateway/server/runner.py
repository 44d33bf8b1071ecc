"""Runs a gateway under uvicorn, on a socket of its own."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from gateway.base.settings import MAX_MESSAGE_BYTES
from gateway.server.app import Gateway
from gateway.server.connections import BoundedHttpProtocol, BoundedWebSocketProtocol
from gateway.server.tls import Certificate

# Clients such as httpx reuse a connection for 5 s. Closing it at the same moment would lose their request.
KEEP_ALIVE_S = 15
PING_S = 10.0


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command decides what a signal means.


@asynccontextmanager
async def serving(
    gateway: Gateway, listeners: list[socket.socket], certificate: Certificate | None = None
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        gateway.app,
        lifespan="off",
        http=BoundedHttpProtocol,
        ws=BoundedWebSocketProtocol,
        ws_per_message_deflate=False,  # It adds half to the cost of a call, and gains little on base64.
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_ping_interval=PING_S,
        ws_ping_timeout=3 * PING_S,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=1,
        log_config=None,
        log_level="error",  # Below this uvicorn logs URLs, which may hold a token.
        access_log=False,
        server_header=False,
        ssl_certfile=certificate.chain if certificate else None,
        ssl_keyfile=certificate.key if certificate else None,
    )
    server = _Server(config)
    async with gateway.lifespan():
        task = asyncio.create_task(server.serve(listeners))
        try:
            yield
        finally:
            await gateway.drain(0)
            server.should_exit = True
            await task
