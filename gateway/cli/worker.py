import logging
import os
import threading
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from gateway.cli.terminal import setting, signals
from gateway.errors import UserError
from gateway.logs import start_logging
from gateway.server import listen
from gateway.worker.loading import load_model
from gateway.worker.server import WorkerServer

log = logging.getLogger(__name__)


def worker(
    model: Annotated[str, typer.Option(help="echo, cascade, minicpm-o or package.module:Class.")] = "cascade",
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(help="Port to listen on; 0 picks a free one.", min=0, max=65535)
    ] = 9000,
    slots: Annotated[int | None, typer.Option(help="Calls at once. [default: the model's]", min=1)] = None,
    device: Annotated[
        str | None, setting("--device", "cpu, cuda, cuda:1 or mps. [default: the best here]")
    ] = None,
    option: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE for the model's constructor. Repeatable.")
    ] = None,
    child_socket: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve a model to gateways."""
    start_logging()
    if any("=" not in text for text in option or ()):
        raise UserError("--option takes NAME=VALUE")
    options = dict(text.split("=", 1) for text in option or ())
    if child_socket:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        address: dict[str, object] = {"unix": True, "path": str(child_socket)}
    else:
        listener = listen(host, port)  # Before the model loads, so that a taken port is known at once.
        address = {"sock": listener}
    server = WorkerServer(load_model(model, options, device), slots)

    async def run() -> None:
        received = signals()
        async with server.listen(**address):
            if not child_socket:
                log.info("ready: ws://%s:%d", host, listener.getsockname()[1])
            await received.get()

    uvloop.run(run())


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)
