"""What all sessions of a run have measured so far."""

import time
from array import array
from collections import Counter
from typing import Any

from gateway.client.loadtest.transcript import CallTurns

STAGES = {
    "connect": "Connect",
    "waiting": "Waiting in the queue",
    "round_trip": "Unit round trip",
    "gateway": "of it, gateway and network",
    "queue": "of it, queued for the worker",
    "worker": "of it, worker",
    "reply": "Start of a reply to its first text",
    "first_audio": "End of speech to first audio",
    "interrupt": "Interrupt to silence",
}
COUNTS = {
    "units": "Units answered",
    "unanswered_units": "Units never answered",
    "late_units": "Late units",
    "underruns": "Playback underruns",
    "shed_frames": "Shed frames",
    "lost_samples": "Lost samples",
    "repeated_samples": "Repeated samples",
    "failed_replies": "Failed or refused replies",
    "unrecorded_tool_calls": "Tool calls not in the recording",
}
# Per stage; about a day of 100 calls.
MAX_TIMINGS = 10_000_000
# The turns of this many sessions are kept, and of the first session of each file.
SESSIONS_WITH_TURNS = 200
MAX_CODES = 100
# Sessions that lose their workers this close together have lost the same one.
SAME_LOSS_S = 1.5


class Tally:
    """A count is absent until some server has given the means to know it."""

    def __init__(self, planned: int = 1) -> None:
        self.planned = planned
        self.started_at = time.monotonic()
        self.started = self.live = self.completed = self.abandoned = self.queued = 0
        self.counts: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.first_errors: dict[str, str] = {}
        self.warnings: Counter[str] = Counter()
        self.first_warnings: dict[str, str] = {}
        self.calls: dict[int, CallTurns] = {}  # By the session's number.
        self.losses: list[
            tuple[float, float, bool]
        ] = []  # A session's: when, how long, and whether a worker came.
        self.first_seen_s: dict[str, float] = {}
        # Pairs of seconds into the run and milliseconds taken.
        self.timings = {stage: array("f") for stage in (*STAGES, "own_lag")}

    def time(self, stage: str, seconds: float, now: float) -> None:
        if len(self.timings[stage]) < 2 * MAX_TIMINGS:
            self.timings[stage].extend((now - self.started_at, 1000 * max(0.0, seconds)))
        elif not self.warnings["timings_cut"]:
            self.warning("timings_cut", f"Only the first {MAX_TIMINGS:,} timings of a stage are kept.")

    def note(self, *faults: str) -> None:
        for name in faults:
            self.first_seen_s.setdefault(name, time.monotonic() - self.started_at)

    def error(self, code: str, message: str = "") -> None:
        self.note("errors", "sessions_failed")
        _count(self.errors, self.first_errors, code, message)

    def warning(self, code: str, message: str) -> None:
        self.note("warnings")
        _count(self.warnings, self.first_warnings, code, message)

    @property
    def workers_lost(self) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for lost_at, for_s, came_back in sorted(self.losses):
            at_s = round(lost_at - self.started_at, 1)
            if not found or at_s > found[-1]["at_s"] + SAME_LOSS_S:
                found.append({"at_s": at_s, "for_s": 0, "sessions": 0, "came_back": True})
            loss = found[-1]
            loss["for_s"], loss["sessions"] = max(loss["for_s"], round(for_s, 1)), loss["sessions"] + 1
            loss["came_back"] &= came_back
        return found


def _count(counts: Counter[str], first_messages: dict[str, str], code: str, message: str) -> None:
    code = code[:64] if code[:64] in counts or len(counts) < MAX_CODES else "other"
    counts[code] += 1
    first_messages.setdefault(code, message[:300])
