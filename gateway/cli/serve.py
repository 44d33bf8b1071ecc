import asyncio
import dataclasses
import logging
import os
import signal
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import typer
import uvloop

from gateway.app import Gateway
from gateway.cli import terminal as shared
from gateway.cli.terminal import setting
from gateway.errors import UserError
from gateway.logs import LogFormat, start_logging
from gateway.network import is_loopback, listen, url_of
from gateway.server import serving
from gateway.settings import DialectName, Settings
from gateway.tasks import beside, race, signals
from gateway.tls import Certificate, choose_certificate

log = logging.getLogger(__name__)

Texts = list[str] | None


def serve(
    context: typer.Context,
    host: Annotated[str, setting("--host", "Address to listen on.")] = Settings.host,
    port: Annotated[int, setting("--port", "Port; 0 picks a free one.", min=0, max=65535)] = 8000,
    workers: Annotated[
        Texts, setting("--worker", "cascade, echo, module:Class or a URL. Repeatable. [default: cascade]")
    ] = None,
    worker_secret: Annotated[str | None, shared.WORKER_SECRET] = None,
    device: Annotated[str | None, shared.DEVICE] = None,
    llm_url: Annotated[str | None, shared.LLM_URL] = None,
    llm_model: Annotated[str | None, shared.LLM_MODEL] = None,
    reference_audio: Annotated[
        Path | None, setting("--reference-audio", "The voice for model servers, if a client brings none.")
    ] = None,
    stack_frames: Annotated[int, shared.STACK_FRAMES] = Settings.stack_frames,
    image_budget: Annotated[int | None, shared.IMAGE_BUDGET] = None,
    vad_model: Annotated[Path | None, setting("--vad-model", "Silero's ONNX file.")] = None,
    default_dialect: Annotated[
        DialectName, setting("--default-dialect", "What a bare /v1/realtime speaks.")
    ] = Settings.default_dialect,
    api_keys: Annotated[Texts, setting("--api-key", "A key that clients must give. Repeatable.")] = None,
    calls_per_key: Annotated[int | None, setting("--calls-per-key", "Calls at once.", min=1)] = None,
    allowed_origins: Annotated[
        Texts, setting("--allow-origin", "Another site whose pages may call, or *. Repeatable.")
    ] = None,
    allow_anyone: Annotated[bool, shared.ALLOW_ANYONE] = False,
    tls_cert: Annotated[Path | None, setting("--tls-cert", "A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, setting("--tls-key", "Its key, if in a file of its own.")] = None,
    self_signed: Annotated[bool, setting("--self-signed", "Serve TLS with a made-up certificate.")] = False,
    ice_port_range: Annotated[str | None, setting("--ice-port-range", "UDP ports, as FIRST-LAST.")] = None,
    ice_public_ip: Annotated[str | None, setting("--ice-public-ip", "The address outside the NAT.")] = None,
    ice_servers: Annotated[
        Texts, setting("--ice-server", "stun:HOST:PORT or turn:USER:PASSWORD@HOST:PORT. Repeatable.")
    ] = None,
    max_waiting: Annotated[int, setting("--max-waiting", "Callers in line.", min=0)] = Settings.max_waiting,
    max_wait_s: Annotated[float, setting("--max-wait", "Seconds in line.", min=0)] = Settings.max_wait_s,
    idle_timeout_s: Annotated[
        float, setting("--idle-timeout", "Seconds that a client may send nothing.", min=1)
    ] = Settings.idle_timeout_s,
    max_duration_s: Annotated[float | None, setting("--max-duration", "Seconds in a call.", min=1)] = None,
    worker_timeout_s: Annotated[
        float, setting("--worker-timeout", "Seconds that a worker may take over a unit.", min=0.1)
    ] = Settings.worker_timeout_s,
    drain_s: Annotated[float, shared.DRAIN_TIMEOUT] = 60,
    log_format: Annotated[LogFormat, shared.LOG_FORMAT] = "text",
) -> None:
    """Run the gateway."""
    start_logging(log_format)
    if not (api_keys or allow_anyone or is_loopback(host)):
        raise UserError(f"anyone who can reach {host} could use your models: add --api-key or --allow-anyone")
    if "" in (api_keys or ()):
        raise UserError("--api-key is empty")
    os.environ.update(DUPLEX_DEVICE=device or "", DUPLEX_LOG_FORMAT=log_format)  # For child workers.
    given = {field.name: context.params.get(field.name) for field in dataclasses.fields(Settings)}
    given["workers"] = _with_brain(workers or Settings.workers, llm_url, llm_model)
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    with listen(host, port) as listener, tempfile.TemporaryDirectory(prefix="duplex-") as folder:
        certificate = choose_certificate(tls_cert, tls_key, Path(folder) if self_signed else None, host)
        uvloop.run(_serve(settings, listener, certificate, drain_s))


def _with_brain(workers: Sequence[str], llm_url: str | None, llm_model: str | None) -> list[str]:
    if not llm_url:
        return list(workers)
    if not any(text.partition("?")[0] == "cascade" for text in workers):
        raise UserError("--llm-url belongs to the cascade; for a whole model use --worker chat+http://...")
    options = urlencode({"llm_url": llm_url} | ({"llm_model": llm_model} if llm_model else {}))
    return [
        f"{text}{'&' if '?' in text else '?'}{options}" if text.partition("?")[0] == "cascade" else text
        for text in workers
    ]


async def _serve(
    settings: Settings, listener: socket.socket, certificate: Certificate | None, drain_s: float
) -> None:
    gateway, received = Gateway(settings), signals()
    url = url_of("https" if certificate else "http", listener)

    async def announce() -> None:
        log.info("listening on %s; waiting for a model", url)
        while not gateway.ready:
            await asyncio.sleep(0.1)
        log.info("ready: %s", url)

    async with serving(gateway, [listener], certificate), beside(announce()):
        if await received.get() == signal.SIGTERM:
            log.info("draining: calls have %g s to finish", drain_s)
            await race(gateway.drain(drain_s), received.get())
