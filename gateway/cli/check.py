import asyncio
import textwrap
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from duplex.contract import Capabilities
from gateway.base.logs import start_logging
from gateway.base.worker_spec import parse_spec
from gateway.cli import terminal as shared
from gateway.client.check.checks import Finding, check_worker
from gateway.links.base import Backend, LinkError, LinkOptions
from gateway.links.schemes import make_backend
from gateway.protocols.inline import read_reference
from gateway.worker.children import children

LOAD_TIMEOUT_S = 600
_MARKS = {"ok": "ok", "failed": "FAILED", "unknown": "unknown"}


def check(
    worker: Annotated[str, typer.Argument(metavar="SPEC", help="A worker, as `serve --worker` takes it.")],
    reference_audio: Annotated[Path | None, shared.REFERENCE_AUDIO] = None,
    worker_secret: Annotated[str | None, shared.WORKER_SECRET] = None,
    llm_url: Annotated[str | None, shared.LLM_URL] = None,
    llm_model: Annotated[str | None, shared.LLM_MODEL] = None,
    stt_url: Annotated[str | None, shared.STT_URL] = None,
    stt_model: Annotated[str | None, shared.STT_MODEL] = None,
    tts_url: Annotated[str | None, shared.TTS_URL] = None,
    tts_model: Annotated[str | None, shared.TTS_MODEL] = None,
) -> None:
    """Hold a short call with a worker, and say whether it will do."""
    start_logging()
    servers = shared.cascade_servers(
        llm=(llm_url, llm_model), stt=(stt_url, stt_model), tts=(tts_url, tts_model)
    )
    (worker,) = shared.with_servers([worker], servers)
    options = LinkOptions(worker_secret, read_reference(reference_audio))

    async def run() -> bool:
        async with aclosing(options), children([parse_spec(worker)]) as (spec,):
            backend = make_backend(spec.target, options)
            try:
                capabilities = await _once_loaded(backend)
            except LinkError as error:
                advice = "Check the URL, and that the server is running and has loaded its model."
                return _show(Finding("failed", f"{backend.name}: {error.cause}.", advice))
            typer.echo(shared.plain(f"{backend.name}: {backend.describe(capabilities)}"))
            findings = check_worker(backend, capabilities, spec.slots or capabilities.slots)
            return all([_show(finding) async for finding in findings])

    raise typer.Exit(not uvloop.run(run()))


async def _once_loaded(backend: Backend) -> Capabilities:
    for _ in range(LOAD_TIMEOUT_S * 5 if backend.starts_late else 0):
        with suppress(LinkError):
            return await backend.probe()
        await asyncio.sleep(0.2)
    return await backend.probe()


def _show(finding: Finding) -> bool:
    typer.echo(f"{_MARKS[finding.verdict]:8}{shared.plain(finding.text)}")
    if finding.advice:
        typer.echo(textwrap.indent(finding.advice, " " * 8))
    return finding.verdict != "failed"
