"""End of speech to first audio, start of speech to interruption, and memory, with the real models."""

import asyncio
import statistics
import tempfile
import time

import numpy as np
import psutil

from gateway.base.tasks import in_background
from tests.support.clients import client
from tests.support.media import samples, shape, silence, speech
from tests.support.servers import command

QUESTIONS = ["colour", "see", "france"] * 3
INTERRUPTIONS = ["stop", "colour", "see", "france", "story"]


def voiced_span_s(pcm):
    loud = np.flatnonzero(np.abs(samples(pcm)) > 1000)
    return loud[0] / 16_000, loud[-1] / 16_000


async def stream(call, pcm, colour):
    async def camera():
        for number in range(1000):
            await call.frame(shape(colour, (640 + number % 2, 480)))
            await asyncio.sleep(0.2)

    async with in_background(camera()):
        await call.append(pcm, chunk_bytes=640, real_time=True)


async def first_audio_s(server, name, lead_s):
    async with client(server) as call:
        await call.configure()
        question = silence(lead_s) + speech(name)
        spoken_at = time.monotonic() + voiced_span_s(question)[1]
        async with in_background(stream(call, question + silence(30), "red")):
            await call.next("response.output_audio.delta")
            delay_s = time.monotonic() - spoken_at
            await call.next("response.done")
        return delay_s


async def interruption_s(server, name):
    async with client(server) as call:
        await call.configure()
        await call.type("Tell me a long story about a dragon.")
        await call.next("response.output_audio.delta")
        words = silence(0.5) + speech(name)
        spoken_at = time.monotonic() + voiced_span_s(words)[0]
        async with in_background(call.append(words, chunk_bytes=640, real_time=True)):
            await call.next("input_audio_buffer.speech_started")
            return time.monotonic() - spoken_at


async def measure(worker):
    with (
        tempfile.TemporaryDirectory() as folder,
        command(folder, "serve", "--worker", worker, timeout_s=600) as server,
    ):
        delays = [
            await first_audio_s(server, name, 0.5 + n / len(QUESTIONS)) for n, name in enumerate(QUESTIONS)
        ]
        stops = [await interruption_s(server, name) for name in INTERRUPTIONS if worker == "cascade"]
        gateway = psutil.Process(server.pid)
        megabytes = [process.memory_info().rss / 1e6 for process in (gateway, *gateway.children())]
    print(
        f"{worker}: first audio {statistics.median(delays):.2f} s ({min(delays):.2f} to {max(delays):.2f}), "
        f"interruptions {[round(1000 * s) for s in stops]} ms, "
        f"gateway {megabytes[0]:.0f} MB, worker {megabytes[1]:.0f} MB"
    )
    return statistics.median(delays)


async def first_audio():
    ours, serial = await measure("cascade"), await measure("bench.serial_cascade:SerialCascade")
    print(f"first audio, overlapped / in series: {ours / serial:.2f}")
