"""Signed webhooks (standardwebhooks.com), delivered beside the calls and never in their way."""

import asyncio
import base64
import hmac
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
import msgspec

from gateway.base.metrics import Metrics
from gateway.base.tenants import Tenant, Tenants

log = logging.getLogger(__name__)

TIMEOUT_S = 10
RETRY_FOR_S = 600
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1.0, 60
# Each tenant has bounds of its own, so that one dead backend costs the others nothing.
MAX_WAITING_BYTES = 32 << 20
OVERHEAD_BYTES = 4096
MAX_AT_ONCE = 8
LAST_CHANCE_S = 5  # At shutdown.


class Webhooks:
    def __init__(self, tenants: Tenants, metrics: Metrics) -> None:
        self._tenants = tenants
        self._metrics = metrics
        self._deliveries: set[asyncio.Task[None]] = set()
        self._waiting_bytes: Counter[str] = Counter()
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(MAX_AT_ONCE))
        self._http: httpx.AsyncClient | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if self._deliveries:
                await asyncio.wait(self._deliveries, timeout=LAST_CHANCE_S)
            for task in self._deliveries:
                task.cancel()
            await asyncio.gather(*self._deliveries, return_exceptions=True)
            if self._http:
                await self._http.aclose()

    def send(self, tenant: Tenant, kind: str, data: dict[str, Any]) -> None:
        if not self._current(tenant).webhook_url:
            return
        event_id = f"evt_{secrets.token_hex(12)}"
        event = {
            "id": event_id,
            "object": "event",
            "type": kind,
            "created_at": int(time.time()),
            "data": data,
        }
        body, fields = msgspec.json.encode(event), {"tenant": tenant.name, "type": kind, "call": data["id"]}
        if self._waiting_bytes[tenant.id] > MAX_WAITING_BYTES:
            self._lost(fields, "too many are waiting")
            return
        self._waiting_bytes[tenant.id] += len(body) + OVERHEAD_BYTES
        self._deliveries.add(task := asyncio.create_task(self._deliver(tenant, event_id, body, fields)))
        task.add_done_callback(self._deliveries.discard)

    async def _deliver(self, tenant: Tenant, event_id: str, body: bytes, fields: dict[str, str]) -> None:
        pause_s = FIRST_PAUSE_S
        failure: str | None = "it was never tried"
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_FOR_S):
                    while failure := await self._post(self._current(tenant), event_id, body):
                        await asyncio.sleep(pause_s)
                        pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
        finally:
            self._waiting_bytes[tenant.id] -= len(body) + OVERHEAD_BYTES
            if failure:
                self._lost(fields, failure)

    async def _post(self, tenant: Tenant, event_id: str, body: bytes) -> str | None:
        """Returns why it failed, if it did."""
        if not (tenant.webhook_url and tenant.webhook_secret):
            return None
        self._http = self._http or httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))
        try:
            async with self._turns[tenant.id], asyncio.timeout(TIMEOUT_S):
                headers = _signed(tenant.webhook_secret, event_id, body)
                # The answer's body is never read, so its size does not matter.
                async with self._http.stream(
                    "POST", tenant.webhook_url, content=body, headers=headers
                ) as answer:
                    return None if answer.is_success else f"it got HTTP {answer.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            return (
                f"it met a {type(error).__name__}"  # The text would have the URL, which may hold a password.
            )

    def _current(self, tenant: Tenant) -> Tenant:
        """The URL or the secret may have changed since the call began."""
        return (tenant.name and self._tenants.with_id(tenant.id)) or tenant

    def _lost(self, fields: dict[str, str], why: str) -> None:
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
