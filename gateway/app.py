"""The gateway as an ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from gateway.settings import Settings
from gateway.switchboard import Switchboard, open_switchboard
from gateway.transports.websocket import serve_websocket


class Gateway:
    """`app` serves every route while `lifespan` is entered. A mounted app's host must enter it."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings or Settings()
        self._running: Switchboard | None = None
        routes = [
            WebSocketRoute("/v1/realtime", self._websocket),
            Route("/healthz", self._health),
            Route("/readyz", self._readiness),
        ]
        self.app = Starlette(routes=routes, lifespan=self.lifespan)

    @asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        async with open_switchboard(self._settings) as self._running:
            try:
                yield
            finally:
                self._running = None

    @property
    def ready(self) -> bool:
        """A worker can serve, and the gateway takes new calls."""
        return self._running is not None and self._running.pool.ready and not self._running.draining

    async def drain(self, timeout_s: float) -> None:
        """Refuse new calls, wait up to `timeout_s` for the others to finish, then end the rest."""
        await self._board.drain(timeout_s)

    @property
    def _board(self) -> Switchboard:
        if self._running is None:
            raise RuntimeError(
                "the gateway is not running: pass lifespan=gateway.lifespan to the app that mounts it"
            )
        return self._running

    async def _websocket(self, socket: WebSocket) -> None:
        await serve_websocket(socket, self._board)

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _readiness(self, _: Request) -> Response:
        status = "ready" if self.ready else "draining" if self._board.draining else "loading"
        return JSONResponse({"status": status}, 200 if self.ready else 503)
