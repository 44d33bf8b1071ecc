import asyncio
import logging
import signal
import socket
from pathlib import Path
from typing import Annotated

import uvloop

from gateway.app import Gateway
from gateway.cli.terminal import IMAGE_BUDGET, STACK_FRAMES, setting, signals
from gateway.logs import start_logging
from gateway.server import listen, serving
from gateway.settings import Settings
from gateway.tasks import beside, race

log = logging.getLogger(__name__)


def serve(
    host: Annotated[str, setting("--host", "Address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, setting("--port", "Port to listen on; 0 picks a free one.", min=0, max=65535)
    ] = 8000,
    workers: Annotated[
        list[str] | None,
        setting("--worker", "cascade, echo, module:Class or a URL. Repeatable. [default: cascade]"),
    ] = None,
    stack_frames: Annotated[int, STACK_FRAMES] = 5,
    image_budget: Annotated[int | None, IMAGE_BUDGET] = None,
    vad_model: Annotated[
        Path | None, setting("--vad-model", "Silero's ONNX file, for voice detection.")
    ] = None,
) -> None:
    """Run the gateway."""
    start_logging()
    settings = Settings(
        workers=workers or ["cascade"],
        stack_frames=stack_frames,
        image_budget=image_budget,
        vad_model=vad_model,
    )
    with listen(host, port) as listener:
        uvloop.run(_serve(settings, listener, f"http://{host}:{listener.getsockname()[1]}", 60))


async def _serve(settings: Settings, listener: socket.socket, url: str, drain_s: float) -> None:
    gateway, received = Gateway(settings), signals()

    async def announce() -> None:
        log.info("listening on %s; waiting for a model", url)
        while not gateway.ready:
            await asyncio.sleep(0.1)
        log.info("ready: %s", url)

    async with serving(gateway, listener), beside(announce()):
        if await received.get() == signal.SIGTERM:
            log.info("draining: calls have %g s to finish", drain_s)
            await race(gateway.drain(drain_s), received.get())
