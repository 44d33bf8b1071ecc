"""Signed webhooks (standardwebhooks.com), delivered beside the calls and never in their way.

Each is written to the queue, from which any gateway may take it. While the queue cannot be reached, they are
kept in memory and delivered from there.
"""

import asyncio
import base64
import hmac
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
import msgspec
from msgspec.structs import replace

from gateway.base.errors import UserError
from gateway.base.metrics import Metrics
from gateway.base.tasks import in_background
from gateway.base.tenants import Tenant, Tenants
from gateway.pool.store import StoreError
from gateway.reporting.queue import LEASE_S, MAX_AT_ONCE, MAX_BATCH_BYTES, Queue, SqliteQueue, Webhook

log = logging.getLogger(__name__)

TIMEOUT_S = 10
RETRY_FOR_S = 72 * 3600
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1.0, 300
POLL_S = 1.0
# A live call renews its checkpoint this often. One that has not been for `LEASE_S` is sent as the bill.
CHECKPOINT_S = 5
# After an outage of the queue every checkpoint is overdue, so their gateways get this long to renew them.
SETTLE_S = 10
REMEMBER_DELIVERED_S = 3600
MAX_UNSAVED_BYTES = 32 << 20  # For each tenant.
OVERHEAD_BYTES = 4096
LAST_CHANCE_S = 10  # At shutdown.


