"""Checks the health of the workers that the operator has named, and lists the healthy ones in the store."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from duplex.contract import Capabilities
from gateway.base.tasks import race
from gateway.base.worker_spec import WorkerSpec
from gateway.links.base import LinkError, WorkerEndpoint
from gateway.pool.store import RENEW_S, Listing, Store, StoreError

log = logging.getLogger(__name__)

PROBE_S = 0.5


class Workers:
    def __init__(
        self,
        store: Store,
        specs: Sequence[WorkerSpec],
        endpoint_for: Callable[[str], WorkerEndpoint],
        fills: bool,
    ) -> None:
        self.specs = specs
        self.on_change: Callable[[], object] = lambda: None
        self.on_ready: Callable[[Capabilities], object] = lambda model: None
        self.unnamed_model = "default"
        self._store, self._endpoint_for, self._fills = store, endpoint_for, fills
        self._known = {
            spec.identity: spec for spec in specs
        }  # A removed one stays, for the calls that it has.
        self._retired = {spec.identity for spec in specs if spec.drains}
        self._is_up: dict[str, bool] = {}
        self._replaced = asyncio.Event()

    def replace(self, specs: Sequence[WorkerSpec]) -> None:
        self.specs = specs
        self._known |= {spec.identity: spec for spec in specs}
        self._retired = self._known.keys() - {spec.identity for spec in specs if not spec.drains}
        self._replaced.set()
        self._replaced = asyncio.Event()

    async def until(self, worker: str, is_retired: bool) -> None:
        while self.is_retired(worker) != is_retired:
            await self._replaced.wait()

    def is_retired(self, worker: str) -> bool:
        """It has been removed from the workers file, or is being drained."""
        return worker in self._retired

    def endpoint(self, worker: str) -> WorkerEndpoint:
        return self._endpoint_for(self._known[worker].target if worker in self._known else worker)

    def label(self, worker: str) -> str:
        """Its name in metrics. Any part of a URL but the host and port may hold a secret."""
        spec, parts = self._known.get(worker), urlsplit(worker)
        return (spec and spec.name) or parts.netloc or f"process-{parts.path.rpartition('/')[2]}"

    @property
    def states(self) -> dict[str, tuple[bool, bool]]:
        """By each one's label, whether it is up, and whether it is being drained."""
        return {
            self.label(spec.identity): (self._is_up.get(spec.identity, False), spec.drains)
            for spec in self.specs
        }

    async def run(self) -> None:
        while True:
            replaced = self._replaced
            await race(replaced.wait(), *(self._watch(spec, order) for order, spec in enumerate(self.specs)))
            for worker in self._retired:
                with suppress(StoreError):  # Then the listing expires by itself.
                    await self._store.withdraw(worker)
            self.on_change()

    async def _watch(self, spec: WorkerSpec, order: int) -> None:
        """A health check takes no slot."""
        endpoint, store, worker = self._endpoint_for(spec.target), self._store, spec.identity
        while True:
            was_up = self._is_up.get(worker)
            with suppress(StoreError):
                try:
                    capabilities = await endpoint.probe()
                    if not spec.drains:
                        slots, fill_order = spec.slots or capabilities.slots, order if self._fills else None
                        await store.register_workers(
                            [Listing(worker, spec.model, slots, spec.overflow_after_s, fill_order)]
                        )
                    if not was_up:
                        self.unnamed_model = self.unnamed_model if spec.model else capabilities.name
                        log.info("worker %s is ready: %s", endpoint.name, endpoint.describe(capabilities))
                        self.on_ready(capabilities)
                        self.on_change()
                    self._is_up[worker] = True
                except LinkError as error:
                    if error.is_draining and was_up:  # It is draining, or finishing with a call.
                        await store.withdraw(worker)
                        await asyncio.sleep(PROBE_S)
                        continue
                    if was_up or (was_up is None and not endpoint.starts_late):
                        log.warning("%s. Check --worker and that it is running. Retrying.", error)
                        await store.withdraw(worker)
                        self.on_change()
                    self._is_up[worker] = False
            await asyncio.sleep(RENEW_S if self._is_up.get(worker) else PROBE_S)
