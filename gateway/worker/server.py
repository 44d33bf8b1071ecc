"""Serves a model on the native link."""

import asyncio
import hmac
import logging
import os
from contextlib import AbstractAsyncContextManager, suppress
from http import HTTPStatus
from typing import Any

from msgspec.structs import replace
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from duplex.contract import Answer, Failure, Open
from duplex.model import Model
from gateway.base.tasks import in_background, race
from gateway.protocols import native as wire
from gateway.worker.host import Host

log = logging.getLogger(__name__)

# A call that has just lost its gateway may hold its slot this much longer.
SLOT_WAIT_S = 5
# A model that is still busy with an ended call gets no new ones. Later the worker exits, to be restarted.
STUCK_S = 8
GIVE_UP_S = 120
# At a rollover a call leaves and comes back within this time, so a drain waits that long for it.
BETWEEN_LINKS_S = 0.5


class WorkerServer:
    def __init__(self, model: Model, slots: int | None = None, secret: str | None = None) -> None:
        self.capabilities = replace(model.capabilities, slots=slots or model.capabilities.slots)
        self.calls = 0
        self.draining = False
        self._stuck = 0
        self._model = model
        self._secret = secret
        self._slots = asyncio.Semaphore(self.capabilities.slots)

    @property
    def healthy(self) -> bool:
        return not self.draining and not self._stuck

    def listen(self, **address: Any) -> AbstractAsyncContextManager[Server]:
        # `origins=[None]` turns browsers away: a web page must not reach a worker on localhost.
        return serve(
            self._converse,
            process_request=self._admit,
            origins=[None],
            compression=None,
            max_size=wire.MAX_MESSAGE_BYTES,
            ping_interval=5,
            ping_timeout=10,
            close_timeout=1,
            **address,
        )

    async def drain(self, timeout_s: float) -> None:
        """Fail health checks, so that no new call is placed here, and wait for the others to finish."""
        self.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                quiet_s = 0.0
                while quiet_s < BETWEEN_LINKS_S:
                    quiet_s = 0 if self.calls else quiet_s + 0.1
                    await asyncio.sleep(0.1)

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        given = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._secret and not hmac.compare_digest(given, f"Bearer {self._secret}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "wrong or missing secret\n")
        if not self.healthy and request.path.endswith("/health"):
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "draining, or its model is stuck\n")
        return None

    async def _converse(self, socket: ServerConnection) -> None:
        async def answer(message: Answer) -> None:
            with suppress(ConnectionClosed):  # The reader notices too, and ends the call.
                await socket.send(wire.encode(message))

        try:
            await socket.send(wire.encode_hello(self.capabilities))
            # A health check leaves here, without having taken a slot.
            opening = wire.decode_request(await socket.recv())
            if not isinstance(opening, Open):
                return
            try:
                async with asyncio.timeout(SLOT_WAIT_S):
                    await self._slots.acquire()
            except TimeoutError:
                await answer(Failure("worker_busy", "every slot of the worker is taken"))
                return
            await self._host(socket, opening, Host(self._model, self.capabilities, answer))
        except wire.WireError as error:
            await answer(Failure("bad_request", str(error)))
        except ConnectionClosed:
            pass

    async def _host(self, socket: ServerConnection, opening: Open, host: Host) -> None:
        self.calls += 1
        try:
            await host.submit(opening)
            async with in_background(host.run()):
                while not isinstance(request := wire.decode_request(await socket.recv()), wire.Finish):
                    if request:
                        await host.submit(request)
        finally:
            await race(host.close(), self._while_stuck())
            self.calls -= 1
            self._slots.release()

    async def _while_stuck(self) -> None:
        await asyncio.sleep(STUCK_S)
        log.warning("the model is still busy with a call that has ended; taking no new calls")
        self._stuck += 1
        try:
            await asyncio.sleep(GIVE_UP_S)
            log.error("the model is stuck; exiting, so that the worker can be restarted")
            os._exit(1)
        finally:
            self._stuck -= 1
