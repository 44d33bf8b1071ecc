"""Passes a resume, a side channel, a hang-up or a candidate on to the process that has the call.

The client's own credentials go with it, so the owner judges it as it would any other request.
"""

import asyncio
import ssl
from contextlib import suppress

import httpx
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from duplex.errors import CallError
from gateway.access.credentials import token_of
from gateway.base.tasks import race
from gateway.calls.registry import CallRegistry
from gateway.pool.store import StoreError
from gateway.transports.websocket.sockets import WRITE_TIMEOUT_S, controls, receive, send

GATEWAY_LOST = "gateway_lost"
FORWARDED = "x-duplex-forwarded"
TIMEOUT_S = 3
POST_TIMEOUT_S = 5  # The other gateway asks the store before it answers.
MAX_MESSAGE_BYTES = 64 << 20


class Forwarder:
    def __init__(self, registry: CallRegistry) -> None:
        self._registry, self._pool = registry, registry.pool
        # Gateways that share a name share its certificate, but reach each other by address.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.check_hostname = False
        self._tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if certificate := registry.settings.tls_cert:
            self._tls.load_verify_locations(certificate)

    async def owner(self, request: HTTPConnection, call_id: str) -> str | None:
        """The address of another process that has this call."""
        if FORWARDED in request.headers or not self._pool.own_url:
            return None
        try:
            owner = await self._pool.store.owner(call_id[:100])
        except StoreError as error:
            raise CallError("store_unavailable", "the gateway cannot look the call up; try again") from error
        return None if owner == self._pool.own_url else owner

    async def request(self, owner: str, request: Request, body: bytes) -> Response:
        try:
            async with httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=TIMEOUT_S) as http:
                answer = await http.request(
                    request.method, _url(owner, request), content=body, headers=_headers(request)
                )
        except httpx.HTTPError as error:
            raise CallError("call_not_found", "the gateway that had this call is gone") from error
        if answer.status_code == 401:  # A key that the owner does not know has no call there.
            raise CallError("call_not_found", "there is no such call")
        passed = {
            name: answer.headers[name] for name in ("content-type", "location") if name in answer.headers
        }
        return Response(answer.content, answer.status_code, passed)

    async def post(self, url: str, token: str, body: bytes) -> httpx.Response:
        async with httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=POST_TIMEOUT_S) as http:
            return await http.post(url, content=body, headers={"Authorization": f"Bearer {token}"})

    async def socket(self, owner: str, near: WebSocket, first: str | bytes | None) -> None:
        try:
            far = await connect(
                _url(owner.replace("http", "ws", 1), near),
                additional_headers=_headers(near),
                user_agent_header=near.headers.get("user-agent", "").encode("ascii", "ignore").decode(),
                ssl=self._tls if owner.startswith("https") else None,
                open_timeout=TIMEOUT_S,
                close_timeout=1,
                max_size=MAX_MESSAGE_BYTES,
                compression=None,
                proxy=None,
            )
        except InvalidStatus as error:
            raise CallError("call_not_found", "there is no such call") from error
        except (OSError, WebSocketException) as error:
            raise CallError("session_resume_expired", "the gateway that had this call is gone") from error
        controls(near).admit()
        self._registry.forwarded += 1
        try:
            async with far:
                with suppress(WebSocketDisconnect, ConnectionClosed, TimeoutError):
                    await race(_inward(near, far, first), _outward(far, near))
        finally:
            self._registry.forwarded -= 1


async def _inward(near: WebSocket, far: ClientConnection, text: str | bytes | None) -> None:
    with suppress(ConnectionClosed):
        text = await receive(near) if text is None else text
        while text is not None:
            await far.send(text)  # The owner's pace slows the client; pings bound the wait.
            del text  # It may be large, and the next may be long in coming.
            text = await receive(near)
        return
    await asyncio.sleep(WRITE_TIMEOUT_S)  # The owner's last events are still on their way out.


async def _outward(far: ClientConnection, near: WebSocket) -> None:
    with suppress(ConnectionClosed):
        while True:
            await send(near, [await far.recv(decode=True)])
    if far.close_code == 1006:
        raise CallError(GATEWAY_LOST, "the gateway that had this call has stopped or cannot be reached")
    code = far.close_code if far.close_code in (1000, 1008, 1012, 1013) else 1011
    await send(near, [], (code, far.close_reason or ""))


def _url(owner: str, request: HTTPConnection) -> str:
    return owner + request.url.path + (f"?{request.url.query}" if request.url.query else "")


def _headers(request: HTTPConnection) -> dict[str, str]:
    token = token_of(request)
    kind = {"Content-Type": request.headers.get("content-type", "").encode("ascii", "ignore").decode()}
    return {FORWARDED: "1", **kind} | (
        {"Authorization": f"Bearer {token}"} if token and token.isascii() else {}
    )
