"""What a long line costs, on a stepped clock."""

import asyncio
import time
from collections import defaultdict
from itertools import pairwise

from duplex.effects import Queued
from gateway import Settings
from gateway.base.tasks import in_background
from gateway.pool.lease import POSITION_UPDATE_S, Lease
from gateway.pool.memory import MemoryStore
from gateway.pool.pool import Pool
from tests.support.virtual_time import run_stepped


def test_a_caller_hears_only_of_their_own_place_and_at_a_bounded_rate():
    news = defaultdict(list)

    async def wait(lease, number):
        def note(update):
            if isinstance(update, Queued):
                news[number].append((time.monotonic(), update.position))

        await asyncio.sleep(number / 100)
        await lease.endpoint(note)

    async def line():
        pool = Pool(MemoryStore(time.monotonic), [], Settings(max_waiting=1000), None)
        leases = [Lease(pool, f"call_{number}", None) for number in range(1000)]
        async with in_background(pool.run(), *map(wait, leases, range(1000))):
            await asyncio.sleep(15)
            assert [[place for _, place in news[number]] for number in range(1000)] == [
                [place] for place in range(1, 1001)
            ]
            for lease in leases[:300]:
                await lease.release()
                await asyncio.sleep(0.01)
            await asyncio.sleep(2)

    run_stepped(line())
    assert [news[number][-1][1] for number in range(300, 1000)] == [*range(1, 701)]
    assert all(
        later[0] - earlier[0] >= POSITION_UPDATE_S
        for each in news.values()
        for earlier, later in pairwise(each)
    )
