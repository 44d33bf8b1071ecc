"""The start of a WebSocket connection: a new call, or the return to one."""

import asyncio
import time

from starlette.websockets import WebSocket

from duplex import effects as fx
from duplex.errors import CallError
from gateway.access.admission import start_call
from gateway.access.credentials import Permit
from gateway.base.tasks import in_background
from gateway.calls.call import Call, new_call_id
from gateway.calls.registry import CallRegistry
from gateway.dialects.base import Dialect, ResumeRequest
from gateway.dialects.choice import side_channel_dialect, websocket_dialect
from gateway.transports.forwarding import GATEWAY_LOST, Forwarder
from gateway.transports.reader import check_size, count_values
from gateway.transports.resumption import Resumables
from gateway.transports.websocket.side_channel import serve_side_channel
from gateway.transports.websocket.sockets import controls, receive, send_last

FIRST_MESSAGE_TIMEOUT_S = 10
WARN_AGAIN_S = 5


class WebSocketEndpoint:
    def __init__(self, registry: CallRegistry, forwarder: Forwarder, resumables: Resumables) -> None:
        self._forwarder = forwarder
        self._registry = registry
        self._resumables = resumables

    async def serve(self, socket: WebSocket, permit: Permit) -> None:
        dialect = websocket_dialect(socket, self._registry.settings.default_dialect, new_call_id())
        # A browser drops a socket that accepts none of the subprotocols in which it sent its key.
        await socket.accept("realtime" if "realtime" in socket.scope.get("subprotocols", ()) else None)
        try:
            if call_id := socket.path_params.get("call_id") or socket.query_params.get("call_id"):
                await self._join(socket, call_id, permit)
            elif not dialect.client_speaks_first:
                await self._begin(socket, dialect, permit, None)
            elif (first := await _first_message(socket)) is None:
                return
            elif not await self._resumed(socket, dialect.inspect_first(first), permit, first):
                await self._begin(socket, dialect, permit, first)
        except CallError as refusal:
            problem = fx.Problem(refusal.code, refusal.message, refusal.param)
            await send_last(
                socket, list(dialect.encode(problem)), dialect.close_frame(refusal.code, refused=True)
            )

    async def _begin(
        self, socket: WebSocket, dialect: Dialect, permit: Permit, first: str | bytes | None
    ) -> None:
        call, opening = await start_call(self._registry, dialect, permit)
        controls(socket).claim()
        resumable = self._resumables.hold(call, dialect)
        for event in opening:
            await resumable.reader.route(event, origin="backend")
        await resumable.serve(socket, first)

    async def _resumed(
        self, socket: WebSocket, request: ResumeRequest | None, permit: Permit, first: str | bytes
    ) -> bool:
        if request is None:
            return False
        try:
            await self._resume(socket, request, permit, first)
        except CallError as refusal:
            if request.is_also_opening and refusal.code != GATEWAY_LOST:
                return False
            raise
        return True

    async def _resume(
        self, socket: WebSocket, request: ResumeRequest, permit: Permit, first: str | bytes
    ) -> None:
        controls(socket).claim()
        resumable = await self._resumables.find(request.call_id, request.token, permit)
        if resumable is None and (owner := await self._forwarder.owner(socket, request.call_id)):
            await self._forwarder.socket(owner, socket, first)
            return
        if resumable is None or resumable.journal is None:
            raise CallError("session_resume_expired", "there is no such call to resume")
        if not 0 <= request.last_seq <= resumable.journal.last_seq:
            raise CallError(
                "invalid_session_resume", "last_received_server_event_seq names no event of this call"
            )
        async with in_background(self._warn_again(resumable.call)):
            await resumable.resume(socket, request, first if request.is_also_opening else None)

    async def _warn_again(self, call: Call) -> None:
        """Some clients reconnect at each warning of a drain, so the next does not come at once."""
        if drains_at := self._registry.drains_at:
            await asyncio.sleep(min(WARN_AGAIN_S, (drains_at - time.monotonic()) / 2))
            self._registry.warn_of_drain(call)

    async def _join(self, socket: WebSocket, call_id: str, permit: Permit) -> None:
        # Every browser has a secret of the same key, so a secret would open other people's calls.
        if permit.secret_id:
            raise CallError("invalid_api_key", "a side channel needs the API key itself, not a client secret")
        controls(socket).claim()
        call = await self._registry.settled(call_id)
        if call is None and (owner := await self._forwarder.owner(socket, call_id)):
            await self._forwarder.socket(owner, socket, None)
        elif call is None or call.tenant.id != permit.tenant.id:
            raise CallError("call_not_found", "there is no such call")
        else:
            await serve_side_channel(socket, call, side_channel_dialect(socket, call_id))


async def _first_message(socket: WebSocket) -> str | bytes | None:
    try:
        async with asyncio.timeout(FIRST_MESSAGE_TIMEOUT_S):
            text = await receive(socket)
    except TimeoutError:
        raise CallError("config_timeout", f"no first event came in {FIRST_MESSAGE_TIMEOUT_S} s") from None
    check_size(text or "", count_values(text or ""))
    return text
