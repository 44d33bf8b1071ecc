"""Counts one call's time and bytes, for the metrics and for one log line at its end."""

import logging
import time
from collections import Counter, defaultdict
from typing import Any, Literal

from duplex import effects as fx
from gateway.base.metrics import Metrics
from gateway.base.reasons import END_REASONS
from gateway.reporting.account import Account

log = logging.getLogger(__name__)

Transfer = Literal["from_client", "to_worker", "from_worker", "to_client"]

MAX_WORKER_STAGES = 16
MAX_LOGGED_SETTINGS = 16


class CallStats:
    def __init__(self, metrics: Metrics, account: Account | None = None) -> None:
        self._metrics = metrics
        self._account = account or Account()
        self._reason = ""
        self._logged: set[str] = set()
        self._is_admitted = False
        self._worker: str | None = None
        self._counts: Counter[str] = Counter(units=0, late_units=0, shed_frames=0, underruns=0)
        self._stages_s: defaultdict[str, float] = defaultdict(float)
        self._worker_stages_s: defaultdict[str, float] = defaultdict(float)
        # A model reports running totals for the reply that it is writing.
        self._reply_stages_s: dict[str, float] = {}
        self._earlier_tokens = self._account.output_tokens  # At another gateway.
        self._bytes: Counter[Transfer] = Counter()
        self._reported_bytes: Counter[Transfer] = Counter()
        self._transfer_s: defaultdict[Transfer, float] = defaultdict(float)

    def transferred(self, transfer: Transfer, size: int, seconds: float | None = None) -> None:
        self._bytes[transfer] += size
        if seconds is not None:
            self._transfer_s[transfer] += seconds

    def use_worker(self, label: str) -> None:
        self._worker = label
        self._metrics.worker_calls.labels(label).inc()
        for counter in (self._metrics.worker_failures, self._metrics.worker_late_units):
            counter.labels(label)  # Prometheus sees a first increase only if it has seen the zero.

    def leave_worker(self, has_failed: bool = False) -> None:
        if self._worker is not None:
            self._metrics.worker_calls.labels(self._worker).dec()
            self._metrics.worker_failures.labels(self._worker).inc(has_failed)
        self._worker = None

    def observe(self, update: fx.ClientUpdate) -> None:
        match update:
            case fx.UnitReport():
                self._unit(update)
            case fx.Speech() | fx.Attached():
                self._count("underruns", getattr(update, "underrun", False))
                self._note_progress(update.metadata)
            case fx.ReplyEnded():
                self._close_reply()
                if update.status == "failed" and self._worker and not update.reply.is_second_voice:
                    self._metrics.worker_failures.labels(self._worker).inc()
            case fx.TurnTimed(outcome="answered") if self._worker:
                self._metrics.worker_reply.labels(self._worker).observe(sum(update.stages_s.values()))
            case fx.Unsupported():
                self._left_out(update)
            case fx.Opened():
                self._is_admitted = True
                self._metrics.calls.inc()
            case fx.Ended():
                self._reason = update.reason
            case fx.Notice():
                self._metrics.warnings.labels(update.code).inc()
                self._metrics.skipped_seconds.inc(update.skipped_s)

    def close(self) -> None:
        seconds, reason = self._account.seconds(), self._reason
        self._close_reply()
        self._report_bytes()
        self.leave_worker(
            has_failed=reason in ("model_error", "worker_overloaded") or reason.startswith("upstream_")
        )
        self._metrics.calls.dec(self._is_admitted)
        # A model may end a call with any code, and labels must be few.
        self._metrics.calls_ended.labels(reason if reason in END_REASONS else "other").inc()
        writing_s = self._worker_stages_s.get("language_model")
        tokens = self._account.output_tokens - self._earlier_tokens
        summary = {
            "reason": reason,
            "duration_s": round(time.time() - self._account.created_at, 2),
            **seconds,
            **self._counts,
            "stages_ms": _in_ms(self._stages_s),
            "worker_stages_ms": _in_ms(self._worker_stages_s),
            "tokens": tokens or None,
            "tokens_per_s": round(tokens / writing_s, 1) if tokens and writing_s else None,
            "transfer_bytes": self._bytes,
            "transfer_ms": _in_ms(self._transfer_s),
        }
        log.info(
            "call ended",
            extra={"fields": {name: value for name, value in summary.items() if value not in (None, {})}},
        )

    def _left_out(self, setting: fx.Unsupported) -> None:
        self._metrics.warnings.labels("unsupported_feature").inc()
        if setting.feature not in self._logged and len(self._logged) < MAX_LOGGED_SETTINGS:
            self._logged.add(setting.feature)
            log.warning("a setting was left out", extra={"fields": {"why": setting.message[:300]}})

    def _unit(self, report: fx.UnitReport) -> None:
        self._count("units", 1)
        self._count("late_units", report.late)
        self._count("shed_frames", report.shed_frames)
        stages = {"round_trip": report.round_trip_s, "queue": report.queue_s, "tile": report.tile_s}
        if report.worker_s is not None:
            link_s = report.round_trip_s - report.queue_s - report.tile_s - report.worker_s
            stages |= {"worker": report.worker_s, "link": max(0.0, link_s)}
        for stage, seconds in stages.items():
            self._stages_s[stage] += seconds
            self._metrics.stage(stage).observe(seconds)
        if self._worker:
            step_s = report.round_trip_s - report.queue_s if report.worker_s is None else report.worker_s
            self._metrics.worker_step(self._worker).observe(step_s)
            if report.late:
                self._metrics.worker_late_units.labels(self._worker).inc()
        if self._counts["units"] % 10 == 0:
            self._report_bytes()

    def _count(self, name: str, amount: int) -> None:
        if amount:
            self._counts[name] += amount
            getattr(self._metrics, name).inc(amount)

    def _report_bytes(self) -> None:
        for transfer, size in (self._bytes - self._reported_bytes).items():
            self._metrics.bytes.labels(transfer).inc(size)
        self._reported_bytes = self._bytes.copy()

    def _note_progress(self, metadata: dict[str, Any]) -> None:
        if isinstance(stages := metadata.get("stages"), dict):
            self._reply_stages_s = {name[:40]: s for name, s in stages.items() if isinstance(s, int | float)}

    def _close_reply(self) -> None:
        for stage, seconds in self._reply_stages_s.items():
            if stage in self._worker_stages_s or len(self._worker_stages_s) < MAX_WORKER_STAGES:
                self._worker_stages_s[stage] += seconds
        self._reply_stages_s = {}


def _in_ms(seconds: dict[Any, float]) -> dict[str, float]:
    return {name: round(1000 * value, 1) for name, value in seconds.items()}
