"""A load test's report as an HTML page."""

import math
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np

from gateway.client.html import Series, document, findings_box, plot, spread, table
from gateway.client.loadtest.report import Report, count_rows, findings, latency_rows
from gateway.client.loadtest.tally import STAGES, Tally
from gateway.client.turn_taking import lanes
from gateway.client.turn_taking.scores import summary

MOST_POINTS = 120
WORDS = {
    "Unit": "One second of a call's audio and images, as the model gets it.",
    "Late unit": "One whose answer came more than a second after its last audio was sent.",
    "Underrun": "A gap in a reply that a player with a 200 ms buffer would have had.",
    "Shed frame": "A camera frame that the gateway left out because the model was behind.",
    "p50, p95, p99": "The time within which 50, 95 and 99 of every 100 were done.",
}


def render_page(report: Report, tally: Tally, title: str, results: Path | None = None) -> str:
    """`results` is the folder that has the audio of the clips."""
    plots = [
        plot("Unit round trip", _over_time(tally, "round_trip", (50, 95, 100)), "seconds into the run"),
        plot(
            "Its parts, p95",
            {s: _over_time(tally, s, (95,)).get("p95", []) for s in ("gateway", "queue", "worker")},
            "seconds into the run",
        ),
        *(
            plot(STAGES[stage], {"": spread(tally.timings[stage][1::2])}, "percentile")
            for stage in ("first_audio", "interrupt", "connect", "waiting")
        ),
        plot("The load test's own lag", _over_time(tally, "own_lag", (50, 100)), "seconds into the run"),
    ]
    if search := report.get("capacity"):
        timed = sorted(
            (s["sessions"], s["latency_ms"]["round_trip"]["p95"])
            for s in search["steps"]
            if s["latency_ms"]["round_trip"]
        )
        plots.insert(0, plot("Round trip by load", {"p95": timed}, "sessions"))
    is_bad = bool(report["broken"] or report["fell_behind"] or report["sessions_queued"])
    words = "".join(f"<dt>{word}</dt><dd>{meaning}</dd>" for word, meaning in WORDS.items())
    body = f"""<p>{escape(title)}</p>{findings_box(findings(report), is_bad)}{_clips(report, results)}
<div class="grid">
{table(["Milliseconds", "p50", "p95", "p99", "n"], latency_rows(report))}
{table(["Count", ""], count_rows(report))}
{"".join(plots)}
</div><h2>Terms</h2><dl>{words}</dl>"""
    if clips := report.get("clips"):
        return document(f"Turn-taking on {len(clips)} clip{'s' * (len(clips) > 1)}", body, lanes.STYLE)
    return document(f"Load test: {report['sessions']} sessions for {report['duration_s']:.0f} s", body)


def _clips(report: Report, results: Path | None) -> str:
    if not (clips := report.get("clips")):
        return ""
    drawn = "".join(
        lanes.heading(clip) + lanes.lanes(clip, results and results / clip.name) for clip in clips
    )
    scores = table(["Turn-taking", ""], [list(row) for row in summary(clips).items()])
    return f'{scores}<h2>Clip by clip</h2>{lanes.LEGEND}<div class="clips">{drawn}</div><h2>The server</h2>'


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
