"""What is known of a call for lists and bills. It goes with the call from gateway to gateway."""

import time
from typing import Any

from msgspec import Struct, field


class Account(Struct, kw_only=True):
    """Times are seconds since 1970."""

    id: str = ""
    tenant: str | None = None
    model: str | None = None
    metadata: dict[str, str] = {}
    created_at: float = field(default_factory=lambda: round(time.time(), 3))
    started_at: float | None = None  # When it got its slot.
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def listed(self) -> dict[str, Any]:
        names = ("id", "tenant", "model", "metadata", "created_at", "started_at")
        return {name: getattr(self, name) for name in names} | {
            "state": "live" if self.started_at else "waiting"
        }

    def seconds(self) -> dict[str, float]:
        """So far."""
        now = time.time()
        started_at = self.started_at or now
        return {"waited_s": round(started_at - self.created_at, 2), "slot_s": round(now - started_at, 2)}
