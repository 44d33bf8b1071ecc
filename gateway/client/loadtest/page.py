"""A report as one HTML page that needs nothing else."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

from gateway.client.loadtest.report import Report, count_rows, findings, latency_rows
from gateway.client.loadtest.tally import STAGES, Tally

Series = dict[str, list[tuple[float, float]]]

WIDTH, HEIGHT, LEFT, BOTTOM, EDGE = 460, 220, 48, 38, 12
COLOURS = ("#2f6fed", "#e0731f", "#1f9d6b")
MOST_POINTS = 120
STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere; }
.findings { border-left: 4px solid #1f9d6b; background: #8881; padding: .6rem 1rem; list-style: none; }
.findings.bad { border-color: #d64545; }
.grid { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(22rem, 100%), 1fr));
  gap: 2rem; align-items: start; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .5rem; text-align: right; border-bottom: 1px solid #8883; }
th:first-child, td:first-child { text-align: left; }
figure { margin: 0; } figcaption span { margin-left: .8rem; white-space: nowrap; }
svg text { fill: currentColor; opacity: .7; font-size: 11px; } svg line { stroke: #8884; }
polyline { fill: none; stroke-width: 2; stroke-linecap: round; }
"""


def render_page(report: Report, tally: Tally, title: str) -> str:
    plots = [
        _plot("Unit round trip", _over_time(tally, "round_trip", (50, 95, 100)), "seconds into the run"),
        _plot(
            "Its parts, p95",
            {s: _over_time(tally, s, (95,)).get("p95", []) for s in ("gateway", "queue", "worker")},
            "seconds into the run",
        ),
        *(
            _plot(STAGES[stage], _spread(tally, stage), "percentile")
            for stage in ("first_audio", "interrupt", "connect", "waiting")
        ),
        _plot("The load test's own lag", _over_time(tally, "own_lag", (50, 100)), "seconds into the run"),
    ]
    if search := report.get("capacity"):
        timed = sorted(
            (s["sessions"], s["latency_ms"]["round_trip"]["p95"])
            for s in search["steps"]
            if s["latency_ms"]["round_trip"]
        )
        plots.insert(0, _plot("Round trip by load", {"p95": timed}, "sessions"))
    verdict = "bad" if report["broken"] or report["fell_behind"] else ""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Load test</title><style>{STYLE}</style>
<h1>Load test: {report["sessions"]} sessions for {report["duration_s"]:.0f} s</h1><p>{escape(title)}</p>
<ul class="findings {verdict}">{"".join(f"<li>{escape(line)}</li>" for line in findings(report))}</ul>
<div class="grid">
{_table(["Milliseconds", "p50", "p95", "p99", "n"], latency_rows(report))}
{_table(["Count", ""], count_rows(report))}
{"".join(plots)}
</div></html>
"""


def _table(heads: list[str], rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', heads)}{''.join(line('td', row) for row in rows)}</table>"


def _over_time(tally: Tally, stage: str, percentiles: Sequence[int]) -> Series:
    at, taken = np.array(tally.timings[stage]).reshape(-1, 2).T
    step_s = math.ceil(at.max(initial=1) / MOST_POINTS)
    buckets = at // step_s
    return {
        "most" if percentile == 100 else f"p{percentile}": [
            (bucket * step_s, float(np.percentile(taken[buckets == bucket], percentile)))
            for bucket in np.unique(buckets)
        ]
        for percentile in percentiles
    }


def _spread(tally: Tally, stage: str) -> Series:
    taken = np.array(tally.timings[stage][1::2])
    return {"": [(share, float(np.percentile(taken, share))) for share in range(101)]} if taken.any() else {}


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(max(most, 1) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= most)
    return [step * number for number in range(max(1, math.ceil(most / step)) + 1)]


def _plot(title: str, series: Series, across: str) -> str:
    points = [point for line in series.values() for point in line]
    if not points:
        return ""
    xs, ys = (_ticks(max(values)) for values in zip(*points, strict=True))

    def x(value: float) -> str:
        return f"{LEFT + (WIDTH - LEFT - EDGE) * value / xs[-1]:.1f}"

    def y(value: float) -> str:
        return f"{HEIGHT - BOTTOM - (HEIGHT - BOTTOM - EDGE) * value / ys[-1]:.1f}"

    shapes = [f'<text x="{x(xs[-1] / 2)}" y="{HEIGHT - 4}" text-anchor="middle">{across}</text>']
    shapes += [
        f'<text x="{x(tick)}" y="{HEIGHT - BOTTOM + 16}" text-anchor="middle">{tick:g}</text>' for tick in xs
    ]
    for tick in ys:
        shapes.append(f'<line x1="{LEFT}" x2="{WIDTH - EDGE}" y1="{y(tick)}" y2="{y(tick)}"/>')
        shapes.append(f'<text x="{LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>')
    legend = ""
    for (name, line), colour in zip(series.items(), COLOURS, strict=False):
        path = " ".join(f"{x(a)},{y(b)}" for a, b in line + line[-1:])  # A lone point still shows.
        shapes.append(f'<polyline points="{path}" stroke="{colour}"/>')
        legend += f'<span style="color:{colour}">&#9632; {name}</span>' if name and line else ""
    return (
        f"<figure><figcaption><b>{escape(title)}</b>, ms{legend}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(shapes)}</svg></figure>"
    )
