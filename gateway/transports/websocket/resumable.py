"""Joins a call to its WebSocket, and to the next one if the client resumes."""

import asyncio
import logging
import time
from collections.abc import Callable

from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex import effects as fx
from gateway.base.logs import current_call
from gateway.base.tasks import race
from gateway.calls.call import Call
from gateway.dialects.base import Dialect, Message, ResumeRequest, Resumption
from gateway.transports.reader import MessageReader
from gateway.transports.websocket import sockets
from gateway.transports.websocket.journal import Journal
from gateway.transports.websocket.sockets import as_text, receive, send, send_last

log = logging.getLogger(__name__)

RESUME_GRACE_S = 30


class ResumableSocket:
    def __init__(self, call: Call, dialect: Dialect, others_wait: Callable[[], bool]) -> None:
        self.call = call
        self.dialect = dialect
        self.journal = Journal() if dialect.resumable else None
        dialect.resume_token = self.journal.new_token() if self.journal else None
        self.reader = MessageReader(call, dialect, self.journal)
        self._others_wait = others_wait
        self._replaced = asyncio.Event()
        self._attached = asyncio.Lock()
        # A message that is being read belongs to the call, so a change of socket cannot cut it short.
        self._reading = asyncio.Lock()

    async def resume(self, socket: WebSocket, request: ResumeRequest, first: str | bytes | None) -> None:
        assert self.journal
        dialect = self.dialect
        self._replaced.set()
        async with self._attached:
            self._replaced.clear()
            dialect.resume_count += 1
            missed = self.journal.since(request.last_seq)
            if missed is None:
                self.call.end("resync_required")
                await send_last(
                    socket, dialect.encode(Resumption("events_lost")), dialect.close_frame("resync_required")
                )
                return
            dialect.resume_token = self.journal.new_token(replacing=request.token)
            resumed = map(as_text, dialect.encode(Resumption("resumed")))
            replaced = await self._converse(socket, [*resumed, *missed], first)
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
            log.warning("the client has read nothing for %d s", sockets.WRITE_TIMEOUT_S)
            if not (self.journal and self.journal.ever_acknowledged):
                self.call.end("slow_client")
        except BaseException:
            self.call.end("internal_error")
            raise
        return self._replaced.is_set()

    async def _after(self, socket: WebSocket, replaced: bool) -> None:
        generation = self.dialect.resume_count
        if replaced:
            await send_last(socket, self.dialect.encode(Resumption("replaced")), (1000, "replaced"))
            return
        if self.journal and self.call.admitted and not self.call.closing:
            left_at = time.monotonic()
            # A client that never acknowledged an event is unlikely to return, so it yields to the line.
            while time.monotonic() - left_at < (
                RESUME_GRACE_S
                if self.journal.ever_acknowledged or not self._others_wait()
                else self.dialect.shortest_grace_s
            ):
                if self.dialect.resume_count != generation or self.call.ended.is_set():
                    return
                await asyncio.sleep(0.1)
        if self.dialect.resume_count == generation:
            said_goodbye = getattr(socket.state, "close_code", None) in (1000, 1001)
            self.call.end("hung_up" if said_goodbye else "connection_lost")

    async def _until_replaced(self) -> None:
        await self._replaced.wait()
        async with self._reading:
            pass

    async def _read(self, socket: WebSocket, first: str | bytes | None) -> None:
        if first is not None:
            await self.reader.take(first)
        controls = sockets.controls(socket)
        try:
            while True:
                controls.absorb = self.reader.absorb
                text = await receive(socket)
                controls.absorb = None  # Nothing may overtake this message.
                if text is None or self._replaced.is_set():
                    return
                async with self._reading:
                    await self.reader.take(text)
                del text  # It may be large, and the next may be long in coming.
        finally:
            controls.absorb = None

    async def _write(self, socket: WebSocket, backlog: list[str]) -> None:
        await send(socket, backlog)
        while True:
            update = await self.call.outbox.get()
            if self.call.admitted:
                sockets.controls(socket).admit()
            # All are numbered before any is sent, so that a cut between them loses none.
            texts = [self._numbered(message) for message in self.dialect.encode(update)]
            if isinstance(update, fx.Ended):
                await send(socket, texts, self.dialect.close_frame(update.reason))
                return
            if texts:
                started = time.monotonic()
                await send(socket, texts)
                self.call.stats.transferred("to_client", sum(map(len, texts)), time.monotonic() - started)

    def _numbered(self, message: Message) -> str:
        is_kept = self.journal and self.dialect.add_sequence_number(message, self.journal.last_seq + 1)
        text = as_text(message)
        if is_kept and self.journal:
            self.journal.keep(text, time.monotonic())
        return text
