"""The life of one gateway process: it serves until a signal, then drains."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable
from typing import NamedTuple

from gateway.base.tasks import in_background, on_hangup, race, signals
from gateway.server.app import Gateway
from gateway.server.runner import serving
from gateway.server.tls import Certificate

log = logging.getLogger(__name__)


class Frontend(NamedTuple):
    """How the gateway meets its clients."""

    listener: socket.socket
    certificate: Certificate | None
    drain_s: float
    advertised_host: str | None

    @property
    def scheme(self) -> str:
        return "https" if self.certificate else "http"


async def run_process(
    gateway: Gateway, frontend: Frontend, on_ready: Callable[[], object], *more: socket.socket
) -> None:
    received = signals()

    async def announce() -> None:
        gc.freeze()  # Otherwise each full collection walks every imported module while calls wait.
        while not gateway.ready:
            await asyncio.sleep(0.1)
        on_ready()

    async with (
        serving(gateway, [frontend.listener, *more], frontend.certificate),
        in_background(on_hangup(gateway.reload), announce()),
    ):
        if await received.get() == signal.SIGTERM:
            log.info("draining: calls have %g s to finish", frontend.drain_s)
            await race(gateway.drain(frontend.drain_s), received.get())
