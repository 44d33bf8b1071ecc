"""Every route, and who may use it."""

import time
from typing import Annotated, Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router, WebSocketRoute
from starlette.websockets import WebSocket

from duplex.errors import Refusal
from gateway.base.http import read_body, refusal_response
from gateway.calls.registry import CallRegistry
from gateway.dialects.choice import WEBSOCKET_PATHS, check_session, may_resume
from gateway.server.access import Access, Terms
from gateway.server.page import Page
from gateway.transports.credentials import MAX_SECRET_LIFETIME_S
from gateway.transports.forwarding import Forwarder
from gateway.transports.webrtc.signalling import Signalling
from gateway.transports.websocket.endpoint import WebSocketEndpoint

MAX_SECRET_REQUEST_BYTES = 64 << 10


class _Expiry(msgspec.Struct):
    seconds: Annotated[int, msgspec.Meta(ge=10, le=MAX_SECRET_LIFETIME_S)] = 600


class _SecretRequest(msgspec.Struct):
    expires_after: _Expiry | None = None
    session: dict[str, Any] | None = None
    gateway: Terms | None = None


class Routes:
    def __init__(self, registry: CallRegistry) -> None:
        self._registry = registry
        self._access = Access(registry.settings)
        forwarder = Forwarder(registry.pool, registry.settings.tls_cert)
        self._websockets = WebSocketEndpoint(registry, forwarder)
        self._signalling = Signalling(registry, forwarder)
        call, page = "/v1/realtime/calls/{call_id}", Page()
        self.router = Router(
            [
                *(WebSocketRoute(path, self._websocket) for path in WEBSOCKET_PATHS),
                Route("/v1/realtime/calls", self._offer, methods=["POST"]),
                Route(call, self._control, methods=["PATCH", "DELETE"]),
                Route(f"{call}/hangup", self._control, methods=["POST"]),
                Route("/v1/realtime/client_secrets", self._client_secret, methods=["POST"]),
                # POST, because only then do browsers always say which origin is asking.
                Route("/v1/realtime/ice_servers", self._ice_servers, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/metrics", self._metrics),
                Route("/healthz", self._health),
                Route("/readyz", self._readiness),
                Route("/{file}", page),
                Route("/", page),
            ]
        )

    async def _websocket(self, socket: WebSocket) -> None:
        try:
            permit = self._access.admit(socket, returning=may_resume(socket))
        except Refusal as refusal:
            await socket.send_denial_response(refusal_response(refusal))
            return
        await self._websockets.serve(socket, permit)

    async def _offer(self, request: Request) -> Response:
        return await self._signalling.create(request, self._access.admit(request))

    async def _control(self, request: Request) -> Response:
        return await self._signalling.control(request, self._access.admit(request, returning=True))

    async def _client_secret(self, request: Request) -> Response:
        permit = self._access.admit(request, key_only=True)
        try:
            asked = msgspec.json.decode(
                await read_body(request, MAX_SECRET_REQUEST_BYTES) or b"{}", type=_SecretRequest
            )
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Refusal("invalid_value", f"cannot read the request: {error}") from error
        session = asked.session or {}
        check_session(session)  # A bad session is refused now, not when a browser uses it.
        expires_at = int(time.time()) + (asked.expires_after or _Expiry()).seconds
        value = self._access.client_secret(permit, expires_at, session, asked.gateway or Terms())
        return JSONResponse(
            {"value": value, "expires_at": expires_at, "session": {"type": "realtime", **session}}
        )

    async def _ice_servers(self, request: Request) -> Response:
        self._access.admit(request)
        return JSONResponse({"ice_servers": self._registry.ice.servers_for_browsers})

    async def _models(self, request: Request) -> Response:
        self._access.admit(request)
        pool = self._registry.pool
        names = [name or pool.unnamed_model for name in pool.models]
        models = [
            {"id": name, "object": "model", "created": 0, "owned_by": "duplex-gateway"} for name in names
        ]
        return JSONResponse({"object": "list", "data": models})

    async def _metrics(self, request: Request) -> Response:
        self._access.admit(request, key_only=True)
        groups = msgspec.to_builtins(self._registry.pool.groups)
        return Response(self._registry.metrics.render(groups), media_type=CONTENT_TYPE_LATEST)

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _readiness(self, _: Request) -> Response:
        registry = self._registry
        lack = "no worker is ready" if registry.pool.store_reachable else "the store is unreachable"
        status = "ready" if registry.ready else "draining" if registry.draining else lack
        return JSONResponse({"status": status}, 200 if registry.ready else 503)
