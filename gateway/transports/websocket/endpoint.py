"""The start of a WebSocket connection: a new call, or the return to one."""

import asyncio
from contextlib import suppress

import msgspec
from starlette.websockets import WebSocket

from duplex import effects as fx
from duplex.errors import Refusal
from gateway.calls.call import new_call_id
from gateway.calls.registry import CallRegistry
from gateway.dialects.base import Dialect
from gateway.dialects.choice import choose_dialect
from gateway.server.access import Permit
from gateway.transports.forwarding import Forwarder
from gateway.transports.websocket.resumable import ResumableSocket, receive, send_last

FIRST_MESSAGE_TIMEOUT_S = 10


class _Session(msgspec.Struct):
    model: str | None = None


class _First(msgspec.Struct):
    type: str = ""
    session: _Session | None = None
    session_id: str = ""
    resume_token: str = ""
    last_received_server_event_seq: int = 0


class WebSocketEndpoint:
    def __init__(self, registry: CallRegistry, forwarder: Forwarder) -> None:
        self._forwarder = forwarder
        self._registry = registry
        self._resumable: dict[str, ResumableSocket] = {}

    async def serve(self, socket: WebSocket, permit: Permit) -> None:
        dialect = choose_dialect(socket, self._registry.settings.default_dialect, new_call_id())
        await socket.accept("realtime" if "realtime" in socket.scope.get("subprotocols", ()) else None)
        try:
            text, first = await _first_message(socket) if dialect.client_speaks_first else (None, _First())
            if first.type == "session.resume":
                here = first.session_id in self._resumable
                if not here and (owner := await self._forwarder.owner(socket, first.session_id)):
                    await self._forwarder.socket(owner, socket, text or "")
                else:
                    await self._resume(socket, first, permit)
            elif text is not None or not dialect.client_speaks_first:
                dialect.model = dialect.model or (first.session or _Session()).model
                await self._begin(socket, dialect, permit.unexpired(), text)
        except Refusal as refusal:
            await send_last(
                socket, dialect.encode(fx.Problem(refusal.code, refusal.message)), (1008, refusal.code)
            )

    async def _begin(
        self, socket: WebSocket, dialect: Dialect, permit: Permit, first: str | bytes | None
    ) -> None:
        opening = list(dialect.opening(permit.session))
        call = self._registry.start_call(dialect.call_id, dialect.model, permit.key_id)
        resumable = ResumableSocket(call, dialect, lambda: self._registry.pool.has_line(call.group))
        if resumable.journal:
            self._resumable[call.id] = resumable
            self._registry.spawn(self._forget(resumable))
        for event in opening:
            await resumable.reader.route(event)
        await resumable.serve(socket, first)

    async def _resume(self, socket: WebSocket, request: _First, permit: Permit) -> None:
        resumable = self._resumable.get(request.session_id)
        if resumable is None or resumable.journal is None:
            raise Refusal("session_resume_expired", "there is no such call to resume")
        if resumable.call.key_id != permit.key_id or not resumable.journal.honours(request.resume_token):
            raise Refusal("invalid_resume_token", "the resume token is wrong")
        if not 0 <= request.last_received_server_event_seq <= resumable.journal.last_seq:
            raise Refusal(
                "invalid_session_resume", "last_received_server_event_seq names no event of this call"
            )
        await resumable.resume(socket, request.resume_token, request.last_received_server_event_seq)

    async def _forget(self, resumable: ResumableSocket) -> None:
        await resumable.call.ended.wait()
        del self._resumable[resumable.call.id]


async def _first_message(socket: WebSocket) -> tuple[str | bytes | None, _First]:
    try:
        async with asyncio.timeout(FIRST_MESSAGE_TIMEOUT_S):
            text = await receive(socket)
    except TimeoutError:
        raise Refusal("config_timeout", f"no first event came in {FIRST_MESSAGE_TIMEOUT_S} s") from None
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):  # The dialect will say what is wrong.
        return text, msgspec.json.decode(text or "", type=_First)
    return text, _First()
