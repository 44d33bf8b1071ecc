import asyncio
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer
import uvloop
from rich.console import Console
from rich.text import Text

from gateway.base.errors import UserError
from gateway.base.settings import DialectName
from gateway.base.tasks import race, signals
from gateway.base.worker_spec import shown
from gateway.cli.terminal import API_KEY, MODEL, TRANSPORT, URL, WORD_MODEL, check_output, plain, print_table
from gateway.client.dialects import CLIENT_DIALECTS
from gateway.client.loadtest import report as reports
from gateway.client.loadtest.capacity import MAX_SESSIONS, find_capacity
from gateway.client.loadtest.load import Plan, run_load
from gateway.client.loadtest.page import render_page
from gateway.client.loadtest.report import Report
from gateway.client.loadtest.tally import Tally
from gateway.client.loadtest.track import Track
from gateway.client.transport import endpoint, with_model
from gateway.client.turn_taking.clips import Source, find_sources
from gateway.client.turn_taking.results import Results
from gateway.client.turn_taking.scores import describe, summary
from gateway.models.word_timer import DEFAULT_MODEL
from gateway.protocols.inline import read_reference


def replay(
    files: Annotated[
        list[Path],
        typer.Argument(help="Recordings, media files, or folders of clips to score. All are played."),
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
    model: Annotated[str | None, MODEL] = None,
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
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep each clip's audio and timed words here.")
    ] = None,
    word_model: Annotated[str, WORD_MODEL] = DEFAULT_MODEL,
) -> None:
    """Load a server with many calls, or score its turn-taking on clips."""
    if transport == "webrtc" and (dialect != "openai" or speed != 1):
        raise UserError("WebRTC runs in real time in the openai dialect; leave out --speed and --dialect")
    if instructions is not None and dialect not in ("openai", "openai-beta"):
        raise UserError("--instructions needs the dialect openai or openai-beta")
    for file in (json, html):
        check_output(file, *files)
        if file and file.is_file() and file.suffix in {each.suffix for each in files}:
            raise UserError(f"{file} looks like one more input; --json and --html each take a file to write")
    sources = find_sources(files)
    clips = [source for source in sources if source.task]
    if clips and (speed != 1 or duration or capacity):
        raise UserError(
            "clips are scored whole and in real time; leave out --speed, --duration and --find-capacity"
        )
    if out and not clips:
        raise UserError("--out is for a folder of clips")
    if out and any(folder.resolve() in out.resolve().parents for folder in files):
        raise UserError(
            f"--out {out} is inside the clips' folder, where the next run would take it for more clips"
        )
    asked = reports.parse_thresholds(threshold or ())
    defaults = reports.ALWAYS | (reports.FOR_CAPACITY if capacity else {})
    client_dialect = CLIENT_DIALECTS[dialect](read_reference(reference_audio))
    with ExitStack() as stack:
        results = None
        if clips:
            results = Results(
                out or Path(stack.enter_context(tempfile.TemporaryDirectory())), clips, word_model
            )
        outputs = results.outputs if results else {}

        def track(source: Source) -> Track:
            shortest_s = outputs[source.name][1] if source.task else 0
            return Track(
                source.path,
                client_dialect,
                transport == "webrtc",
                duration,
                instructions,
                source.name,
                shortest_s,
            )

        plan = Plan(
            url=with_model(url, model),
            api_key=api_key,
            dialect=client_dialect,
            webrtc=transport == "webrtc",
            tracks=list(map(track, sources)),
            ramp_s=ramp,
            duration_s=duration,
            speed=speed,
            jitter_s=jitter / 1000,
            outputs=outputs,
        )
        report, tally = uvloop.run(_run(plan, sessions, capacity, defaults, asked))
        if results:
            with Console(stderr=True).status("Timing the model's words"):
                report["clips"] = list(results.scores())
            for clip in report["clips"] if out and json else ():
                clip.folder = os.path.relpath(results.folder / clip.name, json and json.parent)
        text = msgspec.json.format(msgspec.json.encode(report)).decode()
        if json:
            typer.echo(text) if str(json) == "-" else json.write_text(text + "\n", "utf-8")
        if html:
            names, target = ", ".join(file.name for file in files), shown(endpoint(url, "ws", ""))
            title = f"{names} into {f'{model} at ' * bool(model)}{target}, {dialect} over {transport}"
            html.write_text(
                render_page(report, tally, title, results.folder if results else None), "utf-8", "replace"
            )
    # After the files, so that a closed pipe does not cost the run.
    _print(report, Console(stderr=str(json) == "-", markup=False, highlight=False))
    raise typer.Exit(130 if report["stopped_early"] else bool(report["broken"]))


async def _run(
    plan: Plan, sessions: int, capacity: bool, defaults: dict[str, float], asked: dict[str, float]
) -> tuple[Report, Tally]:
    progress, tallies, stop = Console(stderr=True, markup=False, highlight=False), {}, signals()

    async def run(count: int) -> Report:
        tally = tallies[count] = Tally(count if capacity else max(count, len(plan.tracks)))
        await race(run_load(plan, count, tally), _show_progress(progress, tally), stop.get())
        was_stopped = tally.abandoned > 0 or tally.started < tally.planned
        report = reports.make_report(tally, count, defaults, asked, was_stopped)
        if capacity:
            progress.print(f"At {count}: {plain(reports.findings(report)[0])}")
        return report

    report = await find_capacity(run, sessions) if capacity else await run(sessions)
    return report, tallies[report["sessions"]]


async def _show_progress(console: Console, tally: Tally) -> None:
    with console.status("", refresh_per_second=2) as status:
        while True:
            latest = tally.timings["round_trip"][-1:]
            status.update(
                f"{time.monotonic() - tally.started_at:.0f} s: {tally.live} live, "
                f"{tally.completed} of {tally.planned} done, "
                f"{tally.counts['units']} units, {tally.counts['late_units']} late, "
                f"{tally.errors.total()} errors" + "".join(f", last round trip {ms:.0f} ms" for ms in latest)
            )
            await asyncio.sleep(0.5)


def _print(report: Report, console: Console) -> None:
    for line in reports.findings(report):
        console.print(Text(plain(line)), soft_wrap=True)
    if clips := report.get("clips"):
        rows = [[clip.name, clip.task, describe(clip)] for clip in clips]
        print_table(console, ["Clip", "Task", "The model"], rows, "left")
        print_table(console, ["Turn-taking", ""], summary(clips).items())
    elif report["latency_ms"]["connect"]:
        print_table(console, ["Milliseconds", "p50", "p95", "p99", "n"], reports.latency_rows(report))
        print_table(console, ["Count", ""], reports.count_rows(report))
