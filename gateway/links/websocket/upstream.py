"""What the links to other people's WebSocket servers share: the socket, its deadlines, and their failures."""

import asyncio
import math
import time
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import parse_qsl, urlencode

import httpx
import msgspec
from websockets.asyncio.client import ClientConnection

from duplex.contract import CHARACTERS_PER_TOKEN, Answer, Capabilities, Failure, Open, Request
from duplex.errors import CallError
from gateway.links.base import LinkError, WorkerEndpoint
from gateway.links.websocket.connection import link_errors, open_socket, say_farewell

Message = dict[str, Any]

OPEN_TIMEOUT_S = 25
# Their event loops stall while the model runs, so pings get more time than on the native link.
PINGS = {"ping_interval": 5, "ping_timeout": 15}


class UpstreamLink:
    """A subclass translates both ways with `send_upstream` and `answer`, and this class does the waiting."""

    def __init__(self, endpoint: "UpstreamEndpoint") -> None:
        self.endpoint = endpoint
        self.capabilities = endpoint.capabilities
        self.opened = asyncio.Event()
        self.resources = AsyncExitStack()
        self.socket: ClientConnection | None = None
        self._connected = asyncio.Event()
        self._answers: deque[Answer] = deque()
        self._outgoing: deque[Message | bytes] = deque()
        self._timer: asyncio.Timeout | None = None

    @abstractmethod
    async def open(self, call: Open) -> None:
        """Ask the server for a session. `opened` is set once it has one."""

    @abstractmethod
    async def request(self, request: Request, now: float) -> None:
        """Any request but `Open`."""

    @abstractmethod
    def on_message(self, message: str | bytes, now: float) -> None:
        """A message from the server. A malformed one raises `ValueError`."""

    @property
    def due_at(self) -> float:
        """When to call `expire` if the server has said nothing more."""
        return math.inf

    def expire(self, now: float) -> None: ...

    async def begin(self) -> None:
        await self.connect(self.endpoint.socket_url, **PINGS)

    async def finish(self) -> None:
        """End the session, and wait until its slot is free."""
        if self.socket:
            await say_farewell(self.socket, '{"type":"session.close","event_id":"close"}')

    def not_opened(self, timeout_s: float) -> CallError:
        return CallError("upstream_timeout", f"the model server opened no session in {timeout_s:.0f} s")

    async def connect(self, url: str, **options: Any) -> None:
        self.attach(await self.resources.enter_async_context(open_socket(self.endpoint, url, **options)))

    def attach(self, socket: ClientConnection) -> None:
        self.socket = socket
        self._connected.set()

    def send_upstream(self, *messages: Message | bytes) -> None:
        self._outgoing += messages

    def answer(self, *answers: Answer) -> None:
        self._answers += answers

    def failed(self, code: str, message: str, epoch: int | None = None) -> None:
        self.answer(Failure(code, message[:500], epoch))

    async def send(self, request: Request) -> None:
        await (self.open(request) if isinstance(request, Open) else self.request(request, time.monotonic()))
        timer, deadline = self._timer, self._deadline()
        # A timer that rings too early costs less than moving it at every step.
        if timer and not timer.expired() and deadline is not None and deadline < (timer.when() or math.inf):
            timer.reschedule(deadline)
        await self._flush()
        if isinstance(request, Open):
            timeout_s = OPEN_TIMEOUT_S + self._reading_s(request)
            try:
                async with asyncio.timeout(timeout_s):
                    await self.opened.wait()
            except TimeoutError:
                raise self.not_opened(timeout_s) from None

    def _reading_s(self, call: Open) -> float:
        """A model of Moshi's family takes a step for each token of its prompt."""
        characters = len(call.persona.instructions or "") + sum(len(turn.text) for turn in call.history)
        model = self.capabilities
        return model.endless_speech * (characters // CHARACTERS_PER_TOKEN) * model.step_ms / 1000

    async def receive(self) -> Answer:
        await self._connected.wait()
        while not self._answers:
            message, now = await self._read_until_due(), time.monotonic()
            try:
                if message is not None:
                    self.on_message(message, now)
                elif now >= self.due_at:
                    self.expire(now)
            except (ValueError, RecursionError) as error:  # Bad JSON, base64 or samples.
                self.failed("upstream_malformed", f"the model server sent a malformed message: {error}")
            await self._flush()
        return self._answers.popleft()

    def _deadline(self) -> float | None:
        """On the event loop's clock, which rounds to the millisecond."""
        wait_s = 0 if self._answers else self.due_at - time.monotonic() + 0.001
        return None if wait_s == math.inf else asyncio.get_running_loop().time() + wait_s

    async def _read_until_due(self) -> str | bytes | None:
        assert self.socket
        try:
            async with asyncio.timeout_at(self._deadline()) as self._timer:
                with link_errors(self.endpoint):
                    return await self.socket.recv()
        except TimeoutError:
            return None
        finally:
            self._timer = None

    async def _flush(self) -> None:
        while self._outgoing and self.socket:
            message = self._outgoing.popleft()
            with link_errors(self.endpoint):
                await self.socket.send(
                    message if isinstance(message, bytes) else msgspec.json.encode(message),
                    text=isinstance(message, dict),
                )


class UpstreamEndpoint(WorkerEndpoint):
    link_type: type[UpstreamLink]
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

    def url_with(self, default_path: str, **query: str) -> str:
        """The worker's own path and query come first."""
        path = self.parts.path if self.parts.path.strip("/") else default_path
        return self.parts._replace(
            path=path, query=urlencode(query | dict(parse_qsl(self.parts.query)))
        ).geturl()

    def http_url(self, path: str) -> str:
        return self.parts._replace(
            scheme=self.parts.scheme.replace("ws", "http"), path=path, query=""
        ).geturl()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[UpstreamLink]:
        if not self._identified:
            await self.probe()
        link = self.link_type(self)
        async with link.resources:
            await link.begin()
            try:
                yield link
            finally:
                await link.finish()
