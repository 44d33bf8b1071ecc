"""Gives calls their slots: by priority, and then first come, first served."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from duplex.contract import Capabilities
from duplex.errors import CallError
from gateway.base.settings import Settings
from gateway.base.tasks import in_background
from gateway.base.worker_spec import WorkerSpec
from gateway.links.base import LinkError, WorkerEndpoint
from gateway.pool.store import RENEW_S, Group, Listing, Store, StoreError

if TYPE_CHECKING:
    from gateway.pool.lease import Lease

log = logging.getLogger(__name__)

# While a caller waits, the store is asked this often whether another gateway has freed a slot.
POLL_S = 0.2
PROBE_S = 0.5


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
        self.unnamed_model = "default"
        self.on_worker_ready: Callable[[Capabilities], object] = lambda model: None
        self._specs = specs
        self._endpoint_for = endpoint_for
        self._targets = {spec.identity: spec.target for spec in specs}
        self._leases: dict[str, Lease] = {}
        # Those who wait for the store together share one request, or a slow store would make them queue.
        self._entering: dict[Lease, None] = {}  # In order of arrival.
        self._leaving: set[str] = set()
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

    @property
    def loading_progress(self) -> str:
        told = (self.endpoint_for(spec.target).loading_progress() for spec in self._specs)
        return next(filter(None, told), "")

    def endpoint_for(self, worker: str) -> WorkerEndpoint:
        return self._endpoint_for(self._targets.get(worker, worker))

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
        async with in_background(*map(self._watch, self._specs)):
            while True:
                self._changed.clear()
                await self._sync()
                waiting = any(not lease.ticket.worker for lease in self._leases.values())
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_S if waiting else RENEW_S):
                        await self._changed.wait()

    def lease_of(self, call_id: str) -> "Lease | None":
        return self._leases.get(call_id)

    async def enter(self, lease: "Lease") -> None:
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
        endpoint = self.endpoint_for(spec.target)
        was_up: bool | None = None
        while True:
            with suppress(StoreError):
                try:
                    capabilities = await endpoint.probe()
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
                        log.info("worker %s is ready: %s", endpoint.name, endpoint.describe(capabilities))
                        self.on_worker_ready(capabilities)
                        self._changed.set()
                    was_up = True
                except LinkError as error:
                    if error.is_draining and was_up:  # It is draining, or finishing with a call.
                        await self.store.withdraw(spec.identity)
                        await asyncio.sleep(PROBE_S)
                        continue
                    if was_up or (was_up is None and not endpoint.starts_late):
                        log.warning("%s. Check --worker and that it is running. Retrying.", error)
                        await self.store.withdraw(spec.identity)
                        self._changed.set()
                    was_up = False
            await asyncio.sleep(RENEW_S if was_up else PROBE_S)
