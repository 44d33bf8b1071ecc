"""The link to `duplex-gateway worker`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection

from duplex.contract import Answer, Capabilities, Failure, Request
from gateway.base import progress
from gateway.base.tasks import peer_timeout
from gateway.links.base import CONNECT_TIMEOUT_S, LinkError, LinkOptions, WorkerEndpoint
from gateway.links.websocket.connection import link_errors, open_socket, say_farewell
from gateway.protocols import native as wire

CHILD_SCHEME = "child://"
# A worker that has been silent this long is pinged, and is lost if the pong is late too.
SILENCE_S = 1.1
PING_TIMEOUT_S = 1.5


class NativeEndpoint(WorkerEndpoint):
    key_hint = "; check --worker-secret"
    waits_for_finish = True

    def __init__(self, url: str, options: LinkOptions) -> None:
        super().__init__(url, options)
        if options.secret:
            self.headers.setdefault("Authorization", f"Bearer {options.secret}")
        self._address: dict[str, Any] = {"url": self.parts.geturl()}
        if url.startswith(CHILD_SCHEME):
            self.name, self.starts_late = f"process {self.parts.path.rpartition('/')[2]}", True
            self._address = {"url": "ws://localhost", "unix": True, "path": self.parts.path}

    async def probe(self, path: str = "/health") -> Capabilities:
        # A draining worker fails the health path. Its own calls can still reconnect on the plain path.
        parts = urlsplit(self._address["url"])
        health = self._address | {"url": parts._replace(path=f"{parts.path.rstrip('/')}{path}").geturl()}
        try:
            async with open_socket(self, ping_interval=None, **health) as socket:
                return await self._greeting(socket)
        except LinkError as error:
            error.is_draining = "HTTP 503" in error.cause
            raise

    def loading_progress(self) -> str:
        return progress.read_progress_file(Path(self.parts.path)) if self.starts_late else ""

    @asynccontextmanager
    async def connect(self) -> AsyncIterator["NativeLink"]:
        async with open_socket(self, ping_interval=None, **self._address) as socket:
            try:
                yield NativeLink(self, socket, await self._greeting(socket))
            finally:
                if self.waits_for_finish:
                    await say_farewell(socket, wire.encode(wire.Finish()))

    async def _greeting(self, socket: ClientConnection) -> Capabilities:
        with link_errors(self):
            async with peer_timeout(CONNECT_TIMEOUT_S):
                message = await socket.recv()
        try:
            return self.adjusted(wire.decode_hello(message))
        except wire.WireError as error:
            raise LinkError(self.name, str(error)) from error


class NativeLink:
    def __init__(
        self, endpoint: WorkerEndpoint, socket: ClientConnection, capabilities: Capabilities
    ) -> None:
        self.capabilities = capabilities
        self._endpoint = endpoint
        self._socket = socket

    async def send(self, request: Request) -> None:
        with link_errors(self._endpoint):
            await self._socket.send(wire.encode(request))

    async def receive(self) -> Answer:
        while (answer := await self._receive_if_known()) is None:
            pass
        return answer

    async def _receive_if_known(self) -> Answer | None:
        with link_errors(self._endpoint):
            while (message := await self._unless_silent() or await self._after_ping()) is None:
                pass
        try:
            answer = wire.decode_answer(message)
        except wire.WireError as error:
            return Failure("upstream_malformed", f"the worker sent a {error}")
        if isinstance(answer, Failure) and answer.code == "worker_busy" and answer.epoch is None:
            raise LinkError(self._endpoint.name, answer.message)  # Another worker may have room.
        return answer

    async def _unless_silent(self) -> bytes | str | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(SILENCE_S):
                return await self._socket.recv()
        return None

    async def _after_ping(self) -> bytes | str | None:
        """Reading goes on meanwhile, because the pong may be behind other messages."""
        try:
            async with peer_timeout(PING_TIMEOUT_S):
                pong = asyncio.ensure_future(await self._socket.ping())
            with suppress(TimeoutError):
                async with peer_timeout(PING_TIMEOUT_S):
                    return await self._socket.recv()
            if not pong.done():
                raise TimeoutError
        except TimeoutError:
            self._socket.transport.abort()  # It would not answer a farewell either.
            raise
        return None