class Webhooks:
    def __init__(self, tenants: Tenants, metrics: Metrics, queue: Queue) -> None:
        self._tenants = tenants
        self._metrics = metrics
        self._queue = queue
        self._senders: dict[str, Tenant] = {}  # A tenant that has left the file still gets its last bills.
        self._unsaved: dict[str, Webhook] = {}
        self._deliveries: dict[str, tuple[str, asyncio.Task[None]]] = {}  # Each with its tenant's id.
        self._reachable_since = time.monotonic()
        self._changed = asyncio.Event()
        self._http: httpx.AsyncClient | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if isinstance(self._queue, SqliteQueue) and self._tenants.have_webhooks:
            try:
                self._start((await self._queue.exchange([], Counter(), False)).due)
            except StoreError as error:
                raise UserError(
                    f"cannot keep webhooks in {error}. Choose a file with --webhook-queue"
                ) from error
        try:
            async with in_background(self._run()):
                try:
                    yield
                finally:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(LAST_CHANCE_S):
                            while self._unsaved or self._deliveries:
                                await asyncio.sleep(0.02)
        finally:
            tasks = [task for _, task in self._deliveries.values() if task.cancel()]
            await asyncio.gather(*tasks, return_exceptions=True)
            for each in self._unsaved.values():
                self._lost(each, "the gateway stopped while the queue could not be reached")
            if self._http:
                await self._http.aclose()

    def current(self, tenant: Tenant) -> Tenant:
        """The URL or the secret may have changed since the call began."""
        return (tenant.name and self._tenants.with_id(tenant.id)) or tenant

    def send(
        self, tenant: Tenant, kind: str, data: dict[str, Any], version: int, is_checkpoint: bool
    ) -> None:
        self._senders[tenant.id], now = tenant, time.time()
        # Every gateway that has had the call comes to the same id.
        name = f"evt_{data['id'].removeprefix('call_')}_{kind}"
        event = {"id": name, "object": "event", "type": f"call.{kind}", "created_at": int(now), "data": data}
        body = msgspec.json.encode(event).decode()
        new = Webhook(name, tenant.id, version, body, now + LEASE_S * is_checkpoint, is_checkpoint)
        waiting = (e for e in self._unsaved.values() if e.body and e.tenant_id == tenant.id and e.id != name)
        if sum(len(each.body) + OVERHEAD_BYTES for each in waiting) > MAX_UNSAVED_BYTES:
            self._lost(new, "too many are waiting")
        else:
            self._save(new)

    def _save(self, new: Webhook) -> None:
        if self._unsaved.get(new.id, new).version <= new.version:
            self._unsaved[new.id] = new
        if not new.is_checkpoint:  # Those go together, with the next poll.
            self._changed.set()

    async def _run(self) -> None:
        while True:
            self._changed.clear()
            if self._unsaved or self._tenants.have_webhooks:
                await self._exchange()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await self._changed.wait()

    async def _exchange(self) -> None:
        writes, room = {}, MAX_BATCH_BYTES
        for name, each in self._unsaved.items():
            if room > 0:
                writes[name], room = each, room - len(each.body)
        is_settled = time.monotonic() - self._reachable_since >= SETTLE_S
        try:
            answer = await self._queue.exchange(list(writes.values()), self._busy(), is_settled)
        except StoreError as error:
            if self._reachable_since < math.inf:
                log.warning("webhooks are kept in memory, because their queue cannot be reached: %s", error)
            self._reachable_since, now = math.inf, time.time()
            self._unsaved = {name: e for name, e in self._unsaved.items() if e.body or e.due_at > now}
            self._start([e for e in self._unsaved.values() if e.due_at <= now and not e.is_checkpoint])
            return
        self._reachable_since = min(self._reachable_since, time.monotonic())
        self._unsaved = {name: each for name, each in self._unsaved.items() if writes.get(name) is not each}
        for name in answer.refused:
            self._lost(writes[name], "too many are waiting")
        # One that was delivered from memory meanwhile has its outcome in `_unsaved`.
        self._start([each for each in answer.due if each.id not in self._unsaved])
        if room <= 0:
            self._changed.set()

    def _busy(self) -> Counter[str]:
        return Counter(tenant_id for tenant_id, _ in self._deliveries.values())

    def _start(self, due: list[Webhook]) -> None:
        busy = self._busy()
        for each in due:
            if each.id not in self._deliveries and busy[each.tenant_id] < MAX_AT_ONCE:
                busy[each.tenant_id] += 1
                self._deliveries[each.id] = each.tenant_id, asyncio.create_task(self._deliver(each))

    async def _deliver(self, webhook: Webhook) -> None:
        try:
            failure = await self._post(webhook) if webhook.body else None
        finally:
            del self._deliveries[webhook.id]
        now = time.time()
        if failure and (age_s := now - msgspec.json.decode(webhook.body)["created_at"]) < RETRY_FOR_S:
            self._save(replace(webhook, due_at=now + min(max(FIRST_PAUSE_S, age_s / 2), LONGEST_PAUSE_S)))
            return
        if failure:
            self._lost(webhook, failure)
        self._save(replace(webhook, version=webhook.version + 1, body="", due_at=now + REMEMBER_DELIVERED_S))

    async def _post(self, webhook: Webhook) -> str | None:
        """Returns why it failed, if it did."""
        if not (tenant := self._tenants.with_id(webhook.tenant_id) or self._senders.get(webhook.tenant_id)):
            return "this gateway does not know the tenant"
        if not (tenant.webhook_url and tenant.webhook_secret):
            return "the tenant has no webhook_url"
        self._http = self._http or httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))
        headers = _signed(tenant.webhook_secret, webhook.id, body := webhook.body.encode())
        try:
            async with (
                asyncio.timeout(TIMEOUT_S),
                # The answer's body is never read, so its size does not matter.
                self._http.stream("POST", tenant.webhook_url, content=body, headers=headers) as answer,
            ):
                return None if answer.is_success else f"Request failed: HTTP {answer.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            return f"Request failed: {type(error).__name__}"  # Its text has the URL, and perhaps a password.

    def _lost(self, webhook: Webhook, why: str) -> None:
        if webhook.body and not webhook.is_checkpoint:
            event = msgspec.json.decode(webhook.body)
            fields = {"tenant": event["data"]["tenant"], "type": event["type"], "call": event["data"]["id"]}
            self._metrics.webhooks_lost.labels(fields["tenant"]).inc()
            log.warning("a webhook was lost", extra={"fields": fields | {"why": why}})


def _signed(secret: str, event_id: str, body: bytes) -> dict[str, str]:
    now, key = int(time.time()), base64.b64decode(secret.removeprefix("whsec_"))
    signature = base64.b64encode(hmac.digest(key, f"{event_id}.{now}.".encode() + body, "sha256")).decode()
    return {
        "content-type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": str(now),
        "webhook-signature": f"v1,{signature}",
    }
