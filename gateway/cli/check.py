import asyncio
import platform
import textwrap
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote, urlsplit

import msgspec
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
    as_json: Annotated[
        bool, typer.Option("--json", help="Write all that it saw as JSON, with no secrets.")
    ] = False,
) -> None:
    """Hold a short call with a worker, and say whether it will do."""
    start_logging()
    servers = shared.cascade_servers(
        llm=(llm_url, llm_model), stt=(stt_url, stt_model), tts=(tts_url, tts_model)
    )
    (worker,), _ = shared.with_servers([worker], "off", servers)
    options = LinkOptions(worker_secret, read_reference(reference_audio))

    report: dict[str, object] = {
        "scheme": worker.partition("://")[0].partition("?")[0],
        "versions": _versions(),
    }

    async def findings() -> AsyncIterator[Finding]:
        async with aclosing(options), children([parse_spec(worker)]) as (spec,):
            endpoint = make_endpoint(spec.target, options)
            try:
                capabilities = await _once_loaded(endpoint)
            except LinkError as error:
                advice = "Check the URL, and that the server is running and has loaded its model."
                # A report is for sending to others, so it has no address.
                yield Finding(
                    "failed", f"{'The worker' if as_json else endpoint.name}: {error.cause}.", advice
                )
                return
            report["capabilities"] = capabilities
            if not as_json:
                typer.echo(shared.plain(f"{endpoint.name}: {endpoint.describe(capabilities)}"))
            async for finding in check_worker(endpoint, capabilities, spec.slots or capabilities.slots):
                yield finding

    async def run() -> list[Finding]:
        return [each if as_json else _show(each) async for each in findings()]

    found = uvloop.run(run())
    report |= {
        "passed": all(each.verdict != "failed" for each in found),
        "findings": [e._asdict() for e in found],
    }
    if as_json:
        text = msgspec.json.format(msgspec.json.encode(report, order="deterministic")).decode()
        urls = (worker, llm_url, stt_url, tts_url)
        for secret in filter(None, (worker_secret, *(urlsplit(url or "").password for url in urls))):
            text = text.replace(unquote(secret), "...")  # A server's error may quote it.
        typer.echo(text)
    raise typer.Exit(not report["passed"])


def _versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("duplex-gateway", "av", "httpx", "websockets")}
    return packages | {"python": platform.python_version(), "system": platform.platform()}


async def _once_loaded(endpoint: WorkerEndpoint) -> Capabilities:
    for _ in range(LOAD_TIMEOUT_S * 5 if endpoint.starts_late else 0):
        with suppress(LinkError):
            return await endpoint.probe()
        await asyncio.sleep(0.2)
    return await endpoint.probe()


def _show(finding: Finding) -> Finding:
    typer.echo(f"{_MARKS[finding.verdict]:8}{shared.plain(finding.text)}")
    if finding.advice:
        typer.echo(textwrap.indent(finding.advice, " " * 8))
    return finding
