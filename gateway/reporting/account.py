"""What is known of a call for lists and bills. It goes with the call from gateway to gateway."""

import time
from typing import Any

from msgspec import Struct, field


class Account(Struct, kw_only=True):
    """Times that end in `_at` are seconds since 1970."""

    id: str = ""
    tenant: str | None = None
    model: str | None = None
    metadata: dict[str, str] = {}
    created_at: float = field(default_factory=lambda: round(time.time(), 3))
    started_at: float | None = None  # When it got its slot.
    slot_s: float = 0.0  # Time on a worker.
    # Time on a worker since the client left, or None while it is there. It is billed if the client returns.
    away_s: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    token_kinds: dict[str, int] = {}

    @property
    def listed(self) -> dict[str, Any]:
        names = ("id", "tenant", "model", "metadata", "created_at", "started_at")
        return {name: getattr(self, name) for name in names} | {
            "state": "live" if self.started_at else "waiting"
        }

    @property
    def waited_s(self) -> float:
        return (self.started_at or time.time()) - self.created_at

    def seconds(self) -> dict[str, float]:
        return {"waited_s": round(self.waited_s, 2), "slot_s": round(self.slot_s, 2)}

    def add_time(self, seconds: float) -> None:
        if self.away_s is None:
            self.slot_s += seconds
        else:
            self.away_s += seconds

    def set_away(self, is_away: bool) -> None:
        away_s = self.away_s or 0.0
        self.slot_s, self.away_s = (self.slot_s, away_s) if is_away else (self.slot_s + away_s, None)
