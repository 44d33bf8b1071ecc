"""Gives calls their slots, first come, first served."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from duplex.effects import ClientUpdate, Notice, Queued, Unsupported
from duplex.errors import Refusal
from gateway.base.reasons import reason_for
from gateway.base.settings import Settings
from gateway.base.tasks import in_background
from gateway.base.worker_spec import WorkerSpec
from gateway.links.base import Backend, LinkError
from gateway.pool.store import RENEW_S, Group, Listing, Store, StoreError, Ticket, TicketStatus

log = logging.getLogger(__name__)

# While a caller waits, the store is asked this often whether another gateway has freed a slot.
POLL_S = 0.2
PROBE_S = 0.5
# A caller hears of their place in line at most this often.
PLACE_NEWS_S = 1.0


class Pool:
    def __init__(
        self,
        store: Store,
        specs: Sequence[WorkerSpec],
        settings: Settings,
        backend_for: Callable[[str], Backend],
    ) -> None:
        self.groups: dict[str, Group] = {}
        self.store_reachable = True
        self.store = store
        self.settings = settings
        self.own_url = settings.own_url
        self.typical_call_s: float | None = None
        self.unnamed_model = "default"
        self._specs = specs
        self._backend_for = backend_for
        self._targets = {spec.identity: spec.target for spec in specs}
        self._leases: dict[str, Lease] = {}
        self._changed = asyncio.Event()
        # A release must not be overtaken by a renewal that was prepared before it.
        self._store_lock = asyncio.Lock()

    @property
    def ready(self) -> bool:
        return self.store_reachable and any(group.slots for group in self.groups.values())

    @property
    def models(self) -> list[str]:
        """The names of all groups. The unnamed group is ""."""
        return list(dict.fromkeys([*(spec.model for spec in self._specs), *sorted(self.groups)]))

    def backend_for(self, worker: str) -> Backend:
        return self._backend_for(self._targets.get(worker, worker))

    def has_line(self, group: str) -> bool:
        return self.groups.get(group, Group()).waiting > 0

    def group_for(self, model: str | None) -> str:
        groups = self.models or [""]
        if model in groups:
            return model or ""
        if "" in groups:
            return ""
        if model and len(groups) > 1:
            raise Refusal(
                "model_not_found", f"there is no model {model!r}; choose from {', '.join(groups)}", "model"
            )
        return groups[0]

    async def run(self) -> None:
        async with in_background(*map(self._watch, self._specs)):
            while True:
                self._changed.clear()
                await self._sync()
                waiting = any(not lease.ticket.worker for lease in self._leases.values())
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_S if waiting else RENEW_S):
                        await self._changed.wait()

    async def enter(self, lease: "Lease") -> None:
        async with self._store_lock:
            self._leases[lease.ticket.id] = lease
            if self.store_reachable:  # Otherwise every caller would wait out a timeout in turn.
                await self._renew([lease])

    async def leave(self, lease: "Lease") -> None:
        if self._leases.pop(lease.ticket.id, None):
            with suppress(StoreError):  # Then the ticket expires by itself.
                async with self._store_lock:
                    if self.store_reachable:
                        await self.store.release(lease.ticket.id)
            if lease.ticket.worker:  # A free slot cannot wait for the next poll. A free place in line can.
                self._changed.set()

    async def _sync(self) -> None:
        async with self._store_lock:
            await self._renew(list(self._leases.values()))
        with suppress(StoreError):
            self.groups = await self.store.groups()

    async def _renew(self, leases: list["Lease"]) -> None:
        try:
            statuses = await self.store.sync([lease.ticket for lease in leases])
        except StoreError as error:
            if self.store_reachable:
                log.error("the store is unreachable (%s); calls go on, new ones are refused", error)
            self.store_reachable = False
            return
        if not self.store_reachable:
            log.info("the store is reachable again")
        self.store_reachable = True
        for lease, status in zip(leases, statuses, strict=True):
            lease.update(status)

    async def _watch(self, spec: WorkerSpec) -> None:
        """Check a worker's health, which takes no slot, and list it in the store while it is well."""
        backend = self.backend_for(spec.target)
        was_up: bool | None = None
        while True:
            with suppress(StoreError):
                try:
                    capabilities = await backend.probe()
                    await self.store.register_workers(
                        [
                            Listing(
                                spec.identity,
                                spec.model,
                                spec.slots or capabilities.slots,
                                spec.overflow_after_s,
                            )
                        ]
                    )
                    if not was_up:
                        self.unnamed_model = self.unnamed_model if spec.model else capabilities.name
                        log.info("worker %s is ready: %s", backend.name, backend.describe(capabilities))
                        self._changed.set()
                    was_up = True
                except LinkError as error:
                    if was_up or (was_up is None and not backend.starts_late):
                        log.warning("%s. Check --worker and that it is running. Retrying.", error)
                        await self.store.withdraw(spec.identity)
                        self._changed.set()
                    was_up = False
            await asyncio.sleep(RENEW_S if was_up else PROBE_S)


