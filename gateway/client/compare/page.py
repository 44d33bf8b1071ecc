"""A comparison as an HTML page."""

from html import escape

from gateway.client.compare.alignment import marked_words
from gateway.client.compare.comparison import Comparison, Pair, in_ms, tool_lines
from gateway.client.html import document, findings_box, plot, spread, table
from gateway.client.loadtest.transcript import Turn
from gateway.client.turn_taking import lanes

STYLE = """
section { margin: 1.5rem 0; } h3 { margin: 0 0 .5rem; font-size: 1rem; }
section .grid, .clips .grid { gap: .5rem; }
small { display: block; font-weight: 400; } code { display: block; } .side p { margin: .2rem 0; }
.side { padding: .5rem .8rem; border-radius: 8px; background: #8882; white-space: pre-wrap; }
mark { padding: 0 .3rem; border-radius: 4px; background: #f0a63c55; color: inherit; }
"""


def render_page(comparison: Comparison) -> str:
    runs = comparison.before, comparison.after
    spreads = {
        f"{letter}: {run.name}": spread(run.first_audio_ms) for letter, run in zip("AB", runs, strict=True)
    }
    body = findings_box(comparison.findings, bool(comparison.broken))
    if comparison.clips:
        body += table(["Turn-taking", runs[0].name, runs[1].name], comparison.score_rows)
        body += f'<h2>Clip by clip</h2>{lanes.LEGEND}<div class="clips">{_clips(comparison)}</div>'
    else:
        body += f"""<div class="grid">{table(["First audio", "p50", "p95", "n"], comparison.latency_rows)}
{plot("First audio", spreads, "percentile")}</div>
<h2>Turn by turn</h2>{"".join(_turn(pair, comparison) for pair in comparison.pairs)}"""
    return document(f"{runs[0].name} beside {runs[1].name}", body, STYLE + lanes.STYLE)


def _clips(comparison: Comparison) -> str:
    runs = comparison.before, comparison.after
    html: list[str] = []
    for pair in comparison.clips:
        sides = (
            lanes.lanes(clip, run.folder_of(clip), run.name) for run, clip in zip(runs, pair, strict=True)
        )
        html += lanes.heading(pair.before, _marks(pair.marks)), f'<div class="grid">{"".join(sides)}</div>'
    return "".join(html)


def _marks(marks: list[str]) -> str:
    return "".join(f" <mark>{mark}</mark>" for mark in marks)


def _turn(pair: Pair, comparison: Comparison) -> str:
    def side(name: str, turn: Turn, other: Turn) -> str:
        tools = "".join(f"<code>{escape(line)}</code>" for line in tool_lines(turn))
        heard = f"<small>Heard as: {escape(turn.said)}</small>" if turn.said != said else ""
        head = f"<small>{escape(name)}, first audio: {in_ms(turn.first_audio_ms)}</small>"
        words = marked_words(turn.answer, other.answer)
        answer = "".join(
            f"<mark>{escape(text)}</mark>" if differs else escape(text) for text, differs in words
        )
        answer = answer or "<i>No answer</i>"
        return f'<div class="side">{head}{heard}{tools}<p>{answer}</p></div>'

    said, marks = pair.before.said or pair.after.said, _marks(pair.marks)
    return (
        f"<section><h3><small>{escape(pair.source)}, turn {pair.number}{marks}</small>{escape(said)}</h3>"
        f'<div class="grid">{side(comparison.before.name, pair.before, pair.after)}'
        f"{side(comparison.after.name, pair.after, pair.before)}</div></section>"
    )
