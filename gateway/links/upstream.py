"""What the links to other people's duplex servers share: the socket, and turning its events into answers."""

import asyncio
import time
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, ClassVar

import httpx
import msgspec
from websockets.asyncio.client import ClientConnection

from duplex.contract import Answer, Capabilities, Failure, Open, Output, Request, Unit
from duplex.errors import Refusal
from gateway.links.base import Backend, LinkError
from gateway.links.sockets import link_errors, open_socket, say_farewell
from gateway.links.tracker import SentUnit, UnitTracker

Message = dict[str, Any]

OPEN_TIMEOUT_S = 25
# A unit's speech comes as several events in a row. It is reported done after the last, or after this long.
SETTLE_S = 0.1


class UpstreamLink:
    """A `Stop` is not passed on, because a cancel would clear the context. The next unit is forced to listen.

    Speech carries the epoch of the unit that it answers, so the session drops what an interrupt outdated.
    """

    def __init__(self, backend: "UpstreamBackend", socket: ClientConnection) -> None:
        self.backend = backend
        self.capabilities = backend.capabilities
        self.tracker = UnitTracker()
        self.context_tokens: int | None = None
        self.opened = asyncio.Event()
        self._socket = socket
        self._answers: deque[Answer] = deque()
        self._outgoing: list[Message] = []
        self._speaking_epoch: int | None = None
        self._heard_at = 0.0
        self._timer: asyncio.Timeout | None = None

    @abstractmethod
    async def opening(self, call: Open) -> Message: ...

    @abstractmethod
    def appends(self, unit: Unit) -> list[Message]: ...

    @abstractmethod
    def take(self, text: str | bytes, now: float) -> None:
        """Report a server's message through `tracker` and the methods below."""

    async def finish(self) -> None:
        """End the session, and wait until its slot is free."""
        await say_farewell(self._socket, '{"type":"session.close"}')

    def spoke(self, unit: SentUnit | None, pcm: bytes = b"", rate: int = 24_000, text: str = "") -> None:
        if unit and (pcm or text):
            self._speaking_epoch = unit.epoch
            self._answers.append(Output(unit.epoch, pcm, rate, text, unit=unit.index))

    def finished_speaking(self) -> None:
        if self._speaking_epoch is not None:
            self._answers.append(Output(self._speaking_epoch, end_of_turn=True))
            self._speaking_epoch = None

    def settle(self) -> None:
        """No more events are expected for the units that the server has finished."""
        for done in self.tracker.finished:
            self._answers.append(msgspec.structs.replace(done, context_tokens=self.context_tokens))
        self.tracker.finished.clear()

    def failed(self, code: str, message: str) -> None:
        self._answers.append(Failure(code, message[:500]))

    def reply_to_server(self, message: Message) -> None:
        self._outgoing.append(message)

    async def send(self, request: Request) -> None:
        if isinstance(request, Open):
            await self._open(request)
        elif isinstance(request, Unit):
            self.tracker.sent(request, time.monotonic())
            if self._timer and not self._timer.expired():
                self._timer.reschedule(asyncio.get_running_loop().time())  # The deadline may have changed.
            for message in self.appends(request):
                await self._write(message)

    async def receive(self) -> Answer:
        while not self._answers:
            text = await self._read_until_due()
            now = time.monotonic()
            if text is None:
                self.tracker.expire(now)
                self.settle()
                continue
            self._heard_at = now
            try:
                self.take(text, now)
            except (ValueError, RecursionError) as error:  # Bad JSON, base64 or samples.
                self.failed("upstream_malformed", f"the model server sent a malformed message: {error}")
            while self._outgoing:
                await self._write(self._outgoing.pop(0))
        return self._answers.popleft()

    async def _open(self, call: Open) -> None:
        await self._write(await self.opening(call))
        try:
            async with asyncio.timeout(OPEN_TIMEOUT_S):
                await self.opened.wait()
        except TimeoutError:
            raise Refusal(
                "upstream_timeout", f"the model server opened no session in {OPEN_TIMEOUT_S} s"
            ) from None

    async def _read_until_due(self) -> str | bytes | None:
        due_at = self._heard_at + SETTLE_S if self.tracker.finished else self.tracker.due_at
        try:
            async with asyncio.timeout(None if due_at is None else due_at - time.monotonic()) as self._timer:
                with link_errors(self.backend):
                    return await self._socket.recv()
        except TimeoutError:
            return None
        finally:
            self._timer = None

    async def _write(self, message: Message) -> None:
        with link_errors(self.backend):
            await self._socket.send(msgspec.json.encode(message), text=True)


class UpstreamBackend(Backend):
    link_type: ClassVar[type[UpstreamLink]]
    capabilities: Capabilities
    _identified = False

    @property
    @abstractmethod
    def socket_url(self) -> str: ...

    @abstractmethod
    async def identify(self, health: httpx.Response) -> Capabilities:
        """Find out what the server is. Called whenever it has come up."""

    async def probe(self) -> Capabilities:
        try:
            health = await self.health()
            if not self._identified:
                self.capabilities = self.adjusted(await self.identify(health))
        except LinkError:
            self._identified = False  # It may come back with another configuration.
            raise
        self._identified = True
        return self.capabilities

    async def health(self) -> httpx.Response:
        for path in ("/health", "/readyz"):  # The second is another gateway's.
            if (response := await self.get(self.http_url(path))).status_code != 404:
                return response
        raise LinkError(self.name, "what answers there has no /health, so it is no model server")

    def http_url(self, path: str) -> str:
        return self.parts._replace(
            scheme=self.parts.scheme.replace("ws", "http"), path=path, query=""
        ).geturl()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[UpstreamLink]:
        if not self._identified:
            await self.probe()
        # Their event loops stall while the model runs, so pings get more time than on the native link.
        async with open_socket(self, self.socket_url, ping_interval=5, ping_timeout=15) as socket:
            link = self.link_type(self, socket)
            try:
                yield link
            finally:
                await link.finish()
