"""The gateway as an ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from duplex.errors import CallError
from gateway.base.http import refusal_response
from gateway.base.settings import Settings
from gateway.base.tasks import in_background
from gateway.calls.registry import CallRegistry
from gateway.server.routes import Routes
from gateway.server.startup import open_registry


class Gateway:
    """`app` serves every route while `lifespan` is entered. An app that mounts it must enter it."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings or Settings()
        self._running: tuple[CallRegistry, Routes] | None = None
        cors = Middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/").lower() for origin in self._settings.allowed_origins],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Location"],
        )
        self.app = Starlette(
            lifespan=self.lifespan, middleware=[cors], exception_handlers={CallError: _refuse}
        )
        self.app.router.default = self._route

    @asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        async with open_registry(self._settings) as (registry, self._fleet):
            self._loop = asyncio.get_running_loop()
            self._running = registry, Routes(registry)
            try:
                async with in_background(self._running[1].mover.run()):
                    yield
            finally:
                self._running = None

    @property
    def ready(self) -> bool:
        """A worker can serve, and the gateway takes new calls."""
        return self._running is not None and self._running[0].ready

    async def drain(self, timeout_s: float) -> None:
        """Refuse new calls, move those that can move, give the others `timeout_s`, and end the rest."""
        if self._running:
            await self._running[1].mover.drain(timeout_s)

    def reload(self) -> None:
        """Read the tenants file and the workers file again. A bad one is logged, and changes nothing."""
        if self._running:
            registry = self._running[0]
            if self._fleet.reload():
                self._loop.call_soon_threadsafe(registry.pool.workers.replace, self._fleet.specs)
            registry.tenants.reload()

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._running is None:
            raise RuntimeError(
                "the gateway is not running: give lifespan=gateway.lifespan to the app that mounts it"
            )
        await self._running[1].router(scope, receive, send)


async def _refuse(request: HTTPConnection, refusal: Exception) -> Response:
    assert isinstance(refusal, CallError)
    return refusal_response(refusal)
