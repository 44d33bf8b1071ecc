"""The HTTP side of WebRTC: OpenAI's `/v1/realtime/calls`, with WHIP's PATCH and DELETE."""

import re

import msgspec
from python_multipart.exceptions import FormParserError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from duplex import effects as fx
from duplex import events as ev
from duplex.errors import CallError
from gateway.access.admission import start_call
from gateway.access.credentials import Permit
from gateway.base.http import read_body
from gateway.calls.call import new_call_id
from gateway.calls.registry import CallRegistry
from gateway.dialects.choice import webrtc_dialect
from gateway.rtc import sdp
from gateway.transports.forwarding import Forwarder
from gateway.transports.reader import check_size, count_values
from gateway.transports.resumption import Resumables
from gateway.transports.webrtc.peer import Peer

# The session may hold reference audio.
MAX_FORM_BYTES = 4 << 20


class Signalling:
    def __init__(self, registry: CallRegistry, forwarder: Forwarder, resumables: Resumables) -> None:
        self._resumables = resumables
        self._forwarder = forwarder
        self._registry = registry
        self._peers: dict[str, Peer] = {}

    async def create(self, request: Request, permit: Permit) -> Response:
        if call_id := request.query_params.get("resume_call"):
            return await self._resume(request, permit, call_id)
        dialect, first = webrtc_dialect(request, new_call_id()), None
        session: dict[str, object] = {}
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind == "application/sdp" and not dialect.offers_in_json:
            offer = (await read_body(request, sdp.MAX_SDP_BYTES)).decode(errors="replace")
        elif kind == "multipart/form-data" and not dialect.offers_in_json:
            offer, session = await _offer_and_session(request)
        else:
            check_size(body := await read_body(request, MAX_FORM_BYTES), count_values(body))
            offer, first = dialect.unwrap_offer(body)
        offer = sdp.checked_offer(offer)
        call, opening = await start_call(self._registry, dialect, permit, session)
        peer = Peer(held := self._resumables.hold(call, dialect), self._registry.ice, first)
        held.send_to_peer = peer.deliver
        answer, location = await self._answer(peer, offer, opening), {"Location": _location(request, call.id)}
        if first:
            return JSONResponse(dialect.wrap_answer(answer), 201, location)
        return Response(answer, 201, location, "application/sdp")

    async def _resume(self, request: Request, permit: Permit, call_id: str) -> Response:
        """A new offer for a call that has moved."""
        body, token = (
            await read_body(request, sdp.MAX_SDP_BYTES),
            request.query_params.get("resume_token", ""),
        )
        held = await self._resumables.find(call_id, token, permit)
        if held is None and (owner := await self._forwarder.owner(request, call_id)):
            return await self._forwarder.request(owner, request, body)
        if held is None or held.has_client:
            raise CallError("session_resume_expired", "there is no such call to resume")
        offer = sdp.checked_offer(body.decode(errors="replace"))
        peer = Peer(held, self._registry.ice)
        peer.deliver(held.hand_to_peer(token, peer.deliver))
        answer = await self._answer(peer, offer, [])
        return Response(answer, 201, {"Location": _location(request, call_id)}, "application/sdp")

    async def _answer(self, peer: Peer, offer: str, opening: list[ev.ClientEvent | fx.ClientUpdate]) -> str:
        call = peer.call
        try:
            await call.placed()
            answer = await peer.answer(offer)
            for event in opening:
                if isinstance(event, fx.ClientUpdate):
                    call.notify(event)
                else:
                    call.submit_nowait(await call.media.prepared(event), origin="backend")
        except BaseException:
            call.end("refused")
            await peer.close()
            raise
        self._peers[call.id] = peer
        self._registry.spawn(self._run(peer))
        return answer

    async def control(self, request: Request, permit: Permit) -> Response:
        """PATCH brings candidates; anything else hangs up."""
        call_id, body = request.path_params["call_id"], await read_body(request, sdp.MAX_SDP_BYTES)
        call, peer = await self._registry.settled(call_id), self._peers.get(call_id)
        # The last words of a call that has ended may still be playing.
        call = call or (peer.call if peer and not peer.call.is_moving else None)
        if call is None and (owner := await self._forwarder.owner(request, call_id)):
            return await self._forwarder.request(owner, request, body)
        if (
            call is None
            or call.tenant.id != permit.tenant.id
            or permit.secret_id not in (None, call.state.rights.secret_id)
        ):
            raise CallError("call_not_found", "there is no such call")
        if request.method == "PATCH":
            if peer is None:
                raise CallError("call_not_found", "the call does not use WebRTC")
            await peer.trickle(body.decode(errors="replace"))
            return Response(status_code=204)
        call.end("hung_up")
        return Response()

    async def _run(self, peer: Peer) -> None:
        try:
            await peer.run()
        finally:
            if self._peers.get(peer.call.id) is peer:
                del self._peers[peer.call.id]


def _location(request: Request, call_id: str) -> str:
    """A proxy may have stripped a prefix, so behind one that does not name it, this is relative."""
    if re.fullmatch(r"(/[\w.~-]+)*/?", prefix := request.headers.get("x-forwarded-prefix", "?"), re.ASCII):
        return f"{prefix.rstrip('/')}{request.url.path}/{call_id}"
    port = request.url.port or (443 if request.url.scheme == "https" else 80)
    is_direct = (
        request.scope["http_version"] != "1.0"
        and port == (request.scope.get("server") or (None, None))[1]
        and not any(name.startswith(("x-forwarded-", "forwarded", "via")) for name in request.headers)
    )
    return f"{request.url.path if is_direct else request.url.path.rpartition('/')[2]}/{call_id}"


async def _offer_and_session(request: Request) -> tuple[str, dict[str, object]]:
    body = await read_body(request, MAX_FORM_BYTES)

    async def receive() -> dict[str, object]:
        return {"type": "http.request", "body": body}

    try:
        async with Request(request.scope, receive).form(
            max_files=4, max_fields=4, max_part_size=MAX_FORM_BYTES
        ) as form:
            parts = {
                name: part.encode() if isinstance(part, str) else await part.read()
                for name, part in form.items()
            }
        check_size(text := parts.get("session", b"{}"), count_values(text))
        session = msgspec.json.decode(text, type=dict[str, object])
    except (HTTPException, FormParserError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CallError("invalid_value", f"cannot read the form: {error}") from error
    return parts.get("sdp", b"").decode(errors="replace"), session
