"""Every use of uvicorn's private parts: bounds on connections, and their hand-over to our WebSocket."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from gateway.server.websocket import AsgiWebSocket

MAX_CONNECTIONS = 512
# A request must be answered, or a WebSocket become a call, within this time. Closing gets as long.
TIMEOUT_S = 20

# The connections that are not a call, oldest first.
_deadlines: dict[asyncio.Transport, asyncio.TimerHandle] = {}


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

    def handle_websocket_upgrade(self, event: Any) -> None:
        def on_end() -> None:
            _set_bounded(transport, False)
            everyone.discard(socket)

        transport = self.transport
        everyone: set[Any] = self.connections  # uvicorn calls `shutdown` on each when it stops.
        socket = AsgiWebSocket(
            transport, dict(self.scope), lambda bounded: _set_bounded(transport, bounded), on_end
        )
        everyone.discard(self)
        everyone.add(socket)
        task = self.loop.create_task(socket.run(self.app))
        task.add_done_callback(self.tasks.discard)
        self.tasks.add(task)
