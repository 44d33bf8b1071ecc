"""Every use of uvicorn's private parts: the bounds that it lacks, and a short way for audio."""

import asyncio
import logging
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.utils import ClientDisconnected
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode, Frame
from websockets.http11 import Request

from gateway.base.settings import MAX_MESSAGE_BYTES
from gateway.transports.websocket.sockets import EXTENSION, Controls

MAX_CONNECTIONS = 512
# A request must be answered, or a WebSocket become a call, within this time. Closing gets as long.
TIMEOUT_S = 20
MAX_FRAGMENTS = 65_536

# The connections that are not a call, oldest first.
_deadlines: dict[asyncio.Transport, asyncio.TimerHandle] = {}

# The client gets the close code 1007 for this mistake. The operator needs no traceback.
logging.getLogger("uvicorn.error").addFilter(lambda record: not str(record.msg).startswith("Invalid UTF-8"))


def _set_bounded(transport: asyncio.Transport, is_bounded: bool) -> None:
    """At the limit the oldest connection is dropped, to admit new callers."""
    if deadline := _deadlines.pop(transport, None):
        deadline.cancel()
    if is_bounded:
        _deadlines[transport] = asyncio.get_running_loop().call_later(TIMEOUT_S, _drop, transport)
        if len(_deadlines) > MAX_CONNECTIONS:
            _drop(next(iter(_deadlines)))


def _drop(transport: asyncio.Transport) -> None:
    _set_bounded(transport, False)
    transport.abort()


class BoundedHttpProtocol(H11Protocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        _set_bounded(transport, True)

    def on_response_complete(self) -> None:
        _set_bounded(self.transport, self.transport in _deadlines)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        _set_bounded(self.transport, False)
        super().connection_lost(exc)


class BoundedWebSocketProtocol(WebSocketsSansIOProtocol):
    _heard_since_ping = False

    def handle_connect(self, event: Request) -> None:
        self._controls = Controls(self._claim, self._admit)
        super().handle_connect(event)

    async def run_asgi(self) -> None:
        self.scope["extensions"][EXTENSION] = {"controls": self._controls}
        await super().run_asgi()
        # Closing would wait for ever on a client that does not read.
        _set_bounded(self.transport, not self.disconnected)

    def connection_lost(self, exc: Exception | None) -> None:
        _set_bounded(self.transport, False)
        super().connection_lost(exc)

    def handle_text(self, event: Frame) -> None:
        absorb = self._controls.absorb
        if not (absorb and event.fin and self.queue.empty() and absorb(bytes(event.data))):
            super().handle_text(event)
        self._taken(event)

    def handle_bytes(self, event: Frame) -> None:
        super().handle_bytes(event)
        self._taken(event)

    def handle_cont(self, event: Frame) -> None:
        if len(self.frames) < MAX_FRAGMENTS:
            super().handle_cont(event)
        elif not self.close_sent:
            self.conn.fail(CloseCode.MESSAGE_TOO_BIG, f"a message may have {MAX_FRAGMENTS} fragments")
            self.handle_parser_exception()
        self._taken(event)

    def handle_ping(self) -> None:
        if self.writable.is_set():
            super().handle_ping()
        else:  # Pongs must not pile up for a client that does not read.
            self.conn.data_to_send()

    def send_keepalive_ping(self) -> None:
        self._heard_since_ping = False
        super().send_keepalive_ping()

    def keepalive_timeout(self) -> None:
        # The pong of a client that is being slowed down waits behind all that it has sent.
        if (self._heard_since_ping or self.read_paused) and self.ping_timeout:
            self._heard_since_ping = False
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
        else:
            self.transport.abort()

    async def send(self, message: Any) -> None:
        await self.writable.wait()
        if self.close_sent:  # After a broken frame. uvicorn would take this for a bug in the app.
            raise ClientDisconnected
        await super().send(message)

    def _taken(self, frame: Frame) -> None:
        self._heard_since_ping = True
        frame.data = b""  # The parser keeps its last frame until the next one comes.

    def _claim(self) -> None:
        _set_bounded(self.transport, False)

    def _admit(self) -> None:
        # Up to twice the limit, a message can be refused without ending the call.
        self.conn.max_message_size = 2 * MAX_MESSAGE_BYTES
