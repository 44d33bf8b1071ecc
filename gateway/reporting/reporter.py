"""Keeps one call's account, and tells the list of calls, the webhooks, the log and the trace of it."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec

from duplex import effects as fx
from duplex.contract import TOKEN_KINDS, Turn
from gateway.base.metrics import Metrics
from gateway.base.tenants import Tenant
from gateway.reporting.account import Account
from gateway.reporting.traces import CallTrace
from gateway.reporting.webhooks import Webhooks

log = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self,
        account: Account,
        tenant: Tenant,
        moves: int,
        metrics: Metrics,
        list_as: Callable[[str], None],
        webhooks: Webhooks | None = None,
        trace: CallTrace | None = None,
    ) -> None:
        self.account = account
        self.tenant = tenant
        # Whatever a later gateway says of the call replaces what an earlier one has said.
        self._versions = itertools.count(moves << 32)
        self._metrics = metrics
        self._list_as = list_as
        self._webhooks = webhooks
        self._trace = trace
        self._is_live = False  # On this gateway.
        self._earlier_slot_s = account.slot_s
        self._counted_at: float | None = None  # None while the call is on no worker.
        self._list()

    @property
    def has_webhook(self) -> bool:
        return bool(self._webhooks and self._webhooks.current(self.tenant).webhook_url)

    def set_on_worker(self, is_on_worker: bool) -> None:
        self._count_time()
        self._counted_at = time.monotonic() if is_on_worker else None

    def set_away(self, is_away: bool) -> None:
        self._count_time()
        self.account.set_away(is_away)

    def observe(self, update: fx.ClientUpdate, text_of: Callable[[str], str]) -> None:
        account = self.account
        match update:
            case fx.ReplyEnded() | fx.TokensCounted():
                for kind, count in update.token_kinds.items():
                    account.token_kinds[kind] = account.token_kinds.get(kind, 0) + count
                account.input_tokens += update.input_tokens
                account.output_tokens += update.output_tokens
            case fx.TurnTimed():
                log.info("turn", extra={"fields": update.fields})
            case fx.Opened():
                self._opened(update)
            case fx.Ended():
                self._ended()
        if self._trace:
            self._trace.observe(update, text_of)

    def bill(self, reason: str | None, transcript: list[Turn], is_cut: bool) -> None:
        """Without a reason this is a checkpoint, which is sent only if no later one replaces it in time."""
        self._count_time()
        account = self.account
        facts = {
            "state": "ended",
            "reason": reason or "gateway_lost",
            "partial": not reason,
            **account.seconds(),
            "input_tokens": account.input_tokens,
            "output_tokens": account.output_tokens,
            **dict.fromkeys(TOKEN_KINDS, 0) | account.token_kinds,
            "transcript": list(map(_public, transcript)),
            "transcript_cut": is_cut,
        }
        self._send("ended", account.listed | facts, is_checkpoint=not reason)

    def _count_time(self) -> None:
        if self._counted_at is not None:
            self.account.add_time((now := time.monotonic()) - self._counted_at)
            self._counted_at = now

    def _opened(self, opened: fx.Opened) -> None:
        account, self._is_live = self.account, True
        if self.tenant.name:
            self._metrics.tenant_calls.labels(self.tenant.name).inc()
        if account.started_at is None:
            account.started_at = round(time.time(), 3)
            account.model = account.model or opened.capabilities.name
            self._list()
            self._send("started", account.listed)

    def _ended(self) -> None:
        self.set_on_worker(False)
        if (name := self.tenant.name) and self._is_live:
            self._metrics.tenant_calls.labels(name).dec()
            self._metrics.tenant_slot_seconds.labels(name).inc(self.account.slot_s - self._earlier_slot_s)

    def _list(self) -> None:
        self._list_as(msgspec.json.encode(self.account.listed).decode())

    def _send(self, kind: str, data: dict[str, Any], is_checkpoint: bool = False) -> None:
        if self._webhooks and self.has_webhook:
            self._webhooks.send(self.tenant, kind, data, next(self._versions), is_checkpoint)


def _public(turn: Turn) -> dict[str, Any]:
    return {"role": turn.role, "text": turn.text} | (
        {"tool_call": turn.tool_call.public_fields} if turn.tool_call else {}
    )