class Lease:
    """One call's place: in the line, then on a worker, then perhaps on another."""

    def __init__(
        self, pool: Pool, call_id: str, model: str | None, key: str = "", key_limit: int = 0
    ) -> None:
        self.ticket = Ticket(call_id, "", pool.settings.max_waiting, key, key_limit, owner=pool.own_url or "")
        self._pool = pool
        self._model = model
        self._status: TicketStatus | None = None
        self._told_at = 0.0
        self._moved = asyncio.Event()
        self._granted_at: float | None = None

    def update(self, status: TicketStatus) -> None:
        """The pool calls this at every poll, so news of the line that is held back now is given later."""
        told, now = self._status, time.monotonic()
        is_due = told and status.position != told.position and now - self._told_at >= PLACE_NEWS_S
        if is_due or not told or (status.worker, status.refusal) != (told.worker, told.refusal):
            self._status, self._told_at = status, now
            self.ticket = replace(self.ticket, order=status.order or None, worker=status.worker)
            self._moved.set()

    async def backend(self, notify: Callable[[ClientUpdate], None]) -> Backend:
        """Wait for a slot, and report how the wait is going."""
        pool = self._pool
        if not self.ticket.worker:
            if self.ticket.order is None:
                self.ticket = replace(self.ticket, group=pool.group_for(self._model))
            await pool.enter(self)
            if self.ticket.order is None and not pool.store_reachable:
                raise Refusal("store_unavailable", reason_for("store_unavailable").message)
            try:
                async with asyncio.timeout(pool.settings.max_wait_s):
                    await self._wait(notify)
            except TimeoutError:
                raise Refusal(
                    "queue_timeout", f"no slot came free in {pool.settings.max_wait_s:g} s"
                ) from None
        assert self.ticket.worker
        self._granted_at = self._granted_at or time.monotonic()
        return pool.backend_for(self.ticket.worker)

    def cannot_move(self, model: str) -> Unsupported | None:
        """What to tell a client that asks for `model` in mid-call, unless that means its own group."""
        with suppress(Refusal):
            if self._pool.group_for(model) == self.ticket.group:
                return None
        message = f"a call cannot move to the model {model[:100]!r}; name it in the URL of a new call"
        return Unsupported("model", message, is_error=model in self._pool.models)

    async def move(self) -> None:
        """Give up a worker that has failed. The call keeps its order, so it goes to the head of the line."""
        if worker := self.ticket.worker:
            with suppress(StoreError):
                await self._pool.store.withdraw(worker)  # Its next good health check brings it back.
        await self._pool.leave(self)
        self.ticket, self._status = replace(self.ticket, worker=None), None

    async def release(self) -> None:
        pool = self._pool
        if self._granted_at:
            held_s = time.monotonic() - self._granted_at
            pool.typical_call_s = 0.8 * (pool.typical_call_s or held_s) + 0.2 * held_s
        await pool.leave(self)

    async def _wait(self, notify: Callable[[ClientUpdate], None]) -> None:
        warned = False
        while not self.ticket.worker:
            self._moved.clear()
            if status := self._status:
                if status.refusal:
                    raise Refusal(status.refusal, reason_for(status.refusal).message)
                slots = self._pool.groups.get(self.ticket.group, Group()).slots
                typical_s = self._pool.typical_call_s
                wait_s = status.position * typical_s / slots if slots and typical_s else None
                notify(Queued(status.position, status.length, wait_s))
                if not slots and not warned:
                    warned = True
                    notify(Notice("no_worker_ready", "No model is ready yet; it may still be loading."))
            await self._moved.wait()
