"""Every use of uvicorn's private parts: bounds on connections, and the fast path for small appends."""

import asyncio
from contextlib import suppress
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from gateway.transports.websocket.resumable import ABSORB

MAX_CONNECTIONS = 512
# A request must arrive and be answered within this time.
TIMEOUT_S = 20
# When a call is over, its unsent events get this long to leave.
LINGER_S = 10


class BoundedHttpProtocol(H11Protocol):
    """A connection that is not yet a call. At the limit the oldest is dropped, to admit new callers."""

    _deadlines: ClassVar[dict["BoundedHttpProtocol", asyncio.TimerHandle]] = {}

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_request()

    def on_response_complete(self) -> None:
        if self._forget():
            self._await_request()
        super().on_response_complete()

    def handle_websocket_upgrade(self, event: Any) -> None:
        self._forget()
        super().handle_websocket_upgrade(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def _await_request(self) -> None:
        self._deadlines[self] = self.loop.call_later(TIMEOUT_S, self._drop)
        if len(self._deadlines) > MAX_CONNECTIONS:
            next(iter(self._deadlines))._drop()

    def _drop(self) -> None:
        self._forget()
        self.transport.abort()

    def _forget(self) -> bool:
        if deadline := self._deadlines.pop(self, None):
            deadline.cancel()
        return deadline is not None


class CallSocketProtocol(WebSocketsSansIOProtocol):
    _heard = False

    def handle_text(self, event: Frame) -> None:
        self._heard = True
        absorb = self.scope.get("extensions", {}).get(ABSORB, {}).get("absorb")
        if not (callable(absorb) and event.fin and self.queue.empty() and absorb(event.data)):
            super().handle_text(event)

    def send_keepalive_ping(self) -> None:
        self._heard = False
        super().send_keepalive_ping()

    def keepalive_timeout(self) -> None:
        # While we slow a client down, its pong is queued behind its audio. So any message counts as a pong.
        if (self._heard or self.read_paused) and self.ping_timeout and not self.transport.is_closing():
            self._heard = False
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
        else:
            super().keepalive_timeout()

    async def run_asgi(self) -> None:
        await super().run_asgi()
        # Closing waits for ever on a client that does not read.
        with suppress(AttributeError):  # asyncio's TLS transport has no buffer to ask once it is closed.
            if self.transport.get_write_buffer_size():
                self.loop.call_later(LINGER_S, self.transport.abort)
