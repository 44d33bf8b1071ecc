"""The real call runner, session and pool on a stepped clock, against workers that fail at random."""

import asyncio
import random
import struct
import time
from collections import Counter
from contextlib import asynccontextmanager
from unittest import mock

import pytest

from duplex import Capabilities, Open, Unit
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Done, Output
from gateway import Settings
from gateway.base.metrics import Metrics
from gateway.base.tasks import in_background
from gateway.base.tenants import ANYONE, Tenants
from gateway.base.worker_spec import WorkerSpec
from gateway.calls.registry import CallRegistry
from gateway.calls.rights import Rights
from gateway.links.base import LinkError
from gateway.pool.memory import MemoryStore
from gateway.pool.pool import Pool
from gateway.reporting.account import Account
from tests.support.virtual_time import run_stepped

SETTINGS = Settings(worker_timeout_s=3, turn_model="")
METRICS = Metrics()


class Worker:
    """Says back the first bytes of each unit, which name its call and its second."""

    starts_late = False

    def __init__(self, name, chance, processed):
        self.name, self.chance, self.processed = name, chance, processed
        self.capabilities = Capabilities(slots=chance.randint(1, 2), context_tokens=chance.choice([None, 40]))
        self.links, self.state = [], "well"

    def describe(self, capabilities):
        return self.name

    async def probe(self):
        if self.state in ("dead", "frozen"):
            raise LinkError(self.name, self.state)
        return self.capabilities

    @asynccontextmanager
    async def connect(self):
        await asyncio.sleep(self.chance.random() / 20)
        await self.probe()
        self.links.append(link := Link(self))
        assert len(self.links) <= self.capabilities.slots, "overbooked"
        try:
            yield link
        finally:
            try:
                await asyncio.sleep(self.chance.random() / 5)  # The model takes a while to let go.
            finally:
                self.links.remove(link)

    async def misbehave(self):
        for _ in range(self.chance.randint(0, 3)):
            await asyncio.sleep(self.chance.random() * 6)
            self.state = self.chance.choice(["dead", "frozen", "hung"])
            for link in self.links if self.state == "dead" else ():
                link.inbox.put_nowait(None)
                link.lost = True
            await asyncio.sleep(self.chance.random() * 6)
            self.state = "well"


class Link:
    def __init__(self, worker):
        self.worker, self.capabilities = worker, worker.capabilities
        self.inbox, self.answers, self.lost, self.units = asyncio.Queue(), [], False, None

    async def send(self, request):
        if isinstance(request, Open):
            self.units = 0
        elif isinstance(request, Unit):
            self.units += 1
            assert 13 * self.units <= (self.capabilities.context_tokens or 10**6), "context overflow"
            self.inbox.put_nowait(request)

    async def receive(self):
        unit = None if self.answers else await self.inbox.get()
        await asyncio.sleep(self.worker.chance.random() * 0.4)
        while self.worker.state != "well" and not self.lost:
            await asyncio.sleep(0.5)
        if self.lost:
            raise LinkError(self.worker.name, "killed")
        if unit:
            self.worker.processed.add(struct.unpack("<hh", unit.pcm[:4]))
            spoken = [] if unit.force_listen else [Output(unit.epoch, unit.pcm[:4], unit=unit.index)]
            self.answers = [*spoken, Done(unit.index)]
        return self.answers.pop(0)


def new_call(pool, call_id):
    with mock.patch("gateway.calls.registry.packaged_model", lambda: None):
        registry = CallRegistry(SETTINGS, pool, METRICS, None, None, Tenants(SETTINGS))
    registry.spawn = lambda job: job.close()  # The caller runs it.
    return registry.start_call(Account(id=call_id), Rights(), None, ANYONE, None)


async def caller(number, pool, chance, processed):
    await asyncio.sleep(chance.random() * 4)
    call = new_call(pool, f"call_{number}")
    seconds, news, interrupts = chance.randint(2, 7), [], chance.random() < 0.3

    async def speak():
        for second in range(seconds):
            await asyncio.sleep(1)
            await call.submit(ev.Audio(struct.pack("<hh", number, second) * 8000))
            if interrupts and chance.random() < 0.4:
                await asyncio.sleep(chance.random() / 2)
                await call.submit(ev.Interrupt("barge_in"))
        while not call.admitted:
            await asyncio.sleep(0.5)
        await call.submit(ev.Close())

    async def cut():
        await asyncio.sleep(chance.random() * 10 if chance.random() < 0.25 else 10**6)
        call.end("connection_lost")

    running = asyncio.create_task(call.run())
    async with in_background(speak(), cut()):
        while not news or not isinstance(news[-1], fx.Ended):
            news.append(await call.next_update())
    await running
    heard = [struct.unpack("<hh", each.pcm) for each in news if isinstance(each, fx.Speech)]
    everything = [(number, second) for second in range(seconds)]
    assert heard == sorted(set(heard)) and set(heard) <= set(everything), "repeated, or from another call"
    warnings = [each.code for each in news if isinstance(each, fx.Notice)]
    ending = "close_timeout" if "close_timeout" in warnings else news[-1].reason
    assert ending in ("client_closed", "connection_lost", "worker_failed", "worker_busy", "close_timeout")
    if ending == "client_closed":
        assert set(everything) <= processed, "microphone audio was lost"
        assert interrupts or heard == everything, "speech was lost"
    return [ending, *set(warnings)]


async def schedule(seed):
    chance, processed = random.Random(seed), set()
    workers = {url: Worker(url, chance, processed) for url in ["ws://a", "ws://b"][: chance.randint(1, 2)]}
    store = MemoryStore(time.monotonic)
    pool = Pool(store, list(map(WorkerSpec, workers)), SETTINGS, workers.get)
    async with (
        asyncio.timeout(600),
        in_background(pool.run(), *(worker.misbehave() for worker in workers.values())),
    ):
        outcomes = await asyncio.gather(
            *(caller(n, pool, chance, processed) for n in range(chance.randint(2, 4)))
        )
        assert not any(group.busy or group.waiting for group in (await store.groups()).values()), "a leak"
        assert not any(worker.links for worker in workers.values())
    assert len(asyncio.all_tasks()) == 1
    return [word for outcome in outcomes for word in outcome]


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_no_schedule_of_faults_loses_repeats_crosses_or_leaks(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 250):
        try:
            seen.update(run_stepped(schedule(seed)))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(seen["worker_lost"], seen["context_rollover"], seen["connection_lost"]) > 30, seen
    assert seen["client_closed"] > 20 * (
        seen["worker_failed"] + seen["worker_busy"] + seen["close_timeout"]
    ), seen
