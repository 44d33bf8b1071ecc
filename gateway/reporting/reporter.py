"""Keeps one call's account, and tells the list of calls, the webhooks, the log and the trace of it."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from duplex import effects as fx
from duplex.contract import Turn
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
        metrics: Metrics,
        list_as: Callable[[str], None],
        webhooks: Webhooks | None = None,
        trace: CallTrace | None = None,
    ) -> None:
        self.account = account
        self.tenant = tenant
        self._metrics = metrics
        self._list_as = list_as
        self._webhooks = webhooks
        self._trace = trace
        self._live_since: float | None = None  # On this gateway.
        self._list()

    def observe(self, update: fx.ClientUpdate, conversation: Callable[[], Sequence[Turn]]) -> None:
        account = self.account
        match update:
            case fx.ReplyEnded():
                account.input_tokens += update.input_tokens
                account.output_tokens += update.output_tokens
            case fx.TurnTimed():
                log.info("turn", extra={"fields": update.fields})
                if self._trace:
                    words = {turn.id: turn.text for turn in conversation()}
                    self._trace.turn(update, words.get(update.item_id or "", ""))
            case fx.Opened():
                self._opened(update)
            case fx.Ended():
                self._ended(update.reason, conversation())

    def _opened(self, opened: fx.Opened) -> None:
        account, self._live_since = self.account, time.monotonic()
        if self.tenant.name:
            self._metrics.tenant_calls.labels(self.tenant.name).inc()
        if account.started_at is None:
            account.started_at, account.model = (
                round(time.time(), 3),
                account.model or opened.capabilities.name,
            )
            self._list()
            self._send("call.started", account.listed)

    def _ended(self, reason: str, turns: Sequence[Turn]) -> None:
        account, name = self.account, self.tenant.name
        if name and self._live_since is not None:
            self._metrics.tenant_calls.labels(name).dec()
            self._metrics.tenant_slot_seconds.labels(name).inc(time.monotonic() - self._live_since)
        if self._trace:
            self._trace.end(reason)
        if reason != "moved":
            tokens = {"input_tokens": account.input_tokens, "output_tokens": account.output_tokens}
            transcript = [_told(turn) for turn in turns if turn.text or turn.tool_call]
            facts = {"state": "ended", "reason": reason, **account.seconds(), **tokens}
            self._send("call.ended", account.listed | facts | {"transcript": transcript})

    def _list(self) -> None:
        self._list_as(msgspec.json.encode(self.account.listed).decode())

    def _send(self, kind: str, data: dict[str, Any]) -> None:
        if self._webhooks:
            self._webhooks.send(self.tenant, kind, data)


def _told(turn: Turn) -> dict[str, Any]:
    return {"role": turn.role, "text": turn.text} | (
        {"tool_call": turn.tool_call.public_fields} if turn.tool_call else {}
    )
