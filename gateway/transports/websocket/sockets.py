"""Reading and writing a client's socket, with a deadline on every write."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from gateway.dialects.base import Message

WRITE_TIMEOUT_S = 10
# An ASGI extension of our own server, with two functions. It first gives each message to `absorb`, because
# most only add a little sound to a buffer and need not wake a task. `claim` says that a socket has a call.
EXTENSION = "duplex-gateway"

_encode = msgspec.json.Encoder().encode


def extension(socket: WebSocket) -> dict[str, Any]:
    found: dict[str, Any] = socket.scope.get("extensions", {}).get(EXTENSION, {})
    return found


def claim(socket: WebSocket) -> None:
    if claimed := extension(socket).get("claim"):
        claimed()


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
