"""Joins a call to its WebSocket, and to the next one if the client resumes."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex import effects as fx
from duplex import events as ev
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
# The client of a call that has moved gets this long even if others wait.
MOVED_GRACE_S = 10


class ResumableSocket:
    """Each socket gets the next generation number, and only the newest has the call."""

    def __init__(
        self, call: Call, dialect: Dialect, others_wait: Callable[[], bool], journal: Journal | None = None
    ) -> None:
        """A call that has moved here brings its `journal`."""
        self.call = call
        self.dialect = dialect
        self.journal = journal or (Journal() if dialect.resumable else None)
        if self.journal and not journal:
            dialect.resume_token = self.journal.new_token()
        if journal:
            call.set_away(True)
        # A WebRTC peer that has the call, in place of a socket, takes its last updates before a move.
        self.send_to_peer: Callable[[fx.ClientUpdate], None] | None = None
        self._last_texts: list[str] = []
        self.reader = MessageReader(call, dialect, self.journal)
        self._others_wait = others_wait
        self._generation = 0
        self._resumed = asyncio.Event()
        # A message that is being read belongs to the call, so a change of socket cannot cut it short.
        self._reading = asyncio.Lock()

    @property
    def has_client(self) -> bool:
        return self.call.state.left_at is None

    @property
    def acknowledges(self) -> bool:
        """Whether the client has shown that it resumes."""
        return bool(self.journal and self.journal.ever_acknowledged)

    async def resume(self, socket: WebSocket, request: ResumeRequest, first: str | bytes | None) -> None:
        assert self.journal
        dialect = self.dialect
        self._displace()
        missed = self.journal.since(request.last_seq)
        if missed is None:
            self.call.end("resync_required")
            lost = dialect.encode(Resumption("events_lost", self._generation))
            await send_last(socket, lost, dialect.close_frame("resync_required"))
            return
        dialect.resume_token = self.journal.new_token(replacing=request.token)
        resumed = map(as_text, dialect.encode(Resumption("resumed", self._generation)))
        await self.serve(socket, first, [*resumed, *missed])

    def hand_to_peer(self, token: str, deliver: Callable[[fx.ClientUpdate], None]) -> Resumption:
        """A WebRTC peer resumes the call. It is sent no missed events."""
        assert self.journal
        self._displace()
        self.dialect.resume_token = self.journal.new_token(replacing=token)
        self.send_to_peer = deliver
        self.call.set_away(False)
        return Resumption("resumed", self._generation)

    async def read_from_peer(self, text: str | bytes) -> None:
        async with self._reading:
            if not self.call.is_moving:
                await self.reader.on_message(text)

    async def freeze(self) -> bool:
        """Stop the call between two of its client's messages. False if it has ended meanwhile."""
        async with self._reading:
            if self.call.ended.is_set() or self.call.is_closing:
                return False
            self._displace()
            if self.call.outbox.holds_speech and not (self.has_client or self.dialect.replays_events):
                self.call.submit_nowait(ev.Interrupt())  # Nobody will hear it, so no history may have it.
            self.call.freeze(self.send_to_peer or self._keep_for_last)
            return True

    async def await_client(self) -> None:
        """After a move to this gateway."""
        await self._wait_for_return(self._generation, False, MOVED_GRACE_S)

    async def serve(self, socket: WebSocket, first: str | bytes | None, backlog: Sequence[str] = ()) -> None:
        mine = self._generation
        self.call.set_away(False)
        current_call.set(self.call.names)
        try:
            await race(
                self._read(socket, mine, first),
                self._write(socket, mine, backlog),
                self._until_replaced(mine),
            )
        except WebSocketDisconnect:
            pass
        except TimeoutError:
            log.warning("the client has read nothing for %d s", sockets.WRITE_TIMEOUT_S)
            if mine == self._generation and not self.acknowledges:
                self.call.end("slow_client")
        except BaseException:
            self.call.end("internal_error")
            raise
        if mine == self._generation:
            self.call.set_away(True)
            await self._wait_for_return(mine, getattr(socket.state, "close_code", None) in (1000, 1001))
        elif self.call.is_moving:
            await self.call.ended.wait()
            with suppress(WebSocketDisconnect, TimeoutError, RuntimeError):
                await send(socket, self._last_texts, self.dialect.close_frame("moved"))
        else:
            replaced = self.dialect.encode(Resumption("replaced", self._generation))
            await send_last(socket, replaced, (1000, "replaced"))

    def _displace(self) -> None:
        self._generation += 1
        self._resumed.set()
        self._resumed.clear()

    def _keep_for_last(self, update: fx.ClientUpdate) -> None:
        self._last_texts += map(self._numbered, self.dialect.encode(update))

    async def _wait_for_return(self, mine: int, said_goodbye: bool, at_least_s: float = 0) -> None:
        call, left_at = self.call, time.monotonic()
        while mine == self._generation and not call.ended.is_set():
            if not self.journal or call.is_closing:
                grace_s = 0.0
            elif (
                not call.admitted
            ):  # A place in the queue is kept only for a client that shows that it resumes.
                grace_s = RESUME_GRACE_S * (self.acknowledges and not said_goodbye)
            elif self.acknowledges or not self._others_wait():
                grace_s = RESUME_GRACE_S
            else:  # A client that never acknowledged an event is unlikely to return, so it yields.
                grace_s = self.dialect.shortest_grace_s
            if time.monotonic() - left_at >= max(grace_s, at_least_s):
                call.end("hung_up" if said_goodbye else "connection_lost")
            else:
                await asyncio.sleep(0.1)

    async def _until_replaced(self, mine: int) -> None:
        while mine == self._generation:
            await self._resumed.wait()
        async with self._reading:
            pass

    async def _read(self, socket: WebSocket, mine: int, text: str | bytes | None) -> None:
        controls = sockets.controls(socket)
        try:
            while True:
                async with self._reading:
                    if mine != self._generation:
                        return
                    if text is not None:
                        await self.reader.on_message(text)
                del text  # It may be large, and the next may be long in coming.
                controls.absorb = self.reader.absorb
                text = await receive(socket)
                controls.absorb = None  # Nothing may overtake this message.
                if text is None:
                    return
        finally:
            controls.absorb = None

    async def _write(self, socket: WebSocket, mine: int, backlog: Sequence[str]) -> None:
        await send(socket, backlog)
        while True:
            await self.call.outbox.wait()
            if mine != self._generation:
                await self._until_replaced(mine)
                return
            update = await self.call.next_update()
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
            self.journal.keep(text)
        return text
