"""The time limits of a call, each announced before it ends the call."""

from duplex.config import Limits
from duplex.effects import Effect, Notice

WARNING_S = 30


class Deadlines:
    def __init__(self, limits: Limits, now: float, out: list[Effect]) -> None:
        self.active_at = now
        self._limits = limits
        self._started_at = now
        self._out = out
        self._warned: dict[str, float] = {}

    def expired(self, now: float) -> str | None:
        """The name of the limit that has been reached, if any."""
        limits = (
            ("max_duration", self._started_at, self._limits.max_duration_s, "it reaches its time limit"),
            (
                "idle_timeout",
                self.active_at,
                self._limits.idle_timeout_s,
                "nothing has arrived from the client",
            ),
        )
        for name, since, limit_s, why in limits:
            if not limit_s:
                continue
            left_s = since + limit_s - now
            if left_s <= 0:
                return name
            if left_s <= min(WARNING_S, limit_s / 2) and self._warned.get(name) != since:
                self._warned[name] = since
                self._out.append(Notice(name, f"The call ends in {left_s:.0f} s: {why}.", left_s))
        return None
