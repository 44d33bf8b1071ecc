"""A run's figures, and the thresholds that judge them."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from gateway.base.errors import UserError
from gateway.client.loadtest.tally import COUNTS, STAGES, Tally
from gateway.client.loadtest.verdict import describe_loss, verdict

Report = dict[str, Any]

PERCENTILES = ("p50", "p95", "p99")
# If one wake-up in a hundred is later than this, the figures measure the load test too.
OWN_LAG_MS = 50
# These hold unless a threshold of the same name replaces them, and pass when the figure is unknown.
ALWAYS = dict.fromkeys(
    (
        "sessions_failed",
        "failed_replies",
        "errors",
        "warnings",
        "unanswered_units",
        "shed_frames",
        "lost_samples",
        "repeated_samples",
        "unrecorded_tool_calls",
    ),
    0.0,
)
# What these warn of is judged by `late_units` and `shed_frames`.
JUDGED_ELSEWHERE = ("overload", "overload_over")
# By default this share of the units may be late, or one: a noisy machine does that to a healthy server.
STRAY_SHARE = 0.02
FOR_CAPACITY = {"sessions_queued": 0.0, "late_units": 0.0}
_NAMES = ("sessions_failed", "sessions_queued", "errors", "warnings", *list(COUNTS)[1:])


def parse_thresholds(texts: Sequence[str]) -> dict[str, float]:
    thresholds = {}
    for text in texts:
        name, _, most = text.partition("=")
        stage, _, percentile = name.partition(".")
        if (
            not (name in _NAMES or stage == "warnings" or (stage in STAGES and percentile in PERCENTILES))
            or not most.replace(".", "", 1).isdecimal()
        ):
            raise UserError(
                f"--threshold {text}: give NAME=MOST, where NAME is one of {', '.join(_NAMES)}, "
                f"a warning such as warnings.context_rollover, "
                f"or a time in ms such as round_trip.p95 (of {', '.join(STAGES)})"
            )
        thresholds[name] = float(most)
    return thresholds


def make_report(
    tally: Tally, sessions: int, defaults: dict[str, float], asked: dict[str, float], stopped: bool
) -> Report:
    own_lag = percentiles(tally, "own_lag")
    report = {
        "sessions": sessions,
        "sessions_planned": tally.planned,
        "sessions_completed": tally.completed,
        "sessions_failed": tally.started - tally.completed - tally.abandoned,
        "sessions_queued": tally.queued,
        "duration_s": round(time.monotonic() - tally.started_at, 1),
        "stopped_early": stopped,
        **{name: tally.counts.get(name) for name in COUNTS},
        "errors": dict(tally.errors),
        "first_errors": tally.first_errors,
        "warnings": dict(tally.warnings),
        "first_warnings": tally.first_warnings,
        "workers_lost": tally.workers_lost,
        "latency_ms": {stage: percentiles(tally, stage) for stage in STAGES},
        "own_lag_ms": own_lag,
        "fell_behind": bool(own_lag and own_lag["p99"] > OWN_LAG_MS),
    }
    broken = {}
    strays = max(1, int(STRAY_SHARE * tally.counts["units"]))
    for name, most in ({"late_units": float(strays)} | defaults | asked).items():
        figure = _figure(report, name, asked)
        if figure is None and name in asked:
            broken[name] = f"{name} is unknown"
        elif figure is not None and figure > most:
            broken[name] = f"{name} is {figure:.10g}, over {most:.10g}"
    return {
        "verdict": verdict(report, tally, broken),
        **report,
        "broken": list(broken.values()),
        "calls": [call for _, call in sorted(tally.calls.items())],
    }


def percentiles(tally: Tally, stage: str) -> dict[str, float] | None:
    taken = np.array(tally.timings[stage][1::2], float)
    if not len(taken):
        return None
    figures = np.percentile(taken, (50, 95, 99)).round(1).tolist()
    return dict(zip(PERCENTILES, figures, strict=True)) | {"count": len(taken)}


def _figure(report: Report, name: str, asked: dict[str, float]) -> float | None:
    stage, _, percentile = name.partition(".")
    if stage == "warnings":  # One that has a threshold of its own does not count towards the total.
        unnamed = (
            code for code in report[stage] if not (f"warnings.{code}" in asked or code in JUDGED_ELSEWHERE)
        )
        return float(sum(report[stage].get(code, 0) for code in ([percentile] if percentile else unnamed)))
    if percentile:
        return (report["latency_ms"][stage] or {}).get(percentile)
    figure: float | None = sum(report["errors"].values()) if name == "errors" else report[name]
    return figure


def latency_rows(report: Report) -> list[list[str]]:
    return [
        [
            label,
            *(f"{taken[name]:,.1f}" if taken else "unknown" for name in PERCENTILES),
            f"{taken['count']:,}" if taken else "",
        ]
        for stage, label in STAGES.items()
        for taken in [report["latency_ms"][stage]]
    ]


def count_rows(report: Report) -> list[list[str]]:
    rows = [["Sessions completed", f"{report['sessions_completed']} of {report['sessions_planned']}"]]
    rows += [
        [label, "unknown" if report[name] is None else f"{report[name]:,}"] for name, label in COUNTS.items()
    ]
    rows += [["Workers lost", str(len(report["workers_lost"]))]] * bool(report["workers_lost"])
    rows += [[f"Error {code}", f"{count:,}"] for code, count in report["errors"].items()]
    return rows + [[f"Warning {code}", f"{count:,}"] for code, count in report["warnings"].items()]


def findings(report: Report) -> list[str]:
    """What a reader must know, most important first."""
    lines = []
    if search := report.get("capacity"):
        lines.append(f"Capacity: {search['sessions']} sessions. {search['limit']}")
    lines += [report["verdict"], *(f"Threshold broken: {text}." for text in report["broken"])]
    lines += [f"{describe_loss(loss).capitalize()}." for loss in report["workers_lost"]]
    messages = report["first_errors"] | report["first_warnings"]
    return lines + [f"{code}: {message}" for code, message in messages.items() if message]
