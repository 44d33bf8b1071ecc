import asyncio
import time
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlencode

import msgspec
import typer
import uvloop
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gateway.base.errors import UserError
from gateway.base.settings import DialectName
from gateway.base.tasks import race, signals
from gateway.base.worker_spec import shown
from gateway.cli.terminal import API_KEY, TRANSPORT, URL, check_output, plain
from gateway.client.dialects import CLIENT_DIALECTS
from gateway.client.loadtest import report as reports
from gateway.client.loadtest.capacity import MAX_SESSIONS, find_capacity
from gateway.client.loadtest.load import Plan, run_load
from gateway.client.loadtest.page import render_page
from gateway.client.loadtest.report import Report
from gateway.client.loadtest.tally import Tally
from gateway.client.loadtest.track import Track
from gateway.client.transport import endpoint
from gateway.protocols.inline import read_reference


def replay(
    files: Annotated[
        list[Path], typer.Argument(help="Recordings or media files; sessions take them in turn.")
    ],
    url: Annotated[str, URL] = "ws://127.0.0.1:8000",
    api_key: Annotated[str | None, API_KEY] = None,
    transport: Annotated[Literal["ws", "webrtc"], TRANSPORT] = "ws",
    dialect: Annotated[DialectName, typer.Option(help="What the server speaks.")] = "openai",
    reference_audio: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A voice, for servers that need one.")
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The model's instructions, in place of a recording's.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Which of the gateway's models.")] = None,
    sessions: Annotated[int, typer.Option(metavar="N", help="Calls at once.", min=1, max=MAX_SESSIONS)] = 1,
    ramp: Annotated[float, typer.Option(metavar="SECONDS", help="Seconds over which they start.", min=0)] = 1,
    duration: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Seconds of media in each call, looped. [default: the file's]", min=1
        ),
    ] = None,
    speed: Annotated[
        float, typer.Option(metavar="FACTOR", help="2 sends twice as fast.", min=0.1, max=1000)
    ] = 1,
    jitter: Annotated[
        float, typer.Option(metavar="MS", help="Delay each send by up to this many ms.", min=0)
    ] = 0,
    threshold: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=MOST", help="Fail above this, such as round_trip.p95=500. Repeatable."),
    ] = None,
    capacity: Annotated[
        bool, typer.Option("--find-capacity", help="Raise --sessions until a threshold breaks.")
    ] = False,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report to this file; - is standard output.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as a page with plots.")] = None,
) -> None:
    """Load a server with many calls, and report the times."""
    if transport == "webrtc" and (dialect != "openai" or speed != 1):
        raise UserError("WebRTC runs in real time in the openai dialect; leave out --speed and --dialect")
    if instructions is not None and dialect not in ("openai", "openai-beta"):
        raise UserError("--instructions needs the dialect openai or openai-beta")
    for out in (json, html):
        check_output(out, *files)
        if out and out.is_file() and out.suffix in {file.suffix for file in files}:
            raise UserError(f"{out} looks like one more input; --json and --html each take a file to write")
    asked = reports.parse_thresholds(threshold or ())
    defaults = reports.ALWAYS | (reports.FOR_CAPACITY if capacity else {})
    client_dialect = CLIENT_DIALECTS[dialect](read_reference(reference_audio))
    plan = Plan(
        url=f"{url}{'&' if '?' in url else '?'}{urlencode({'model': model})}" if model else url,
        api_key=api_key,
        dialect=client_dialect,
        webrtc=transport == "webrtc",
        tracks=[Track(file, client_dialect, transport == "webrtc", duration, instructions) for file in files],
        ramp_s=ramp,
        duration_s=duration,
        speed=speed,
        jitter_s=jitter / 1000,
    )
    progress, tallies = Console(stderr=True, markup=False, highlight=False), {}

    async def search() -> Report:
        stop = signals()

        async def run(count: int) -> Report:
            tally = tallies[count] = Tally()
            await race(run_load(plan, count, tally), _show_progress(progress, tally, count), stop.get())
            report = reports.make_report(
                tally, count, defaults, asked, tally.abandoned > 0 or tally.started < count
            )
            if capacity:
                progress.print(f"At {count}: {plain(reports.findings(report)[0])}")
            return report

        return await find_capacity(run, sessions) if capacity else await run(sessions)

    report = uvloop.run(search())
    text = msgspec.json.format(msgspec.json.encode(report)).decode()
    if json:
        typer.echo(text) if str(json) == "-" else json.write_text(text + "\n", "utf-8")
    if html:
        names, target = ", ".join(file.name for file in files), shown(endpoint(url, "ws", ""))
        title = f"{names} into {target}, {dialect} over {transport}"
        html.write_text(render_page(report, tallies[report["sessions"]], title), "utf-8", "replace")
    # After the files, so that a closed pipe does not cost the run.
    _print(report, Console(stderr=str(json) == "-", markup=False, highlight=False))
    raise typer.Exit(130 if report["stopped_early"] else bool(report["broken"]))


async def _show_progress(console: Console, tally: Tally, sessions: int) -> None:
    with console.status("", refresh_per_second=2) as status:
        while True:
            latest = tally.timings["round_trip"][-1:]
            status.update(
                f"{time.monotonic() - tally.started_at:.0f} s: {tally.live} live, "
                f"{tally.completed} of {sessions} done, "
                f"{tally.counts['units']} units, {tally.counts['late_units']} late, "
                f"{tally.errors.total()} errors" + "".join(f", last round trip {ms:.0f} ms" for ms in latest)
            )
            await asyncio.sleep(0.5)


def _print(report: Report, console: Console) -> None:
    for line in reports.findings(report):
        console.print(Text(plain(line)), soft_wrap=True)
    for heads, rows in (
        (["Milliseconds", "p50", "p95", "p99", "n"], reports.latency_rows(report)),
        (["Count", ""], reports.count_rows(report)),
    ):
        table = Table(heads[0], *(Column(head, justify="right") for head in heads[1:]), box=None)
        for row in rows:
            table.add_row(*(Text(plain(cell)) for cell in row))
        if report["latency_ms"]["connect"]:
            console.print("", table)
