from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from duplex.settings import Rules

MAX_MESSAGE_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A gateway's options. Each is the `serve` flag of the same name."""

    workers: Sequence[str] = ("cascade",)
    stack_frames: int = 5
    image_budget: int | None = None
    vad_model: Path | None = None
    max_waiting: int = 100
    max_wait_s: float = 600
    idle_timeout_s: float = 300
    max_duration_s: float | None = None
    worker_timeout_s: float = 30

    @property
    def rules(self) -> Rules:
        return Rules(
            stack_frames=self.stack_frames,
            idle_timeout_s=self.idle_timeout_s,
            max_duration_s=self.max_duration_s,
            worker_timeout_s=self.worker_timeout_s,
        )
