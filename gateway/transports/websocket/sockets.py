"""Reading and writing a client's socket, with a deadline on every write."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from gateway.dialects.base import Message

WRITE_TIMEOUT_S = 10
# The ASGI extension under which our own server offers `Controls`.
EXTENSION = "duplex-gateway"

_encode = msgspec.json.Encoder().encode


@dataclass(slots=True)
class Controls:
    """What the gateway's own server can do for a socket. Under any other server these do nothing."""

    claim: Callable[[], None] = lambda: None  # The socket has a call, so it may stay open.
    admit: Callable[[], None] = lambda: None  # The call has a slot, so it may use more memory.
    # Gets each message first, because most only add a little audio to a buffer and need not wake a task.
    absorb: Callable[[bytes], bool] | None = None


def controls(socket: WebSocket) -> Controls:
    found: Controls = socket.scope.get("extensions", {}).get(EXTENSION, {}).get("controls") or Controls()
    return found


def as_text(message: Message) -> str:
    return _encode(message).decode()


async def send(socket: WebSocket, texts: Iterable[str], close: tuple[int, str] | None = None) -> None:
    async with asyncio.timeout(WRITE_TIMEOUT_S):
        for text in texts:
            await socket.send_text(text)
        if close:
            await socket.close(*close)


async def send_last(socket: WebSocket, messages: Iterable[Message], close: tuple[int, str]) -> None:
    with suppress(WebSocketDisconnect, TimeoutError, RuntimeError):
        await send(socket, map(as_text, messages), close)


async def receive(socket: WebSocket) -> str | bytes | None:
    message = await socket.receive()
    if message["type"] == "websocket.receive":
        return message.get("text") or message.get("bytes") or ""
    socket.state.close_code = message.get("code")
    return None
