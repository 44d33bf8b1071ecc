from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gateway.cli.terminal import check_output, plain
from gateway.client.compare.comparison import Comparison, Run, in_ms, parse_thresholds, tool_lines
from gateway.client.compare.page import render_page
from gateway.client.loadtest.transcript import Turn


def compare(
    before: Annotated[Path, typer.Argument(help="A report of replay --json, or a recording.")],
    after: Annotated[Path, typer.Argument(help="Another of the same calls.")],
    threshold: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=MOST", help="Fail above this, such as changed_answers=0. Repeatable."),
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as a page.")] = None,
) -> None:
    """Put two runs of the same calls side by side."""
    check_output(html, before, after)
    comparison = Comparison(Run(before), Run(after), parse_thresholds(threshold or ()))
    heads = (Column(Text(plain(head)), overflow="fold") for head in ("Said", before.name, after.name))
    turns, times = Table(*heads, show_lines=True), Table("First audio", "p50", "p95", "n", box=None)
    for pair in comparison.pairs:
        said = Text(plain(pair.before.said or pair.after.said))
        marks = "".join(f"\n* {mark}" for mark in pair.marks)
        turns.add_row(said.append(marks, "bold yellow"), _cell(pair.before), _cell(pair.after))
    for row in comparison.latency_rows:
        times.add_row(*(Text(plain(cell)) for cell in row))
    Console(highlight=False).print(turns, times, "", Text("\n".join(comparison.findings)), sep="\n")
    if html:
        html.write_text(render_page(comparison), "utf-8", "replace")
    raise typer.Exit(bool(comparison.broken))


def _cell(turn: Turn) -> Text:
    lines = [*tool_lines(turn), turn.answer.strip() or "(no answer)"]
    return Text("\n".join(map(plain, lines))).append(f"\nfirst audio: {in_ms(turn.first_audio_ms)}", "dim")
