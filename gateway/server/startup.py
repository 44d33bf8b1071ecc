"""Puts a gateway's parts together from its settings, and takes them apart again."""

import asyncio
import importlib
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import lru_cache, partial

from gateway.base.errors import first_cause
from gateway.base.fleet import Fleet
from gateway.base.metrics import Metrics
from gateway.base.settings import Settings
from gateway.base.tasks import in_background
from gateway.base.tenants import Tenants
from gateway.base.worker_spec import parse_spec
from gateway.calls.registry import CallRegistry
from gateway.links.base import LinkOptions
from gateway.links.companion import Companion
from gateway.links.schemes import make_endpoint
from gateway.pool.choice import open_store
from gateway.pool.pool import Pool
from gateway.pool.valkey import ValkeyStore
from gateway.protocols.inline import read_reference
from gateway.recording.archive import Archive
from gateway.reporting.queue import SqliteQueue, ValkeyQueue
from gateway.reporting.traces import open_provider
from gateway.reporting.webhooks import Webhooks
from gateway.worker.children import children, companion_child


@asynccontextmanager
async def open_registry(settings: Settings) -> AsyncIterator[tuple[CallRegistry, Fleet]]:
    tenants, metrics = Tenants(settings), Metrics()
    options = LinkOptions(settings.worker_secret, read_reference(settings.reference_audio))
    endpoint_for = lru_cache(maxsize=4096)(partial(make_endpoint, options=options))
    specs = [parse_spec(text) for text in settings.workers]
    for spec in specs:
        if not spec.is_child:
            endpoint_for(spec.target)  # A malformed URL is an error now, not at the first call.
    if settings.mcp:  # Importing it takes seconds, for which no call should wait.
        await asyncio.to_thread(importlib.import_module, "gateway.mcp.client")
    async with AsyncExitStack() as stack:
        stack.push_async_callback(options.aclose)
        store = await stack.enter_async_context(aclosing(open_store(settings.store)))
        archive = None
        if settings.record:
            archive = Archive(settings.record, settings.record_max_mb, settings.record_max_days)
            stack.push_async_callback(asyncio.to_thread, archive.close)
        fleet = Fleet(await stack.enter_async_context(children(specs)), settings.workers_file, endpoint_for)
        pool = Pool(store, fleet.specs, settings, endpoint_for)
        companion = Companion(await stack.enter_async_context(companion_child(settings.companion)), options)
        await companion.probe()
        if traces := open_provider():
            stack.push_async_callback(asyncio.to_thread, traces.shutdown)
        tracer = traces.get_tracer("duplex-gateway") if traces else None
        queue = (
            ValkeyQueue(store) if isinstance(store, ValkeyStore) else SqliteQueue(settings.webhook_queue_path)
        )
        await stack.enter_async_context((webhooks := Webhooks(tenants, metrics, queue)).running())
        checks = [store.warn_of_eviction()] if isinstance(store, ValkeyStore) else []
        try:
            async with in_background(pool.run(), metrics.watch_loop(), *checks), asyncio.TaskGroup() as tasks:
                registry = CallRegistry(
                    settings, pool, metrics, archive, tasks, tenants, webhooks, tracer, companion
                )
                try:
                    yield registry, fleet
                finally:
                    for call in registry.calls.values():
                        call.end("server_shutdown")
        except ExceptionGroup as failures:
            raise first_cause(failures) from None
