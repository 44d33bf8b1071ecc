"""What the links to other people's duplex servers share: pacing and interruption."""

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

from duplex.contract import Answer, Capabilities, Done, Failure, Open, Output, Request, Stop, Unit
from duplex.errors import Refusal
from gateway.links.base import Backend, LinkError
from gateway.links.sockets import link_errors, open_socket

Message = dict[str, Any]

OPEN_TIMEOUT_S = 25
# These servers do not answer every unit. One that nothing accounts for counts as done after this long,
# which runs from the answer to the unit before it if that came later.
UNANSWERED_S = 1.5
# After an interrupt, output is stale until the model listens again, or for at most this long.
STALE_S = 5


async def check_reachable(backend: Backend, http: httpx.AsyncClient, url: str) -> httpx.Response:
    try:
        response = await http.get(url, headers=backend.headers)
    except httpx.HTTPError as error:
        raise LinkError(backend.name, f"it cannot be reached ({type(error).__name__})") from error
    if response.status_code >= 500 or response.status_code in (401, 403):
        raise LinkError(backend.name, f"it answered HTTP {response.status_code}")
    return response


class UpstreamLink:
    """Outputs do not map one to one to units, so a unit is done when a second of output accounts for it."""

    capabilities: Capabilities
    farewell: ClassVar[str] = '{"type":"session.close"}'

    def __init__(self, backend: Backend, socket: ClientConnection) -> None:
        self.backend = backend
        self.context_tokens: int | None = None
        self._socket = socket
        self._answers: deque[Answer] = deque()
        self._outgoing: list[Message] = []
        self._unanswered: deque[tuple[int, float]] = deque()
        self._accounted_s = self._accounted_at = 0.0
        self._created = asyncio.Event()
        self._epoch = 0
        self._stale_until = 0.0
        self._forced = False
        self._speaking = False
        self._deadline: asyncio.Timeout | None = None

    @abstractmethod
    def opening(self, call: Open) -> Message: ...

    @abstractmethod
    def append(self, unit: Unit) -> Message: ...

    @abstractmethod
    def take(self, text: str | bytes) -> None:
        """Report a server's message through the methods below."""

    def created(self) -> None:
        self._created.set()

    def spoke(self, pcm: bytes = b"", rate: int = 24_000, text: str = "") -> None:
        if (pcm or text) and time.monotonic() >= self._stale_until:
            self._speaking = True
            unit = self._unanswered[0][0] if pcm and self._unanswered else None
            self._answers.append(Output(self._epoch, pcm, rate, text, unit=unit))
        self._account(len(pcm) / 2 / rate)

    def finished_speaking(self) -> None:
        if self._forced:
            self._stale_until, self._forced = 0.0, False
        if self._speaking:
            self._speaking = False
            self._answers.append(Output(self._epoch, end_of_turn=True))

    def listened(self) -> None:
        self.finished_speaking()
        self._account(1)

    def failed(self, code: str, message: str) -> None:
        self._answers.append(Failure(code, message[:500]))

    def reply_to_server(self, message: Message) -> None:
        self._outgoing.append(message)

    async def send(self, request: Request) -> None:
        match request:
            case Open():
                await self._open(request)
            case Unit():
                if request.epoch > self._epoch:  # The interrupt came before this link did.
                    self._epoch = request.epoch
                self._forced |= request.force_listen and self._stale_until > 0
                self._unanswered.append((request.index, time.monotonic()))
                self._wake()
                await self._write(self.append(request))
            case Stop():
                # A cancel would cost the model its context; the next unit's force_listen does not.
                self._epoch, self._speaking, self._forced = request.epoch, False, False
                self._stale_until = time.monotonic() + STALE_S
                self._answers = deque(answer for answer in self._answers if not isinstance(answer, Output))

    async def receive(self) -> Answer:
        while not self._answers:
            try:
                async with asyncio.timeout(self._patience_s()) as self._deadline:
                    text = await self._read()
            except TimeoutError:
                if self._unanswered and not self._patience_s():
                    self._done()
                continue
            finally:
                self._deadline = None
            try:
                self.take(text)
            except (ValueError, RecursionError) as error:  # Bad JSON, base64 or samples.
                self.failed("upstream_malformed", f"the model server sent a malformed message: {error}")
            while self._outgoing:
                await self._write(self._outgoing.pop(0))
        return self._answers.popleft()

    async def _open(self, call: Open) -> None:
        await self._write(self.opening(call))
        try:
            async with asyncio.timeout(OPEN_TIMEOUT_S):
                await self._created.wait()
        except TimeoutError:
            raise Refusal(
                "upstream_timeout", f"the model server opened no session in {OPEN_TIMEOUT_S} s"
            ) from None

    def _patience_s(self) -> float | None:
        if not self._unanswered:
            return None
        return max(0.0, max(self._unanswered[0][1], self._accounted_at) + UNANSWERED_S - time.monotonic())

    def _wake(self) -> None:
        if self._deadline and self._deadline.when() is None:
            self._deadline.reschedule(asyncio.get_running_loop().time() + UNANSWERED_S)

    def _account(self, seconds: float) -> None:
        self._accounted_s += seconds
        while self._unanswered and self._accounted_s > 0.95:
            self._accounted_s -= 1
            self._accounted_at = time.monotonic()
            self._done()
        if not self._unanswered:
            self._accounted_s = 0

    def _done(self) -> None:
        self._answers.append(Done(self._unanswered.popleft()[0], None, self.context_tokens))

    async def _read(self) -> str | bytes:
        with link_errors(self.backend):
            return await self._socket.recv()

    async def _write(self, message: Message) -> None:
        with link_errors(self.backend):
            await self._socket.send(msgspec.json.encode(message), text=True)


class UpstreamBackend(Backend):
    link_type: ClassVar[type[UpstreamLink]]

    @property
    @abstractmethod
    def socket_url(self) -> str: ...

    async def probe(self) -> Capabilities:
        for path in ("/health", "/readyz"):  # The second is another gateway's.
            if (await check_reachable(self, self.options.http, self.http_url(path))).status_code != 404:
                return self.link_type.capabilities
        raise LinkError(self.name, "what answers there has no /health, so it is no model server")

    def http_url(self, path: str) -> str:
        return self.parts._replace(
            scheme=self.parts.scheme.replace("ws", "http"), path=path, query=""
        ).geturl()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[UpstreamLink]:
        # Their event loops stall while the model runs, so pings get more time than on the native link.
        options = {"ping_interval": 5, "ping_timeout": 15}
        async with open_socket(self, self.socket_url, self.link_type.farewell, **options) as socket:
            yield self.link_type(self, socket)
