"""The line that opens a report: whether the server passed, what broke first, and where the time went."""

from typing import Any

import numpy as np

from gateway.client.loadtest.tally import STAGES, Tally

_CAUSES = {
    "waiting": "the queue for a slot",
    "reply": "the model's replies",
    "worker": "the worker",
    "queue": "the queue for the worker",
    "gateway": "the gateway and the network",
    "own_lag": "the load test itself",
}
_FAULTS = {
    "late_units": "the server did not keep up: {late_units} of {units} units were late",
    "shed_frames": "the server did not keep up: it shed {shed_frames} frames",
    "sessions_failed": "{sessions_failed} of {sessions_planned} sessions failed",
    "sessions_queued": "{sessions_queued} of {sessions_planned} sessions had to wait for a slot",
    "failed_replies": "{failed_replies} replies failed or were refused",
    "unanswered_units": "{unanswered_units} units were never answered",
}


def verdict(report: dict[str, Any], tally: Tally, broken: dict[str, str]) -> str:
    """`broken` has a sentence for each threshold, by its name."""
    if broken and report["workers_lost"]:  # Every other figure suffers from that, so none of them is blamed.
        return f"Failed: {describe_loss(report['workers_lost'][0])}."
    spent = _spent_ms(report, tally)
    most = max(spent, key=spent.__getitem__)
    is_known = spent[most] > 0 and (tally.timings["worker"] or most in ("waiting", "reply"))
    is_known = is_known and not report["workers_lost"]
    share = spent[most] / (sum(spent.values()) or 1)
    where = f" Of the time that callers waited, {share:.0%} went to {_CAUSES[most]}." if is_known else ""
    if report["fell_behind"]:
        advice = "Give it a core of its own, or fewer sessions."
        lag = f"woke {report['own_lag_ms']['p99']:.0f} ms late (p99). {advice}"
        if broken and (most == "own_lag" or not is_known) and broken.keys() & {"late_units", "shed_frames"}:
            return f"Failed: the time went to the load test itself, as it {lag}"
        where += f" The load test itself also {lag}"
    if broken:
        first = min(broken, key=lambda name: tally.first_seen_s.get(name, np.inf))
        fault = _FAULTS[first].format(**report) if first in _FAULTS and report[first] else broken[first]
        if first == "warnings":
            fault = f"there were warnings ({', '.join(report['warnings'])})"
        seen_s = tally.first_seen_s.get(first)
        return f"Failed: {fault}{'' if seen_s is None else f', from {seen_s:.0f} s into the run'}.{where}"
    if report["stopped_early"]:
        return "No verdict: the run was stopped early."
    if report["sessions_queued"]:
        longest_s = max(tally.timings["waiting"][1::2], default=0) / 1000
        waited = _FAULTS["sessions_queued"].format(**report)
        return f"Passed, with queueing: {waited}, for up to {longest_s:.1f} s.{where}"
    if report["late_units"] is None:
        return "Passed, as far as can be known: this server does not say whether it keeps up." + where
    sessions = "1 session" if tally.planned == 1 else f"{tally.planned} sessions"
    return f"Passed: {sessions}, with {report['late_units']} of {report['units']} units late.{where}"


def describe_loss(loss: dict[str, Any]) -> str:
    sessions = "1 session" if loss["sessions"] == 1 else f"{loss['sessions']} sessions"
    outcome = f"{sessions} waited {loss['for_s']} s for another{'' if loss['came_back'] else ' in vain'}"
    return f"a worker was lost {loss['at_s']} s into the run, and {outcome}"


def _spent_ms(report: dict[str, Any], tally: Tally) -> dict[str, float]:
    """By cause, how long all callers waited. What is only a symptom counts for its cause."""
    spent = {cause: float(sum(tally.timings[cause][1::2])) for cause in _CAUSES if cause in STAGES}
    if report["fell_behind"]:  # Its own lag shows as the network's.
        spent["own_lag"] = report["own_lag_ms"]["p99"] * max(1, tally.counts["units"])
        spent["gateway"] = max(0.0, spent["gateway"] - spent["own_lag"])
    if _is_slow(report):
        spent["worker"], spent["queue"] = spent["worker"] + spent["queue"], 0.0
    return spent


def _is_slow(report: dict[str, Any]) -> bool:
    """A worker that needs over a second for a second of input is the cause of its own queue."""
    return bool((taken := report["latency_ms"]["worker"]) and taken["p50"] > 1000)
