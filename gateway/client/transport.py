"""A client's connection to a realtime server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from gateway.base.errors import UserError
from gateway.base.worker_spec import shown
from gateway.client.dialects import Message, OpenAIClientDialect
from gateway.client.script import Step

REPLY_RATE = 24_000
# A sender goes on, whatever the server does, until this much is unsent.
MAX_UNSENT_BYTES = 64 << 20


class Transport(Protocol):
    # How far an event can overtake the media that was sent before it.
    media_lag_s: float

    async def send(self, message: Message | bytes) -> None: ...

    async def play(self, step: Step) -> None:
        """Send it in the OpenAI dialect."""

    async def receive(self) -> Message | None:
        """The next event, or `None` once the connection has closed."""


def endpoint(url: str, scheme: str, path: str, usual: str = "/v1/realtime") -> str:
    """Any of the forms in which people write a server's address, as a `scheme` (ws or http) URL."""
    try:
        parts = urlsplit(url if "://" in url else f"ws://{url}")
    except ValueError as error:
        raise UserError(f"--url is malformed: {error}") from error
    secure = "s" if parts.scheme in ("wss", "https") else ""
    base = usual if parts.path.rstrip("/") in ("", "/v1") else parts.path
    return parts._replace(scheme=scheme + secure, path=base + path).geturl()


def with_model(url: str, model: str | None) -> str:
    return f"{url}{'&' if '?' in url else '?'}{urlencode({'model': model})}" if model else url


def unreachable(url: str, error: Exception) -> UserError:
    untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
    hint = "name a certificate to trust in SSL_CERT_FILE" if untrusted else "is the gateway running there?"
    address = shown(url if "://" in url else f"ws://{url}")
    return UserError(f"cannot reach {address} ({str(error).replace(url, address)}); {hint}")


class WebSocketTransport:
    media_lag_s = 0.0

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket

    async def send(self, message: Message | bytes) -> None:
        with suppress(ConnectionClosed):  # `receive` reports it, after what the server said last.
            await self._socket.send(
                message if isinstance(message, bytes) else msgspec.json.encode(message), text=True
            )

    async def play(self, step: Step) -> None:
        for message in OpenAIClientDialect().messages(step):
            await self.send(message)

    async def receive(self) -> Message | None:
        try:
            return msgspec.json.decode(await self._socket.recv(decode=False), type=Message)
        except ConnectionClosed:
            return None
        except msgspec.DecodeError as error:
            raise UserError(f"the server does not speak a realtime dialect: {error}") from error


@asynccontextmanager
async def websocket_transport(
    url: str, api_key: str | None, dialect: OpenAIClientDialect
) -> AsyncIterator[WebSocketTransport]:
    headers = dialect.headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    parts = urlsplit(endpoint(url, "ws", "", dialect.path))
    try:
        socket = await connect(
            parts._replace(query=urlencode(dialect.query | dict(parse_qsl(parts.query)))).geturl(),
            additional_headers=headers,
            compression=None,
            max_size=64 << 20,
            write_limit=MAX_UNSENT_BYTES,
            ping_interval=None,
            close_timeout=1,
        )
    except InvalidStatus as error:
        hint = "; check --api-key" if error.response.status_code == 401 else "; check --url"
        raise UserError(
            f"{shown(endpoint(url, 'ws', ''))} answered HTTP {error.response.status_code}{hint}"
        ) from error
    except (OSError, WebSocketException, ValueError) as error:
        raise unreachable(url, error) from error
    async with socket:
        yield WebSocketTransport(socket)
