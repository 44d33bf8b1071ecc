import hashlib
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from duplex.config import Limits
from gateway.base.companion_spec import parse_companion
from gateway.base.errors import UserError
from gateway.base.mcp_spec import parse_servers
from gateway.base.worker_spec import parse_spec

MAX_MESSAGE_BYTES = 16 << 20

DialectName = Literal["openai", "openai-beta", "openai-live", "vllm-omni", "minicpm", "gemini"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A gateway's options. Each is described with its `serve` flag."""

    workers: Sequence[str] = ("cascade",)
    workers_file: Path | None = None
    fill_workers: bool = False
    companion: str = field(default="auto", repr=False)
    mcp: Sequence[str] = field(default=(), repr=False)
    worker_secret: str | None = field(default=None, repr=False)
    reference_audio: Path | None = None
    stack_frames: int = 5
    image_budget: int | None = None
    vad_model: Path | None = None
    turn_model: str = "pipecat-ai/smart-turn-v3"
    default_dialect: DialectName = "openai"

    host: str = "127.0.0.1"
    api_keys: Sequence[str] = field(default=(), repr=False)
    tenants: Path | None = None
    webhook_queue: Path | None = None
    calls_per_key: int | None = None
    allowed_origins: Sequence[str] = ()
    ice_port_range: str | None = None
    ice_public_ip: str | None = None
    ice_servers: Sequence[str] = field(default=(), repr=False)

    tls_cert: Path | None = None
    store: str | None = field(default=None, repr=False)
    own_url: str | None = None
    record: Path | None = None
    record_opt_in: bool = False
    record_max_mb: int | None = None
    record_max_days: float | None = None

    max_waiting: int = 100
    max_wait_s: float = 600
    idle_timeout_s: float = 300
    max_duration_s: float | None = None
    worker_timeout_s: float = 30
    tool_timeout_s: float = 120

    def __post_init__(self) -> None:
        if self.workers_file and self.workers is Settings.workers:
            object.__setattr__(self, "workers", ())
        parse_companion(self.companion)
        if parse_servers(self.mcp) and not importlib.util.find_spec("mcp"):
            raise UserError("--mcp needs the mcp package: run `pip install '.[mcp]'` in the project's folder")
        children = [text for text in self.workers if parse_spec(text).is_child]
        if self.store and children:
            raise UserError("a child worker cannot be shared; start it with `duplex-gateway worker --store`")
        if self.fill_workers and not (self.workers or self.workers_file):
            raise UserError(
                "--fill-workers follows the order of --worker or --workers-file, and neither is given"
            )
        if not self.record and (self.record_opt_in or self.record_max_mb or self.record_max_days):
            raise UserError("--record-opt-in, --record-max-mb and --record-max-days need --record FOLDER")
        if self.webhook_queue and (not self.tenants or (self.store or "").startswith(("redis", "valkey"))):
            raise UserError("--webhook-queue is for --tenants without --store, which keeps webhooks itself")

    @property
    def webhook_queue_path(self) -> Path:
        """By default each tenants file has its own, so that two deployments never get each other's bills."""
        name = hashlib.sha256(bytes(Path(self.tenants or "").absolute())).hexdigest()[:16]
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        return self.webhook_queue or state / "duplex-gateway" / f"webhooks-{name}.sqlite3"

    @property
    def limits(self) -> Limits:
        return Limits(
            stack_frames=self.stack_frames,
            image_budget=self.image_budget,
            idle_timeout_s=self.idle_timeout_s,
            max_duration_s=self.max_duration_s,
            worker_timeout_s=self.worker_timeout_s,
            tool_timeout_s=self.tool_timeout_s,
        )
