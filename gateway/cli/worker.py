import json
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer
import uvloop

from gateway.base import progress
from gateway.base.errors import UserError
from gateway.base.logs import LogFormat, start_logging
from gateway.base.network import is_loopback, listen, reachable_url, url_of
from gateway.base.tasks import in_background, race, signals
from gateway.cli import terminal as shared
from gateway.pool.listing import stay_listed
from gateway.pool.store import Listing
from gateway.pool.valkey import ValkeyStore
from gateway.worker.loading import load_model
from gateway.worker.server import WorkerServer

log = logging.getLogger(__name__)


def worker(
    model: Annotated[
        str,
        typer.Option(metavar="MODEL", help="echo, cascade, companion, minicpm-o or package.module:Class."),
    ] = "cascade",
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="PORT", help="Port; 0 picks a free one.", min=0, max=65535)
    ] = 9000,
    slots: Annotated[
        int | None, typer.Option(metavar="N", help="Calls at once. [default: the model's]", min=1)
    ] = None,
    device: Annotated[str | None, shared.DEVICE] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For the model's constructor. Repeatable.")
    ] = None,
    llm_url: Annotated[str | None, typer.Option(metavar="URL", help=shared.LLM_URL.help)] = None,
    llm_model: Annotated[str | None, typer.Option(metavar="NAME", help=shared.LLM_MODEL.help)] = None,
    stt_url: Annotated[str | None, typer.Option(metavar="URL", help=shared.STT_URL.help)] = None,
    stt_model: Annotated[str | None, typer.Option(metavar="NAME", help=shared.STT_MODEL.help)] = None,
    tts_url: Annotated[str | None, typer.Option(metavar="URL", help=shared.TTS_URL.help)] = None,
    tts_model: Annotated[str | None, typer.Option(metavar="NAME", help=shared.TTS_MODEL.help)] = None,
    secret: Annotated[str | None, shared.WORKER_SECRET] = None,
    allow_anyone: Annotated[bool, shared.ALLOW_ANYONE] = False,
    store: Annotated[str | None, shared.STORE] = None,
    advertised_host: Annotated[str | None, shared.ADVERTISE_HOST] = None,
    name: Annotated[
        str, typer.Option(metavar="NAME", help="With --store, the `model` by which clients choose it.")
    ] = "",
    drain_s: Annotated[float, shared.DRAIN_TIMEOUT] = 60,
    log_format: Annotated[LogFormat, shared.LOG_FORMAT] = "text",
    child_socket: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve a model to gateways."""
    start_logging(log_format)
    if not (secret or allow_anyone or is_loopback(host)):
        raise UserError(f"anyone who can reach {host} could use it: add --worker-secret or --allow-anyone")
    if any("=" not in text for text in option or ()):
        raise UserError("--option takes NAME=VALUE")
    options = dict(text.split("=", 1) for text in option or ())
    options |= shared.cascade_servers(
        llm=(llm_url, llm_model), stt=(stt_url, stt_model), tts=(tts_url, tts_model)
    )
    if child_socket:
        options |= json.loads(sys.stdin.readline() or "{}")
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        progress.set_progress_file(child_socket)
        address: dict[str, object] = {"unix": True, "path": str(child_socket)}
        secret = store = None  # These variables are meant for its gateway.
    else:
        listener = listen(host, port)  # Before the model loads, so that a taken port is known at once.
        address = {"sock": listener}
    server = WorkerServer(load_model(model, options, device), slots, secret)

    async def run() -> None:
        received = signals()
        async with server.listen(**address):
            jobs = []
            if store:
                url = reachable_url("ws", listener, store, advertised_host) + (
                    f"#{quote(name)}" if name else ""
                )
                jobs.append(
                    stay_listed(
                        ValkeyStore(store),
                        Listing(url, name, server.capabilities.slots),
                        lambda: server.healthy,
                    )
                )
            if not child_socket:
                log.info("ready: %s", url_of("ws", listener))
            async with in_background(*jobs):
                stop = await received.get()
            if stop == signal.SIGTERM:
                log.info("draining: calls have %g s to finish", drain_s)
                await race(server.drain(drain_s), received.get())

    uvloop.run(run())


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)
