"""Gives calls their slots: by priority, and then first come, first served."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from duplex.errors import CallError
from gateway.base.settings import Settings
from gateway.base.tasks import in_background
from gateway.base.worker_spec import WorkerSpec
from gateway.links.base import WorkerEndpoint
from gateway.pool.store import RENEW_S, Group, Store, StoreError
from gateway.pool.workers import Workers

if TYPE_CHECKING:
    from gateway.pool.lease import Lease

log = logging.getLogger(__name__)

# While a caller waits, the store is asked this often whether another gateway has freed a slot.
POLL_S = 0.2


class Pool:
    def __init__(
        self,
        store: Store,
        specs: Sequence[WorkerSpec],
        settings: Settings,
        endpoint_for: Callable[[str], WorkerEndpoint],
    ) -> None:
        self.groups: dict[str, Group] = {}
        self.store_reachable = True
        self.was_ready = False  # Until then, a missing worker is taken to be loading.
        self.store = store
        self.settings = settings
        self.own_url = settings.own_url
        self.typical_call_s: float | None = None
        self.workers = Workers(store, specs, endpoint_for, settings.fill_workers)
        self._leases: dict[str, Lease] = {}
        # Those who wait for the store together share one request, or a slow store would make them queue.
        self._entering: dict[Lease, None] = {}  # In order of arrival.
        self._leaving: set[str] = set()
        self._changed = asyncio.Event()
        self.workers.on_change = self._changed.set
        # A release must not be overtaken by a renewal that was prepared before it.
        self._store_lock = asyncio.Lock()

    @property
    def ready(self) -> bool:
        return self.store_reachable and any(group.slots for group in self.groups.values())

    @property
    def models(self) -> list[str]:
        """The names of all groups. The unnamed group is ""."""
        return list(dict.fromkeys([*(spec.model for spec in self.workers.specs), *sorted(self.groups)]))

    @property
    def loading_progress(self) -> str | None:
        """None unless a child process is still loading its model. Of other workers that cannot be known."""
        endpoints = (self.workers.endpoint(spec.identity) for spec in self.workers.specs)
        told = [endpoint.loading_progress() for endpoint in endpoints if endpoint.starts_late]
        return max(told) if told and not self.was_ready else None

    def slots_of(self, group: str) -> int:
        return self.groups.get(group, Group()).slots

    def first_named_group(self, model: str | None) -> str:
        """For a caller who came while no worker was known, and so was queued in the unnamed group."""
        named = [name for name, group in self.groups.items() if group.slots]
        if "" in named or any(not spec.model for spec in self.workers.specs):
            return ""
        return model if model and model in named else next(iter(named), "")

    def has_queue(self, group: str) -> bool:
        return self.groups.get(group, Group()).waiting > 0

    def group_for(self, model: str | None) -> str:
        groups = self.models or [""]
        if model in groups:
            return model or ""
        if "" in groups:
            return ""
        if model and len(groups) > 1:
            raise CallError(
                "model_not_found", f"there is no model {model!r}; choose from {', '.join(groups)}", "model"
            )
        return groups[0]

    async def run(self) -> None:
        async with in_background(self.workers.run()):
            while True:
                self._changed.clear()
                await self._sync()
                waiting = any(not lease.ticket.worker for lease in self._leases.values())
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_S if waiting else RENEW_S):
                        await self._changed.wait()

    def lease_of(self, call_id: str) -> "Lease | None":
        return self._leases.get(call_id)

    async def enter(self, lease: "Lease", worker: str | None = None) -> None:
        """With a `worker`, the lease changes to that one, on which a slot is held for it."""
        if worker:
            async with self._store_lock:  # The answer to a renewal under way would undo the change.
                lease.ticket = replace(lease.ticket, worker=worker)
        self._leases[lease.ticket.id] = lease
        self._entering[lease] = None
        await self._flush(lease)

    async def leave(self, lease: "Lease") -> None:
        if self.let_go(lease):
            self._leaving.add(lease.ticket.id)
            await self._flush(lease)
            if (
                lease.ticket.worker
            ):  # A free slot cannot wait for the next poll. A free place in the queue can.
                self._changed.set()

    def let_go(self, lease: "Lease") -> bool:
        """Stop renewing a ticket, and leave it in the store. False if that had been done."""
        self._entering.pop(lease, None)
        return self.lease_of(lease.ticket.id) is lease and bool(self._leases.pop(lease.ticket.id))

    async def _flush(self, own: "Lease") -> None:
        """An unreachable store is skipped, or every caller would wait out a timeout in turn."""
        async with self._store_lock:
            leaving, entering = set(self._leaving), list(self._entering)
            if own not in self._entering and own.ticket.id not in leaving:
                return
            if leaving and self.store_reachable:
                with suppress(StoreError):  # Then the tickets expire by themselves.
                    await self.store.release(*leaving)
            self._leaving -= leaving
            if entering and self.store_reachable:
                await self._renew(entering)
            for lease in entering:
                self._entering.pop(lease, None)

    async def _sync(self) -> None:
        async with self._store_lock:
            await self._renew(list(self._leases.values()))
        with suppress(StoreError):
            self.groups = await self.store.groups()
            self.was_ready |= self.ready

    async def _renew(self, leases: list["Lease"]) -> None:
        try:
            statuses = await self.store.sync([lease.ticket for lease in leases])
            if not self.store_reachable:  # It may have restarted, and then our old groups say ready too soon.
                self.groups = await self.store.groups()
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
