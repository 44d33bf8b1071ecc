"""The time limits of a call, each announced before it ends the call."""

from dataclasses import dataclass, field

from duplex.context import Context
from duplex.effects import Notice

WARNING_S = 30


@dataclass(eq=False)
class Deadlines:
    has_client_acted: bool = False
    _active_at: float = 0.0
    _warned: dict[str, float] = field(default_factory=dict)

    def client_acted(self, now: float) -> None:
        self._active_at, self.has_client_acted = now, True

    def expired(self, call: Context) -> str | None:
        """The name of the limit that has been reached, if any."""
        limits = (
            ("max_duration", 0.0, call.limits.max_duration_s, "it reaches its time limit"),
            (
                "idle_timeout",
                self._active_at,
                call.limits.idle_timeout_s,
                "nothing has arrived from the client",
            ),
        )
        for name, since, limit_s, why in limits:
            if not limit_s:
                continue
            left_s = since + limit_s - call.now
            if left_s <= 0:
                return name
            if left_s <= min(WARNING_S, limit_s / 2) and self._warned.get(name) != since:
                self._warned[name] = since
                call.emit(Notice(name, f"The call ends in {left_s:.0f} s: {why}.", left_s))
        return None
