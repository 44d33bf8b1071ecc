"""An ASGI WebSocket on picows, whose parser costs well under half of what uvicorn's own does."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import picows
from picows import WSCloseCode, WSFrame, WSMsgType, WSTransport
from picows.picows import WSProtocol  # type: ignore[attr-defined]
from starlette.types import Message, Scope

from gateway.base.settings import MAX_MESSAGE_BYTES
from gateway.transports.websocket.sockets import EXTENSION

log = logging.getLogger(__name__)

PING_S = 10.0
MISSED_PINGS = 4
READ_BUFFER_BYTES = 16 << 10
# Up to twice the limit, a message can be refused without ending the call.
MAX_FRAME_BYTES = 2 * MAX_MESSAGE_BYTES
ABNORMAL_CLOSURE = 1006

_picows_log = logging.getLogger("picows")
_picows_log.setLevel(logging.CRITICAL)  # It logs every client's mistake as an error.


class _BeforeHandshake(asyncio.Protocol):
    def __init__(self, on_lost: Callable[[], None]) -> None:
        self._on_lost = on_lost

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost()


class AsgiWebSocket(picows.WSListener):
    """`set_bounded` counts the connection among those that are not a call, or stops doing so."""

    def __init__(
        self,
        transport: asyncio.Transport,
        request: Scope,
        set_bounded: Callable[[bool], None],
        on_end: Callable[[], None],
    ) -> None:
        self._transport = transport
        self._set_bounded = set_bounded
        self._on_end = on_end
        self._extension: dict[str, Any] = {"claim": lambda: set_bounded(False)}
        offered = b",".join(value for name, value in request["headers"] if name == b"sec-websocket-protocol")
        self._scope = {
            **request,
            "type": "websocket",
            "scheme": request["scheme"].replace("http", "ws"),
            "subprotocols": offered.decode("latin-1").replace(",", " ").split(),
            "extensions": {"websocket.http.response": {}, EXTENSION: self._extension},
        }
        self._socket: WSTransport | None = None
        self._inbox: deque[Message] = deque([{"type": "websocket.connect"}])
        self._arrived, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._fragments: tuple[WSMsgType, bytearray] | None = None
        self._is_closing = self._is_paused = self._is_lost = False
        self._missed_pings = 0
        self._ping_timer: asyncio.TimerHandle | None = None
        transport.pause_reading()
        transport.set_protocol(_BeforeHandshake(self._lost))

    async def run(self, app: Callable[..., Any]) -> None:
        try:
            await app(self._scope, self._receive, self._send)
        except ConnectionResetError:
            pass
        except Exception:
            log.exception("a WebSocket hit a bug in the gateway")
            self._close(WSCloseCode.INTERNAL_ERROR)
        finally:
            self._close(WSCloseCode.OK)

    def shutdown(self) -> None:
        self._close(WSCloseCode.SERVICE_RESTART)
        if not self._is_lost:
            self._transport.close()

    # What picows reports.

    def on_ws_connected(self, transport: WSTransport) -> None:
        self._socket = transport
        self._ping_timer = asyncio.get_running_loop().call_later(PING_S, self._ping)

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        self._missed_pings, kind = 0, frame.msg_type
        if kind == WSMsgType.CLOSE:
            self._close(frame.get_close_code() or WSCloseCode.OK)
            transport.disconnect()
        elif self._is_closing or kind == WSMsgType.PONG:
            pass
        elif kind == WSMsgType.PING:
            if self._writable.is_set():  # Pongs must not pile up for a client that does not read.
                transport.send_pong(frame.get_payload_as_bytes())
        elif frame.rsv1 or (kind == WSMsgType.CONTINUATION) != (self._fragments is not None):
            self._close(WSCloseCode.PROTOCOL_ERROR)
        elif frame.fin and not self._fragments:
            self._deliver(kind, frame.get_payload_as_bytes())
        else:
            kind, data = self._fragments = self._fragments or (kind, bytearray())
            data += frame.get_payload_as_memoryview()
            if len(data) > MAX_FRAME_BYTES:
                self._close(WSCloseCode.MESSAGE_TOO_BIG)
            elif frame.fin:
                self._fragments = None
                self._deliver(kind, bytes(data))

    def on_ws_disconnected(self, transport: WSTransport) -> None:
        self._lost()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def _deliver(self, kind: WSMsgType, data: bytes) -> None:
        if not self._inbox and (absorb := self._extension.get("absorb")) and absorb(data):
            return
        try:
            content = {"text": data.decode()} if kind == WSMsgType.TEXT else {"bytes": data}
        except UnicodeError:
            self._close(WSCloseCode.INVALID_TEXT)
            return
        # An app that is waiting for a message takes it at once. One that is not slows the client down.
        if self._inbox or self._arrived.is_set():
            self._pause(True)
        self._inbox.append({"type": "websocket.receive", **content})
        self._arrived.set()

    # The ASGI side.

    async def _receive(self) -> Message:
        while not self._inbox:
            self._pause(False)
            self._arrived.clear()
            await self._arrived.wait()
        return self._inbox[0] if self._inbox[0]["type"] == "websocket.disconnect" else self._inbox.popleft()

    async def _send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "websocket.send":
            await self._writable.wait()
        if self._is_closing:
            raise ConnectionResetError("the WebSocket is closed")
        if kind == "websocket.send" and self._socket:
            self._socket.send(WSMsgType.TEXT, message["text"].encode())
        elif kind == "websocket.accept":
            self._accept(message.get("subprotocol"))
        elif kind == "websocket.close":
            self._close(message.get("code", WSCloseCode.OK), message.get("reason") or "")
        elif kind == "websocket.http.response.start":
            self._write_head(HTTPStatus(message["status"]), message["headers"])
        elif kind == "websocket.http.response.body":
            self._transport.write(message["body"])
            self._is_closing = True
            self._transport.close()

    def _accept(self, subprotocol: str | None) -> None:
        """picows wants to read the request itself, so it is given the part that a handshake needs."""
        answer = picows.WSUpgradeResponse.create_101_response(
            {"Sec-WebSocket-Protocol": subprotocol} if subprotocol else None
        )
        protocol = WSProtocol(
            host_port=None,
            ws_path=None,
            is_client_side=False,
            ws_listener_factory=lambda _: picows.WSUpgradeResponseWithListener(answer, self),
            logger=_picows_log,
            disconnect_on_exception=True,
            websocket_handshake_timeout=None,
            enable_auto_ping=False,
            auto_ping_idle_timeout=0,
            auto_ping_reply_timeout=0,
            auto_ping_strategy=picows.WSAutoPingStrategy.PING_WHEN_IDLE,
            enable_auto_pong=False,
            max_frame_size=MAX_FRAME_BYTES,
            extra_headers=None,
            read_buffer_init_size=READ_BUFFER_BYTES,
        )
        needed = (b"upgrade", b"connection", b"sec-websocket-key", b"sec-websocket-version")
        headers = {name: value[:100] for name, value in self._scope["headers"] if name in needed}
        request = b"GET / HTTP/1.1\r\nhost: gateway\r\n%b\r\n" % b"".join(
            b"%b: %b\r\n" % each for each in headers.items()
        )
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.get_buffer(-1)[: len(request)] = request
        protocol.buffer_updated(len(request))
        if self._socket:
            self._transport.resume_reading()
        else:
            self._lost()
            raise ConnectionResetError("the WebSocket handshake is malformed")

    def _write_head(self, status: HTTPStatus, headers: list[tuple[bytes, bytes]]) -> None:
        lines = b"".join(b"%b: %b\r\n" % each for each in [*headers, (b"connection", b"close")])
        self._transport.write(b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, status.phrase.encode(), lines))

    def _pause(self, paused: bool) -> None:
        if paused != self._is_paused and not self._transport.is_closing():
            self._is_paused = paused
            self._transport.pause_reading() if paused else self._transport.resume_reading()

    def _ping(self) -> None:
        """While we slow a client down, its pong is queued behind its audio, so that does not count."""
        self._missed_pings += not self._is_paused
        if self._missed_pings > MISSED_PINGS:
            self._transport.abort()
        elif self._socket and not self._is_closing:
            self._socket.send_ping()
            self._ping_timer = asyncio.get_running_loop().call_later(PING_S, self._ping)

    def _close(self, code: Any, reason: str = "") -> None:
        """Reading goes on until the client answers, or the socket's reset could lose our last events."""
        if self._is_closing:
            return
        if self._socket:
            self._socket.send_close(code, reason.encode())
            self._pause(False)
        else:
            self._write_head(HTTPStatus.FORBIDDEN, [(b"content-length", b"0")])
            self._transport.close()
        self._set_bounded(True)
        self._end_input(code)

    def _lost(self) -> None:
        self._is_lost = True
        if self._ping_timer:
            self._ping_timer.cancel()
        self._end_input(ABNORMAL_CLOSURE)
        self._on_end()

    def _end_input(self, code: int) -> None:
        self._is_closing, self._fragments = True, None
        self._inbox.append({"type": "websocket.disconnect", "code": int(code)})
        self._arrived.set()
        self._writable.set()
