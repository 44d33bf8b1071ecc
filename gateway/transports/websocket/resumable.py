"""What joins a call to its WebSocket, and to the next one if the client resumes."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex import effects as fx
from gateway.base.logs import current_call
from gateway.base.tasks import race
from gateway.calls.call import Call
from gateway.dialects.base import Dialect, Message
from gateway.transports.reader import MessageReader
from gateway.transports.websocket.journal import Journal

log = logging.getLogger(__name__)

WRITE_TIMEOUT_S = 10
RESUME_GRACE_S = 30
# Most messages only add a little sound to a buffer, and waking a task for each would cost a quarter more.
# Under this ASGI extension, our own server finds a function to offer them to first.
ABSORB = "duplex-gateway.absorb"

_encode = msgspec.json.Encoder().encode


async def send(socket: WebSocket, texts: Iterable[str], close: tuple[int, str] | None = None) -> None:
    async with asyncio.timeout(WRITE_TIMEOUT_S):
        for text in texts:
            await socket.send_text(text)
        if close:
            await socket.close(*close)


async def send_last(socket: WebSocket, messages: Iterable[Message], close: tuple[int, str]) -> None:
    with suppress(WebSocketDisconnect, TimeoutError, RuntimeError):
        await send(socket, [_encode(message).decode() for message in messages], close)


class ResumableSocket:
    def __init__(self, call: Call, dialect: Dialect, others_wait: Callable[[], bool]) -> None:
        self.call = call
        self.dialect = dialect
        self.journal = Journal() if dialect.resumable else None
        self.reader = MessageReader(call, dialect, self.journal)
        self._others_wait = others_wait
        self._generation = 0
        self._replaced = asyncio.Event()
        self._attached = asyncio.Lock()
        # A message that is being read belongs to the call, so a change of socket cannot cut it short.
        self._reading = asyncio.Lock()

    async def resume(self, socket: WebSocket, token: str, last_seq: int) -> None:
        assert self.journal
        self._replaced.set()
        async with self._attached:
            self._replaced.clear()
            self._generation += 1
            missed = self.journal.since(last_seq)
            if missed is None:
                gap = {"type": "session.resync_required", "session_id": self.call.id, "reason": "journal_gap"}
                self.call.end("resync_required")
                await send_last(socket, [gap], (1008, "resync_required"))
                return
            resumed = self.dialect.resumed() | self._resume_fields(token)
            replaced = await self._converse(socket, [_encode(resumed).decode(), *missed], None)
        await self._after(socket, replaced)

    async def serve(self, socket: WebSocket, first: str | bytes | None) -> None:
        async with self._attached:
            replaced = await self._converse(socket, [], first)
        await self._after(socket, replaced)

    async def _converse(self, socket: WebSocket, backlog: list[str], first: str | bytes | None) -> bool:
        """Returns whether another socket has taken over."""
        current_call.set(self.call.id)
        try:
            await race(self._read(socket, first), self._write(socket, backlog), self._until_replaced())
        except WebSocketDisconnect:
            pass
        except TimeoutError:
            log.warning("the client has read nothing for %d s", WRITE_TIMEOUT_S)
            if not (self.journal and self.journal.ever_acknowledged):
                self.call.end("slow_client")
        except BaseException:
            self.call.end("internal_error")
            raise
        return self._replaced.is_set()

    async def _after(self, socket: WebSocket, replaced: bool) -> None:
        generation = self._generation
        if replaced:
            notice = {
                "type": "session.replaced",
                "session_id": self.call.id,
                "attachment_generation": generation,
            }
            await send_last(socket, [notice], (1000, "replaced"))
            return
        if self.journal and self.call.admitted and not self.call.closing:
            deadline = time.monotonic() + RESUME_GRACE_S
            # A client that never acknowledged an event is unlikely to come back, and keeps nobody waiting.
            while time.monotonic() < deadline and (self.journal.ever_acknowledged or not self._others_wait()):
                if self._generation != generation or self.call.ended.is_set():
                    return
                await asyncio.sleep(0.1)
        if self._generation == generation:
            said_goodbye = getattr(socket.state, "close_code", None) in (1000, 1001)
            self.call.end("hung_up" if said_goodbye else "connection_lost")

    async def _until_replaced(self) -> None:
        await self._replaced.wait()
        async with self._reading:
            pass

    async def _read(self, socket: WebSocket, first: str | bytes | None) -> None:
        if first is not None:
            await self.reader.take(first)
        offer = socket.scope.setdefault("extensions", {}).setdefault(ABSORB, {})
        try:
            while True:
                offer["absorb"] = self.reader.absorb
                text = await receive(socket)
                offer.clear()  # Nothing may overtake this message.
                if text is None or self._replaced.is_set():
                    return
                async with self._reading:
                    await self.reader.take(text)
        finally:
            offer.clear()

    async def _write(self, socket: WebSocket, backlog: list[str]) -> None:
        await send(socket, backlog)
        while True:
            update = await self.call.outbox.get()
            # All are numbered before any is sent, so that a cut between them loses none.
            texts = [self._numbered(message) for message in self.dialect.encode(update)]
            if isinstance(update, fx.Ended):
                await send(socket, texts, (close_code(update), update.reason))
                return
            if texts:
                started = time.monotonic()
                await send(socket, texts)
                self.call.stats.transferred("to_client", sum(map(len, texts)), time.monotonic() - started)

    def _numbered(self, message: Message) -> str:
        if self.journal is None:
            return _encode(message).decode()
        if message["type"] == "session.created":
            return _encode(message | self._resume_fields(None)).decode()
        message["server_event_seq"] = self.journal.last_seq + 1
        self.journal.keep(text := _encode(message).decode(), time.monotonic())
        return text

    def _resume_fields(self, old_token: str | None) -> Message:
        assert self.journal
        return {"resume_token": self.journal.new_token(old_token), "attachment_generation": self._generation}


async def receive(socket: WebSocket) -> str | bytes | None:
    message = await socket.receive()
    if message["type"] == "websocket.receive":
        return message.get("text") or message.get("bytes") or ""
    socket.state.close_code = message.get("code")
    return None


def close_code(ended: fx.Ended) -> int:
    busy = (
        "queue_full",
        "queue_timeout",
        "too_many_calls",
        "worker_busy",
        "server_draining",
        "store_unavailable",
    )
    return 1013 if ended.reason in busy else 1011 if ended.failed else 1000
