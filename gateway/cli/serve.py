import dataclasses
import logging
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import uvloop

from gateway.base.errors import UserError
from gateway.base.logs import LogFormat, start_logging
from gateway.base.network import is_loopback, listen, reachable_url, url_of
from gateway.base.settings import DialectName, Settings
from gateway.cli import terminal as shared
from gateway.cli.terminal import setting
from gateway.processes.siblings import run_siblings
from gateway.processes.single import Frontend, run_process
from gateway.server.app import Gateway
from gateway.server.tls import choose_certificate

log = logging.getLogger(__name__)

Texts = list[str] | None


def serve(
    host: Annotated[str, setting("--host ADDRESS", "Address to listen on.")] = Settings.host,
    port: Annotated[int, setting("--port PORT", "Port; 0 picks a free one.", min=0, max=65535)] = 8000,
    workers: Annotated[
        Texts,
        setting("--worker WORKER", "cascade, echo, module:Class or a URL. Repeatable. [default: cascade]"),
    ] = None,
    workers_file: Annotated[
        Path | None, setting("--workers-file FILE", "Workers in TOML, which SIGHUP reads again.")
    ] = None,
    fill_workers: Annotated[
        bool,
        setting("--fill-workers", "Fill each worker before the next, so that the last can be turned off."),
    ] = False,
    companion: Annotated[
        str, setting("--companion WORKER", "What adds captions, memory and tools: auto, off or a URL.")
    ] = "auto",
    mcp: Annotated[
        Texts, setting("--mcp NAME=URL", "An MCP server whose tools calls get. Repeatable.")
    ] = None,
    worker_secret: Annotated[str | None, shared.WORKER_SECRET] = None,
    device: Annotated[str | None, shared.DEVICE] = None,
    llm_url: Annotated[str | None, shared.LLM_URL] = None,
    llm_model: Annotated[str | None, shared.LLM_MODEL] = None,
    stt_url: Annotated[str | None, shared.STT_URL] = None,
    stt_model: Annotated[str | None, shared.STT_MODEL] = None,
    tts_url: Annotated[str | None, shared.TTS_URL] = None,
    tts_model: Annotated[str | None, shared.TTS_MODEL] = None,
    reference_audio: Annotated[Path | None, shared.REFERENCE_AUDIO] = None,
    stack_frames: Annotated[int, shared.STACK_FRAMES] = Settings.stack_frames,
    image_budget: Annotated[int | None, shared.IMAGE_BUDGET] = None,
    vad_model: Annotated[Path | None, setting("--vad-model FILE", "Silero's ONNX file.")] = None,
    turn_model: Annotated[
        str, setting("--turn-model MODEL", "Smart Turn for semantic_vad: a hub name or an ONNX file.")
    ] = Settings.turn_model,
    default_dialect: Annotated[
        DialectName, setting("--default-dialect", "What a bare /v1/realtime speaks.")
    ] = Settings.default_dialect,
    api_keys: Annotated[Texts, setting("--api-key KEY", "A key that clients must give. Repeatable.")] = None,
    tenants: Annotated[
        Path | None, setting("--tenants FILE", "Keys, limits and webhooks by tenant, in TOML.")
    ] = None,
    webhook_queue: Annotated[
        Path | None, setting("--webhook-queue FILE", "Where webhooks wait for delivery, without --store.")
    ] = None,
    calls_per_key: Annotated[int | None, setting("--calls-per-key N", "Calls at once.", min=1)] = None,
    allowed_origins: Annotated[
        Texts, setting("--allow-origin ORIGIN", "Another site whose pages may call, or *. Repeatable.")
    ] = None,
    allow_anyone: Annotated[bool, shared.ALLOW_ANYONE] = False,
    tls_cert: Annotated[Path | None, setting("--tls-cert FILE", "A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, setting("--tls-key FILE", "Its key, if in a file of its own.")] = None,
    self_signed: Annotated[
        bool, setting("--self-signed", "Make up a certificate; --tls-cert keeps it.")
    ] = False,
    ice_port_range: Annotated[
        str | None, setting("--ice-port-range FIRST-LAST", "UDP ports for WebRTC.")
    ] = None,
    ice_public_ip: Annotated[
        str | None, setting("--ice-public-ip ADDRESS", "The address outside the NAT.")
    ] = None,
    ice_servers: Annotated[
        Texts, setting("--ice-server URL", "stun:HOST:PORT or turn:USER:PASSWORD@HOST:PORT. Repeatable.")
    ] = None,
    max_waiting: Annotated[
        int, setting("--max-waiting N", "Callers in the queue.", min=0)
    ] = Settings.max_waiting,
    max_wait_s: Annotated[
        float, setting("--max-wait SECONDS", "The longest wait in the queue.", min=0)
    ] = Settings.max_wait_s,
    idle_timeout_s: Annotated[
        float, setting("--idle-timeout SECONDS", "How long a client may send nothing.", min=1)
    ] = Settings.idle_timeout_s,
    max_duration_s: Annotated[
        float | None, setting("--max-duration SECONDS", "The longest call.", min=1)
    ] = None,
    worker_timeout_s: Annotated[
        float, setting("--worker-timeout SECONDS", "How long a worker may take over a unit.", min=0.1)
    ] = Settings.worker_timeout_s,
    tool_timeout_s: Annotated[
        float, setting("--tool-timeout SECONDS", "How long a tool call may go unanswered.", min=1)
    ] = Settings.tool_timeout_s,
    record: Annotated[
        Path | None, setting("--record FOLDER", "Write each call to a file in this folder.")
    ] = None,
    record_opt_in: Annotated[
        bool, setting("--record-opt-in", "Record only the calls whose tenant or client secret asks for it.")
    ] = False,
    record_max_days: Annotated[
        float | None,
        setting("--record-max-days DAYS", "Delete recordings that are older than this.", min=0.001),
    ] = None,
    record_max_mb: Annotated[
        int | None, setting("--record-max-mb MB", "Delete the oldest recordings beyond this size.", min=1)
    ] = None,
    processes: Annotated[
        int, setting("--processes N", "Gateway processes on this port.", min=1, max=256)
    ] = 1,
    store: Annotated[str | None, shared.STORE] = None,
    advertised_host: Annotated[str | None, shared.ADVERTISE_HOST] = None,
    drain_s: Annotated[float, shared.DRAIN_TIMEOUT] = 60,
    log_format: Annotated[LogFormat, shared.LOG_FORMAT] = "text",
) -> None:
    """Run the gateway."""
    start_logging(log_format)
    if not (api_keys or tenants or allow_anyone or is_loopback(host)):
        raise UserError(f"anyone who can reach {host} could use your models: add --api-key or --allow-anyone")
    if "" in (api_keys or ()):
        raise UserError("--api-key is empty")
    os.environ.update(DUPLEX_DEVICE=device or "", DUPLEX_LOG_FORMAT=log_format)  # For child workers.
    servers = shared.cascade_servers(
        llm=(llm_url, llm_model), stt=(stt_url, stt_model), tts=(tts_url, tts_model)
    )
    workers, companion = shared.with_servers(
        workers or ([] if store or workers_file else Settings.workers), companion, servers
    )
    with listen(host, port) as listener, tempfile.TemporaryDirectory(prefix="duplex-") as folder:
        certificate = choose_certificate(tls_cert, tls_key, Path(folder) if self_signed else None, host)
        frontend = Frontend(listener, certificate, drain_s, advertised_host)
        tls_cert = certificate.chain if certificate else None
        flags = locals()  # They have the names of their settings.
        given = {field.name: flags.get(field.name) for field in dataclasses.fields(Settings)}
        given["own_url"] = store and reachable_url(frontend.scheme, listener, store, advertised_host)
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
        url = url_of(frontend.scheme, listener)
        log.info("listening on %s; waiting for a model", url)
        announce = partial(log.info, "ready: %s", url)
        if processes == 1:
            uvloop.run(run_process(Gateway(settings), frontend, announce))
        else:
            uvloop.run(run_siblings(processes, settings, frontend, Path(folder), log_format, announce))
