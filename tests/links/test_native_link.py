import asyncio
import time

from gateway.base.tasks import race
from gateway.links.base import LinkOptions
from gateway.links.native import PING_TIMEOUT_S, NativeEndpoint
from gateway.models.echo import Echo
from tests.support.network import Relay
from tests.support.servers import worker


async def test_a_gateway_that_stalls_while_it_pings_keeps_its_worker():
    async with (
        worker(Echo()) as served,
        Relay(served.url.removeprefix("ws://"), delay_s=0.05) as relay,
        NativeEndpoint(relay.url, LinkOptions()).connect() as link,
    ):
        ping, pings = link._socket.ping, asyncio.Queue()

        async def ping_and_stall():
            pings.put_nowait(None)
            asyncio.get_running_loop().call_later(0.01, time.sleep, PING_TIMEOUT_S + 0.1)
            return await ping()

        async def two_pings():
            for _ in range(2):
                await pings.get()

        link._socket.ping = ping_and_stall
        await race(link.receive(), two_pings())
        assert link._socket.latency > PING_TIMEOUT_S
