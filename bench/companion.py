"""What the companion costs a call, how soon its captions come, and how many calls it serves."""

import asyncio
import os
import tempfile
import time
from contextlib import contextmanager

import numpy as np
import psutil
from msgspec.structs import replace

from bench.calls import AUDIO, measure, p99_ms
from bench.media import conversation
from bench.servers import CORES, ours
from bench.utterances import QUESTIONS, VOICES, say
from gateway.models.echo import Echo
from tests.support.clients import client
from tests.support.media import silence
from tests.support.servers import ROOT, command

CAPTION = "conversation.item.input_audio_transcription.completed"
TURN_EVERY_S, TURNS, CAPTION_WITHIN_S = 12, 3, 2
os.environ["PYTHONPATH"] = str(ROOT)  # For a worker that runs in another folder.


class Accompanied(Echo):
    def __init__(self):
        super().__init__()
        self.capabilities = replace(self.capabilities, wants_companion=True)


class Listener(Accompanied):
    async def listen(self, unit):
        yield {}


@contextmanager
def companion_on_one_core():
    """The benchmark's client shares that core, so the companion gives way to it."""

    def place():
        os.sched_setaffinity(0, CORES[-1:])
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))

    with (
        tempfile.TemporaryDirectory() as folder,
        command(folder, "worker", "--model", "companion", preexec_fn=place, timeout_s=600) as served,
    ):
        yield served


async def companion_cost():
    works = [AUDIO._replace(sound=conversation)] * 20
    with companion_on_one_core() as served:
        for _ in range(3):
            found, process = {}, psutil.Process(served.pid)
            for name in ("off", served.url):
                with ours("--worker", "bench.companion:Accompanied", "--companion", name) as server:
                    process.cpu_percent()
                    found[name], busy = await measure(server, works), process.cpu_percent()
            alone, beside = (p99_ms(each.delays_s) for each in found.values())
            print(
                f"a unit's p99 delay with the companion {busy:.0f}% busy: {beside:.1f} ms "
                f"against {alone:.1f} ms, {beside / alone:.2f}x; "
                f"the gateway's CPU: {found[served.url].cpu_ms / found['off'].cpu_ms:.2f}x"
            )


async def _caption_delays(server, place, count):
    """From the last sound of each question."""
    delays, ended = [], asyncio.Queue()

    async def talk(call):
        await asyncio.sleep(TURN_EVERY_S * place / count)
        for turn in range(TURNS):
            number = place * TURNS + turn
            question = say(QUESTIONS[number % len(QUESTIONS)], VOICES[number % 2])
            await call.append(question, 640, real_time=True)
            ended.put_nowait(time.monotonic())
            await call.append(silence(TURN_EVERY_S)[len(question) :], 640, real_time=True)

    async with client(server) as call, asyncio.TaskGroup() as tasks:
        await call.configure()
        tasks.create_task(talk(call))
        while len(delays) < TURNS:
            await call.next(CAPTION, timeout_s=120)
            delays.append(time.monotonic() - await ended.get())
    return delays


async def captions():
    with (
        companion_on_one_core() as served,
        ours("--worker", "bench.companion:Listener", "--companion", served.url) as server,
    ):
        for number in range(2 * len(QUESTIONS)):
            say(QUESTIONS[number // 2], VOICES[number % 2])
        for count in (4, 12, 16, 20, 24, 32):
            delays = np.concatenate(
                await asyncio.gather(*(_caption_delays(server, at, count) for at in range(count)))
            )
            print(
                f"{count} calls: a caption takes {np.median(delays):.2f} s, and at most {delays.max():.2f} s"
            )
            if delays.max() > CAPTION_WITHIN_S:
                break
        print(f"the companion's memory: {psutil.Process(served.pid).memory_info().rss / 1e6:.0f} MB")
