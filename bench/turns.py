"""Turn-taking with the built-in models, in real time. TUNING=1 uses the other half of the utterances."""

import asyncio
import os
import random
import statistics
import tempfile
import time
from contextlib import contextmanager, suppress

from bench import utterances
from bench.first_audio import stream
from bench.utterances import half, say
from gateway.base.tasks import in_background
from tests.support.clients import client
from tests.support.media import silence
from tests.support.servers import command

TUNING = bool(os.environ.get("TUNING"))
SERVER_VAD, SEMANTIC_VAD = {"type": "server_vad"}, {"type": "semantic_vad"}
STARTED, STOPPED = (f"input_audio_buffer.speech_{edge}" for edge in ("started", "stopped"))


@contextmanager
def serving(worker="cascade", *flags):
    with (
        tempfile.TemporaryDirectory() as folder,
        command(folder, "serve", "--worker", worker, *flags, timeout_s=600) as server,
    ):
        yield server


async def takes_over(server, detection, pcm, pause_s):
    """Whether the turn is ended within the pause. Only `semantic_vad` depends on the wall clock."""
    async with client(server) as call:
        await call.configure(turn_detection=detection | {"create_response": False})
        await call.append(silence(0.2) + pcm + silence(pause_s), 640, real_time=detection is SEMANTIC_VAD)
        await call.send("session.heartbeat")
        await call.next("session.heartbeat_ack")
        return bool(call.all(STOPPED))


async def first_audio_s(server, detection, pcm):
    async with client(server) as call:
        await call.configure(turn_detection=detection, max_output_tokens=20)
        ended_at = time.monotonic() + 0.3 + len(pcm) / 32_000
        async with in_background(stream(call, silence(0.3) + pcm + silence(30), "red")):
            await call.next("response.output_audio.delta")
            delay_s = time.monotonic() - ended_at
        await call.send("response.cancel")
        await call.finish()
        return delay_s


async def turn_ends():
    chance = random.Random(1)
    # A comma gives the first part the tune of a sentence that goes on.
    parts = [(f"{text.partition('|')[0]},", voice) for text, voice in half(utterances.HESITATIONS, TUNING)]
    hesitations = [(say(*part), chance.uniform(0.5, 1.5)) for part in parts]
    questions = [say(*each) for each in half(utterances.QUESTIONS, TUNING)]
    with serving() as server:
        for detection in (SERVER_VAD, SEMANTIC_VAD):
            taken = [await takes_over(server, detection, *each) for each in hesitations]
            print(f"{detection['type']}: took over in {sum(taken)} of {len(taken)} pauses")
            if TUNING and detection is SEMANTIC_VAD:
                print([part for part, was_taken in zip(parts, taken, strict=True) if was_taken])
        pairs = [
            [await first_audio_s(server, detection, pcm) for detection in (SERVER_VAD, SEMANTIC_VAD)]
            for pcm in questions
        ]
    plain, semantic = map(statistics.median, zip(*pairs, strict=True))
    slowest = max(pair[1] for pair in pairs)
    print(
        f"first audio: {semantic:.2f} s (at most {slowest:.2f}) against {plain:.2f} s: {semantic / plain:.2f}"
    )


async def interrupts(call, pcm):
    """Whether speech over a reply ends it, and after how long."""
    await call.type("Tell me when you see a very large and very old grey elephant")  # A fixed reply of 5 s.
    await call.next("response.done")
    began_at = time.monotonic() + 0.2
    async with in_background(call.append(silence(0.2) + pcm + silence(30), 640, real_time=True)):
        with suppress(TimeoutError):
            while (event := await call.next(STARTED, "gateway.ducking", timeout_s=3)).get("soft"):
                pass
            if event["type"] == STARTED:
                return time.monotonic() - began_at
    return None


async def backchannels():
    with serving() as server:
        for name in ("BACKCHANNELS", "INTERRUPTIONS"):
            outcomes = {}
            for each in half(getattr(utterances, name), TUNING):
                pcm = say(*each)
                async with client(server) as call:
                    await call.configure(turn_detection=SEMANTIC_VAD | {"create_response": False})
                    outcomes[each] = await interrupts(call, pcm)
                await asyncio.sleep(0.1)
            delays = [delay for delay in outcomes.values() if delay]
            wrong = [each for each, delay in outcomes.items() if bool(delay) == (name == "BACKCHANNELS")]
            print(f"{name.lower()}: {len(delays)} of {len(outcomes)} ended the reply; wrong: {wrong}")
        print(f"an interruption ends the reply after {statistics.median(delays):.2f} s")
