"""A WebSocket to a worker, with every failure as a `LinkError`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus, WebSocketException

from gateway.links.base import CONNECT_TIMEOUT_S, FINISH_TIMEOUT_S, LinkError, WorkerEndpoint, why_unreachable
from gateway.protocols.native import MAX_MESSAGE_BYTES


@contextmanager
def link_errors(endpoint: WorkerEndpoint) -> Iterator[None]:
    try:
        yield
    except InvalidStatus as error:
        status = error.response.status_code
        hint = {401: endpoint.key_hint, 403: endpoint.key_hint, 404: "; check the URL's scheme and path"}.get(
            status, ""
        )
        raise LinkError(endpoint.name, f"it refused the connection with HTTP {status}{hint}") from error
    except TimeoutError as error:
        raise LinkError(endpoint.name, "it did not answer in time") from error
    except ConnectionClosed as error:
        raise LinkError(endpoint.name, "the connection was lost") from error
    except InvalidMessage as error:
        raise LinkError(endpoint.name, "what answers there is no WebSocket server") from error
    except (OSError, WebSocketException) as error:
        raise LinkError(endpoint.name, why_unreachable(error)) from error


@asynccontextmanager
async def open_socket(endpoint: WorkerEndpoint, url: str, **options: Any) -> AsyncIterator[ClientConnection]:
    if endpoint.trust:
        options["ssl"] = endpoint.trust
    with link_errors(endpoint):
        socket = await connect(
            url,
            additional_headers=endpoint.headers,
            compression=None,
            max_size=MAX_MESSAGE_BYTES,
            open_timeout=CONNECT_TIMEOUT_S,
            close_timeout=0.2,
            proxy=None,
            **options,
        )
    try:
        yield socket
    finally:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    await socket.close()
        finally:
            socket.transport.abort()


async def say_farewell(socket: ClientConnection, farewell: bytes | str) -> None:
    """Send a last message, and wait for the worker to close the socket, which means that its slot is free."""
    with suppress(WebSocketException, TimeoutError):
        async with asyncio.timeout(FINISH_TIMEOUT_S):
            await socket.send(farewell)
            async for _ in socket:
                pass
