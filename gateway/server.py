"""Runs a gateway under uvicorn, on a socket of its own."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import uvicorn

from gateway.app import Gateway
from gateway.errors import UserError
from gateway.settings import MAX_MESSAGE_BYTES


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UserError(
            f"cannot listen on {host}:{port} ({cause}); choose another --host or --port"
        ) from error


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command decides what a signal means.


@asynccontextmanager
async def serving(gateway: Gateway, listener: socket.socket, **tls: Any) -> AsyncIterator[None]:
    config = uvicorn.Config(
        gateway.app,
        lifespan="off",
        ws="websockets-sansio",
        ws_per_message_deflate=False,  # It adds half to the cost of a call and gains little on base64.
        # Up to twice the limit, a message can be refused without ending the call.
        ws_max_size=2 * MAX_MESSAGE_BYTES,
        ws_ping_interval=10,
        ws_ping_timeout=30,
        timeout_graceful_shutdown=1,
        log_config=None,
        log_level="error",  # Below this uvicorn logs URLs, which may hold a token.
        access_log=False,
        server_header=False,
        **tls,
    )
    server = _Server(config)
    async with gateway.lifespan():
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            await gateway.drain(0)
            server.should_exit = True
            await task
