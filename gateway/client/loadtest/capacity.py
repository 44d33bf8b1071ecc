"""Finds the most sessions that a server holds: by doubling, then by halving the gap."""

from collections.abc import Awaitable, Callable

from gateway.client.loadtest.report import Report

MAX_SESSIONS = 5000
# The search ends when the answer is known to within this share.
PRECISION = 0.1


async def find_capacity(run: Callable[[int], Awaitable[Report]], first: int) -> Report:
    """The report of the largest run that held, or of the smallest if none did."""
    held, failed, runs = 0, None, []
    sessions = first
    while True:
        runs.append(report := await run(sessions))
        if report["stopped_early"]:
            break
        if report["broken"] or report["fell_behind"]:
            failed = report
        else:
            held = sessions
        if failed["sessions"] - held <= max(1, PRECISION * held) if failed else held >= MAX_SESSIONS:
            break
        sessions = (held + failed["sessions"]) // 2 if failed else min(2 * held, MAX_SESSIONS)
    if failed is None:
        limit = "Nothing broke before the search ended, so there may be room for more."
    elif failed["fell_behind"]:
        limit = f"At {failed['sessions']} the load test itself fell behind, so there may be room for more."
    else:
        limit = f"At {failed['sessions']}: {'; '.join(failed['broken'])}."
    steps = [
        {name: run[name] for name in ("sessions", "broken", "fell_behind", "latency_ms")} for run in runs
    ]
    best = next((run for run in runs if run["sessions"] == held), runs[-1])
    search = {"sessions": held, "limit": limit, "steps": steps}
    return best | {"capacity": search, "stopped_early": runs[-1]["stopped_early"]}
