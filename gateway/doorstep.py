"""Bounds the connections that have not become a call, which uvicorn by itself holds for ever."""

import asyncio
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 512
# For a request to arrive and be answered.
TIMEOUT_S = 20


class Doorstep(H11Protocol):
    """When it is full the oldest gives way, so that idle strangers cannot keep a caller out."""

    _deadlines: ClassVar[dict["Doorstep", asyncio.TimerHandle]] = {}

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
