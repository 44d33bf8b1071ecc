"""The parts of a report that is one HTML page and needs nothing else."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

Series = dict[str, list[tuple[float, float]]]

WIDTH, HEIGHT, LEFT, BOTTOM, EDGE = 460, 220, 48, 38, 12
COLOURS = ("#2f6fed", "#e0731f", "#1f9d6b")
STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin: 0; }
.findings { border-left: 4px solid #1f9d6b; background: #8881; padding: .6rem 1rem; list-style: none; }
.findings.bad { border-color: #d64545; }
.grid { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(22rem, 100%), 1fr));
  gap: 2rem; align-items: start; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .5rem; text-align: right; border-bottom: 1px solid #8883; }
th { min-width: 5.5em; } td { white-space: nowrap; }
th:first-child, td:first-child { text-align: left; white-space: normal; }
@media (max-width: 480px) { table { font-size: 13px; } th, td { padding: .3rem .25rem; } }
.grid > * { min-width: 0; } dt { font-weight: 600; } dd { margin: 0 0 .6rem; }
figure { margin: 0; } figcaption span { margin-left: .8rem; display: inline-block; }
svg text { fill: currentColor; font-size: 14px; } svg line { stroke: #8884; }
polyline { fill: none; stroke-width: 2; stroke-linecap: round; }
"""


def document(title: str, body: str, style: str = "") -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title)}</title><style>{STYLE}{style}</style>
<h1>{escape(title)}</h1>{body}</html>
"""


def findings_box(lines: Sequence[str], is_bad: bool) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f'<ul class="findings{" bad" * is_bad}">{items}</ul>'


def spread(times: Sequence[float]) -> list[tuple[float, float]]:
    return [(share, float(np.percentile(times, share))) for share in range(101)] if any(times) else []


def table(heads: list[str], rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', heads)}{''.join(line('td', row) for row in rows)}</table>"


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(max(most, 1) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= most)
    return [step * number for number in range(max(1, math.ceil(most / step)) + 1)]


def plot(title: str, series: Series, across: str) -> str:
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
        swatch = f'<b style="color:{colour}">&#9632;</b>'
        legend += f"<span>{swatch} {escape(name)}</span>" if name and line else ""
    return (
        f"<figure><figcaption><b>{escape(title)}</b>, ms{legend}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(shapes)}</svg></figure>"
    )
