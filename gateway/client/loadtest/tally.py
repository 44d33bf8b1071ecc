"""What all sessions of a run have measured so far."""

import time
from array import array
from collections import Counter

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
    "late_units": "Late units",
    "underruns": "Playback underruns",
    "shed_frames": "Shed frames",
    "lost_samples": "Lost samples",
    "repeated_samples": "Repeated samples",
    "failed_replies": "Failed or refused replies",
    "unrecorded_tool_calls": "Tool calls not in the recording",
}
# Per stage; about a day of 100 calls. Later timings are left out.
MAX_TIMINGS = 10_000_000
# The turns of this many sessions are kept, and of the first session of each file.
SESSIONS_WITH_TURNS = 200


class Tally:
    """A count is absent until some server has given the means to know it."""

    def __init__(self) -> None:
        self.started_at = time.monotonic()
        self.started = self.live = self.completed = self.abandoned = self.queued = 0
        self.counts: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.first_errors: dict[str, str] = {}
        self.calls: list[CallTurns] = []
        self.worker_lost_s = 0.0  # Summed over the sessions.
        self.first_seen_s: dict[str, float] = {}
        # Pairs of seconds into the run and milliseconds taken.
        self.timings = {stage: array("f") for stage in (*STAGES, "own_lag")}

    def time(self, stage: str, seconds: float, now: float) -> None:
        if len(self.timings[stage]) < 2 * MAX_TIMINGS:
            self.timings[stage].extend((now - self.started_at, 1000 * max(0.0, seconds)))

    def note(self, *faults: str) -> None:
        for name in faults:
            self.first_seen_s.setdefault(name, time.monotonic() - self.started_at)

    def error(self, code: str, message: str = "") -> None:
        self.note("errors", "sessions_failed")
        code = code[:64] if code[:64] in self.errors or len(self.errors) < 100 else "other"
        self.errors[code] += 1
        self.first_errors.setdefault(code, message[:300])
