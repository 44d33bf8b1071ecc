"""Every route, and who may use it."""

import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, Router, WebSocketRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from duplex.errors import CallError
from gateway.access.credentials import GEMINI_SECRET, MAX_SECRET_LIFETIME_S, Terms
from gateway.access.keys import Access
from gateway.base.http import path_not_found, read_body, refusal_response
from gateway.base.tenants import Tenant
from gateway.calls.registry import CallRegistry
from gateway.dialects import choice
from gateway.moves import mover
from gateway.pool.store import StoreError
from gateway.server.page import Page
from gateway.transports.forwarding import Forwarder
from gateway.transports.resumption import Resumables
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
        self._access = Access(registry.settings, registry.tenants)
        forwarder, resumables = Forwarder(registry), Resumables(registry)
        self._websockets = WebSocketEndpoint(registry, forwarder, resumables)
        self._signalling = Signalling(registry, forwarder, resumables)
        self.mover = mover.Mover(registry, resumables, forwarder)
        call, live, page = "/realtime/calls/{call_id}", "/live/sessions", Page()
        posts: dict[str, Callable[[Request], Awaitable[Response]]] = {
            "/realtime/calls": self._offer,
            f"{call}/hangup": self._control,
            "/realtime/client_secrets": self._client_secret,
            # POST, because only then do browsers always say which origin is asking.
            "/realtime/ice_servers": self._ice_servers,
            live: self._offer,
            f"{live}/{{call_id}}/hangup": self._control,
        }
        routes: list[BaseRoute] = []
        for prefix in choice.OPENAI_PREFIXES:
            routes += (WebSocketRoute(prefix + path, self._websocket) for path in choice.OPENAI_SOCKETS)
            routes += (Route(prefix + path, serve, methods=["POST"]) for path, serve in posts.items())
            routes.append(Route(prefix + call, self._control, methods=["PATCH", "DELETE"]))
            routes.append(Route(f"{prefix}{call}/recording", self._delete_recording, methods=["DELETE"]))
            routes.append(Route(f"{prefix}/realtime/calls", self._calls))
            routes.append(Route(f"{prefix}/models", self._models))
        for slash in ("", "/"):  # Google's JavaScript SDK doubles the slash.
            routes += (WebSocketRoute(slash + path, self._websocket) for path in choice.GEMINI_SOCKETS)
        routes += [
            Route("/{version}/auth_tokens", self._gemini_secret, methods=["POST"]),
            Route(mover.PATH, self._adopt, methods=["POST"]),
            Route("/metrics", self._metrics),
            Route("/healthz", self._health),
            Route("/readyz", self._readiness),
            Route("/{file}", page),
            Route("/", page),
        ]
        self.router = Router(routes, default=_not_found)

    async def _websocket(self, socket: WebSocket) -> None:
        try:
            permit = self._access.admit(socket, returning=choice.may_resume(socket))
        except CallError as refusal:
            await socket.send_denial_response(refusal_response(refusal))
            return
        await self._websockets.serve(socket, permit)

    async def _offer(self, request: Request) -> Response:
        return await self._signalling.create(
            request, self._access.admit(request, returning=choice.may_resume(request))
        )

    async def _control(self, request: Request) -> Response:
        return await self._signalling.control(request, self._access.admit(request, returning=True))

    def _key_owner(self, request: Request, what: str) -> Tenant:
        """For what a gateway without keys must not let just anyone do."""
        tenant = self._access.admit(request, key_only=True).tenant
        if not self._registry.tenants.are_required:
            message = f"{what} only for a key; start the gateway with --api-key or --tenants"
            raise CallError("invalid_api_key", message, "missing")
        return tenant

    async def _delete_recording(self, request: Request) -> Response:
        tenant, archive = self._key_owner(request, "recordings are deleted"), self._registry.archive
        call_id = request.path_params["call_id"]
        if not (archive and (files := await archive.delete(call_id, tenant.name or None))):
            raise CallError("call_not_found", "this gateway has no recording of such a call")
        return JSONResponse({"id": call_id, "object": "recording", "deleted": True, "files": files})

    async def _calls(self, request: Request) -> Response:
        tenant, registry = self._key_owner(request, "calls are listed"), self._registry
        try:
            listed = list(map(msgspec.json.decode, await registry.pool.store.calls_of(tenant.id)))
            if not tenant.name and registry.settings.tenants:  # An --api-key is the operator's.
                everyones = map(msgspec.json.decode, await registry.pool.store.calls_of(None))
                listed += (each for each in everyones if each["tenant"])
        except StoreError as error:
            raise CallError(
                "store_unavailable", "the store that knows of all calls is down; try again"
            ) from error
        # The store may be a second behind what this process knows of its own calls.
        own = (
            call.state.account.listed
            for call in registry.calls.values()
            if (call.tenant.id == tenant.id or (call.tenant.name and not tenant.name))
            and not call.ended.is_set()
        )
        calls = {each["id"]: each for each in (*listed, *own)}
        return JSONResponse(
            {"object": "list", "data": sorted(calls.values(), key=lambda each: each["created_at"])}
        )

    async def _adopt(self, request: Request) -> Response:
        await self.mover.receive(request)
        return Response()

    async def _client_secret(self, request: Request) -> Response:
        permit = self._access.admit(request, key_only=True)
        try:
            asked = msgspec.json.decode(
                await read_body(request, MAX_SECRET_REQUEST_BYTES) or b"{}", type=_SecretRequest
            )
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise CallError("invalid_value", f"cannot read the request: {error}") from error
        session = asked.session or {}
        choice.check_session(session)  # A bad session is refused now, not when a browser uses it.
        expires_at = int(time.time()) + (asked.expires_after or _Expiry()).seconds
        value = self._access.client_secret(permit, expires_at, session, asked.gateway or Terms())
        # Backends often hand this whole answer to the browser.
        secret_keys = ("authorization", "headers", "server_url")
        if tools := session.get("tools"):
            session["tools"] = [{k: v for k, v in tool.items() if k not in secret_keys} for tool in tools]
        return JSONResponse(
            {"value": value, "expires_at": expires_at, "session": {"type": "realtime", **session}}
        )

    async def _gemini_secret(self, request: Request) -> Response:
        permit = self._access.admit(request, key_only=True)
        asked = choice.gemini_token_request(await read_body(request, MAX_SECRET_REQUEST_BYTES))
        choice.check_session(asked.session)
        expires_at = int(min(asked.expires_at, time.time() + MAX_SECRET_LIFETIME_S))
        # Google's default is a single use, but a gateway with no keys has nothing to enforce.
        terms = Terms(bool(asked.session), asked.is_for_one_call) if permit.key_id else Terms()
        secret = self._access.client_secret(permit, expires_at, asked.session, terms)
        return JSONResponse({"name": GEMINI_SECRET + secret})

    async def _ice_servers(self, request: Request) -> Response:
        self._access.admit(request)
        return JSONResponse({"ice_servers": self._registry.ice.servers_for_browsers})

    async def _models(self, request: Request) -> Response:
        self._access.admit(request)
        pool = self._registry.pool
        names = [name or pool.workers.unnamed_model for name in pool.models]
        models = [
            {"id": name, "object": "model", "created": 0, "owned_by": "duplex-gateway"} for name in names
        ]
        return JSONResponse({"object": "list", "data": models})

    async def _metrics(self, request: Request) -> Response:
        tenant = self._access.admit(request, key_only=True).tenant
        pool = self._registry.pool
        # A model with no worker up needs its series too, or nothing could scale it up from zero.
        groups = {name: {} for name in pool.models} | msgspec.to_builtins(pool.groups)
        text = self._registry.metrics.render(groups, tenant.name, pool.workers.states)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _readiness(self, request: Request) -> Response:
        registry = self._registry
        lack = "no worker is ready" if registry.pool.store_reachable else "the store is unreachable"
        status = "ready" if registry.ready else "draining" if registry.draining else lack
        body: dict[str, object] = {"status": status}
        if status == lack and (progress := registry.pool.loading_progress) is not None:
            body |= {"loading": True} | ({"progress": progress} if progress else {})
        # A balancer must pass callers on while there is no worker, because their wait is what starts one.
        can_queue = "queue" in request.query_params and status == "no worker is ready"
        return JSONResponse(body, 200 if registry.ready or can_queue else 503)


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    response = refusal_response(path_not_found(scope["path"]))
    if scope["type"] == "websocket":
        await WebSocket(scope, receive, send).send_denial_response(response)
    else:
        await response(scope, receive, send)
