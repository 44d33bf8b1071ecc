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
from gateway.links.base import LinkError, LinkOptions, WorkerEndpoint
from gateway.links.schemes import make_endpoint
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
    (worker,), _ = shared.with_servers([worker], "off", servers)
    options = LinkOptions(worker_secret, read_reference(reference_audio))

    async def run() -> bool:
        async with aclosing(options), children([parse_spec(worker)]) as (spec,):
            endpoint = make_endpoint(spec.target, options)
            try:
                capabilities = await _once_loaded(endpoint)
            except LinkError as error:
                advice = "Check the URL, and that the server is running and has loaded its model."
                return _show(Finding("failed", f"{endpoint.name}: {error.cause}.", advice))
            typer.echo(shared.plain(f"{endpoint.name}: {endpoint.describe(capabilities)}"))
            findings = check_worker(endpoint, capabilities, spec.slots or capabilities.slots)
            return all([_show(finding) async for finding in findings])

    raise typer.Exit(not uvloop.run(run()))


async def _once_loaded(endpoint: WorkerEndpoint) -> Capabilities:
    for _ in range(LOAD_TIMEOUT_S * 5 if endpoint.starts_late else 0):
        with suppress(LinkError):
            return await endpoint.probe()
        await asyncio.sleep(0.2)
    return await endpoint.probe()


def _show(finding: Finding) -> bool:
    typer.echo(f"{_MARKS[finding.verdict]:8}{shared.plain(finding.text)}")
    if finding.advice:
        typer.echo(textwrap.indent(finding.advice, " " * 8))
    return finding.verdict != "failed"
