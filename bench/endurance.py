"""Memory after long calls and after many, failover time, and the cost of admission as the pool grows."""

import signal
import statistics
import tempfile
import time
from contextlib import ExitStack, aclosing

from bench.media import jpeg, talk
from bench.servers import megabytes, ours
from gateway.base.tasks import in_background
from gateway.pool.memory import MemoryStore
from gateway.pool.store import Listing, Ticket
from gateway.pool.valkey import GRACE_S, ValkeyStore
from tests.support.clients import client
from tests.support.servers import command
from tests.support.stores import StoreServer


async def talk_for(server, seconds):
    """Sent fast, with two frames a second. Returns the memory just before it hangs up."""
    second = talk()[:32_000]

    async def speak():
        for _ in range(seconds):
            for half in (0, 1):
                await call.frame(jpeg("480p", half / 4))
                await call.append(second[16_000 * half :][:16_000], 16_000)

    async with client(server) as call:
        await call.configure()
        async with in_background(speak()):
            for _ in range(seconds):
                await call.next("response.output_audio.delta")
                call.events.clear()
        return megabytes(server)


async def memory():
    with ours() as server:
        short, long = await talk_for(server, 360), await talk_for(server, 3600)
        print(f"memory: {short:.0f} MB after 6 minutes, {long:.0f} MB after 60, {long / short:.2f}x")
        sizes = [await talk_for(server, 1) for _ in range(1000)]
        print(
            f"  {sizes[9]:.0f} MB after 10 short calls, "
            f"{sizes[-1]:.0f} MB after 1,000, {sizes[-1] / sizes[9]:.2f}x"
        )


async def failover():
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            workers = [stack.enter_context(command(folder, "worker", "--model", "echo")) for _ in range(2)]
            # Of two idle workers, the one whose URL sorts first gets the call.
            workers.sort(key=lambda worker: worker.url)
            with ours(*(f"--worker={worker.url}" for worker in workers)) as server:
                async with client(server) as call:
                    await call.configure()
                    await call.append(talk()[:32_000])
                    await call.next("response.output_audio.delta")
                    workers[0].send_signal(fault)
                    started = time.monotonic()
                    await call.append(talk()[:32_000])
                    await call.next("response.output_audio.delta")
                    assert "worker_lost" in call.warnings()
                    print(f"after {fault.name}, another worker answers in {time.monotonic() - started:.2f} s")


async def claim_us(store, slots):
    """One call leaves, the head of the line takes its slot, and a new caller joins."""
    await store.register_workers([Listing(f"ws://worker-{number}", "", 4) for number in range(slots // 4)])
    tickets = [Ticket(f"call_{number}", "", 10**6) for number in range(slots + slots // 10 + 1000)]
    for first in range(0, len(tickets) - 1000, 100):
        await store.sync(tickets[first : first + 100])
    times = []
    for leaving, joining in zip(tickets, tickets[-1000:], strict=False):
        started = time.perf_counter()
        await store.release(leaving.id)
        (standing,) = await store.sync([joining])
        times.append(time.perf_counter() - started)
        assert standing.position == slots // 10
    return 1e6 * statistics.median(times)


async def in_valkey(slots):
    clock = [1000.0]
    with StoreServer() as server:
        async with aclosing(ValkeyStore(server.url, lambda: clock[0])) as store:
            while clock[0] <= 1000 + GRACE_S:
                await store.groups()
                clock[0] += 1
            return await claim_us(store, slots)


async def admission():
    for name, run in (
        ("memory", lambda slots: claim_us(MemoryStore(lambda: 0), slots)),
        ("Redis", in_valkey),
    ):
        small, large = await run(1000), await run(10_000)
        print(
            f"a claim in {name}: {small:.0f} us at 1,000 slots and 100 waiting, "
            f"{large:.0f} us at ten times that, {large / small:.2f}x"
        )
