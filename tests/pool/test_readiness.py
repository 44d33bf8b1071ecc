import asyncio

import pytest

from gateway.models.echo import Echo
from tests.support.clients import client
from tests.support.servers import gateway_for, until
from tests.support.stores import StoreServer


@pytest.mark.logs_error("the store is unreachable")
async def test_after_a_restart_of_the_store_the_gateway_is_ready_only_once_it_takes_calls():
    with StoreServer() as store:
        async with gateway_for(Echo(), store=store.url) as server:
            pool = server.registry.pool
            groups, refused = pool.store.groups, asyncio.Event()

            async def slow_groups():
                try:
                    found = await groups()
                except Exception:
                    refused.set()
                    raise
                await asyncio.sleep(0.2)
                return found

            pool.store.groups = slow_groups
            store.kill()
            await until(lambda: refused.is_set() and not server.app.ready)
            store.start()
            await until(lambda: server.app.ready)
            async with client(server, first=None) as call:
                assert (await call.next("session.created", "error"))["type"] == "session.created"
