"""The line that opens a report: whether the server held, what broke first, and where the time went."""

from typing import Any

import numpy as np

from gateway.client.loadtest.tally import Tally

_PLACES = {
    "gateway": "the gateway and the network",
    "queue": "the queue for the worker",
    "worker": "the worker",
}
_FAULTS = {
    "late_units": "the server did not keep up: {late_units} of {units} units were late",
    "shed_frames": "the server did not keep up: it shed {shed_frames} frames",
    "sessions_failed": "{sessions_failed} of {sessions} sessions failed",
    "sessions_queued": "{sessions_queued} of {sessions} sessions had to wait for a slot",
}


def verdict(report: dict[str, Any], tally: Tally, broken: dict[str, str]) -> str:
    """`broken` has a sentence for each threshold, by its name."""
    if report["fell_behind"]:
        outcome = "Not held" if broken else "No verdict"
        advice = "Give it a core of its own, or fewer sessions."
        lag = f"it woke {report['own_lag_ms']['p99']:.0f} ms late (p99)"
        return f"{outcome}: the time went to the load test itself, as {lag}. {advice}"
    if broken:
        first = min(broken, key=lambda name: tally.first_seen_s.get(name, np.inf))
        fault = _FAULTS[first].format(**report) if first in _FAULTS and report[first] else broken[first]
        since = (
            f", from {tally.first_seen_s[first]:.0f} s into the run" if first in tally.first_seen_s else ""
        )
        return f"Not held: {fault}{since}.{_where(tally)}"
    if report["stopped_early"]:
        return "No verdict: the run was stopped early."
    if report["late_units"] is None:
        return "Held, as far as can be known: this server does not say whether it keeps up."
    held = "Held: {sessions} sessions, with {late_units} of {units} units late.".format(**report)
    return held + _where(tally)


def _where(tally: Tally) -> str:
    spent = {stage: sum(tally.timings[stage][1::2]) for stage in _PLACES}
    if not tally.timings["worker"] or not (total := sum(spent.values())):
        return ""
    most = max(spent, key=spent.__getitem__)
    return f" Of a unit's round trip, {spent[most] / total:.0%} went to {_PLACES[most]}."
