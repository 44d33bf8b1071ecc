"""A client's connection to a realtime server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol
from urllib.parse import urlsplit

import msgspec
import pybase64
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from duplex.timeline import RATE
from gateway.client.script import Hear, Step
from gateway.errors import UserError
from gateway.pool.spec import shown

Message = dict[str, Any]


REPLY_RATE = 24_000


class Line(Protocol):
    # How far an event can overtake the media that was sent before it.
    media_lag_s: float

    async def send(self, message: Message | str) -> None: ...

    async def play(self, step: Step) -> None:
        """Send sound or a picture."""

    async def receive(self) -> Message | None:
        """The next event, or `None` once the connection has closed."""


def endpoint(url: str, scheme: str, path: str) -> str:
    """Any of the forms in which people write a server's address, as a `scheme` (ws or http) URL."""
    parts = urlsplit(url if "://" in url else f"ws://{url}")
    secure = "s" if parts.scheme in ("wss", "https") else ""
    base = "/v1/realtime" if parts.path.rstrip("/") in ("", "/v1") else parts.path
    return parts._replace(scheme=scheme + secure, path=base + path).geturl()


def step_message(step: Step) -> Message:
    if isinstance(step, Hear):
        return {"type": "input_audio_buffer.append", "audio": step.pcm}
    image = pybase64.b64encode_as_string(step.jpeg)
    return {"type": "input_video_frame.append", "image": image, "timestamp_ms": step.at * 1000 / RATE}


class WebSocketLine:
    media_lag_s = 0.0

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket

    async def send(self, message: Message | str) -> None:
        with suppress(ConnectionClosed):  # `receive` reports it, after what the server said last.
            await self._socket.send(
                message if isinstance(message, str) else msgspec.json.encode(message), text=True
            )

    async def play(self, step: Step) -> None:
        await self.send(step_message(step))

    async def receive(self) -> Message | None:
        try:
            return msgspec.json.decode(await self._socket.recv(decode=False), type=Message)
        except ConnectionClosed:
            return None
        except msgspec.DecodeError as error:
            raise UserError(f"the server does not speak a realtime dialect: {error}") from error


@asynccontextmanager
async def websocket_line(url: str, api_key: str | None, **headers: str) -> AsyncIterator[WebSocketLine]:
    headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        socket = await connect(
            endpoint(url, "ws", ""),
            additional_headers=headers,
            compression=None,
            max_size=64 << 20,
            ping_interval=None,
        )
    except InvalidStatus as error:
        hint = "; check --api-key" if error.response.status_code in (401, 403) else ""
        raise UserError(
            f"{shown(endpoint(url, 'ws', ''))} answered HTTP {error.response.status_code}{hint}"
        ) from error
    except (OSError, WebSocketException, ValueError) as error:
        raise UserError(
            f"cannot reach {url.partition('?')[0]} ({error}); is the gateway running there?"
        ) from error
    async with socket:
        yield WebSocketLine(socket)
