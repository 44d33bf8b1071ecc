from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gateway.cli.terminal import check_output, plain, print_table
from gateway.client.compare.alignment import marked_words
from gateway.client.compare.comparison import Comparison, in_ms, parse_thresholds, tool_lines
from gateway.client.compare.page import render_page
from gateway.client.compare.run import read_runs
from gateway.client.loadtest.transcript import Turn
from gateway.client.turn_taking.scores import describe

# Beyond this many turns, a terminal is shown only those that changed.
MOST_TURNS = 200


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
    comparison = Comparison(*read_runs(before, after), parse_thresholds(threshold or ()))
    if html:
        html.write_text(render_page(comparison), "utf-8", "replace")
    console, names = Console(highlight=False), [comparison.before.name, comparison.after.name]
    if comparison.clips:
        rows = [[pair.before.name, *map(describe, pair), ", ".join(pair.marks)] for pair in comparison.clips]
        print_table(console, ["Clip", *names, ""], rows, "left")
        print_table(console, ["Turn-taking", *names], comparison.score_rows)
    else:
        console.print(_turns(comparison, names))
        print_table(console, ["First audio", "p50", "p95", "n"], comparison.latency_rows)
    console.print("", *(Text(plain(line)) for line in comparison.findings), sep="\n", soft_wrap=True)
    raise typer.Exit(bool(comparison.broken))


def _turns(comparison: Comparison, names: list[str]) -> Table:
    table = Table(*(Column(Text(plain(head)), overflow="fold") for head in ("Said", *names)), show_lines=True)
    pairs = comparison.pairs
    if len(pairs) > MOST_TURNS:
        pairs = [pair for pair in pairs if pair.marks][:MOST_TURNS]
        table.caption = f"These are the first {len(pairs)} turns that changed. --html shows all."
    for pair in pairs:
        said = Text(plain(pair.before.said or pair.after.said))
        said.append("".join(f"\n* {mark}" for mark in pair.marks), "bold yellow")
        said.append(f"\n{plain(pair.source)}, turn {pair.number}", "dim")
        table.add_row(said, _cell(pair.before, pair.after), _cell(pair.after, pair.before))
    return table


def _cell(turn: Turn, other: Turn) -> Text:
    cell = Text("".join(f"{plain(line)}\n" for line in tool_lines(turn)))
    for text, differs in list(marked_words(turn.answer, other.answer)) or [("(no answer)", False)]:
        cell.append(plain(text), "reverse" if differs else None)
    return cell.append(f"\nfirst audio: {in_ms(turn.first_audio_ms)}", "dim")
