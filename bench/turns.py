"""Turn-taking with the built-in models, in real time.

TUNING=1 uses the other half of the utterances, and BUSY=1 keeps one core busy meanwhile.
"""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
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
WORDS_S = 2.5  # How long after speech its words may still end the reply.
SERVER_VAD, SEMANTIC_VAD = {"type": "server_vad"}, {"type": "semantic_vad"}
STARTED, STOPPED = (f"input_audio_buffer.speech_{edge}" for edge in ("started", "stopped"))


@contextmanager
def serving(worker="cascade", *flags):
    with (
        tempfile.TemporaryDirectory() as folder,
        command(folder, "serve", "--worker", worker, *flags, timeout_s=600) as server,
    ):
        spinner = subprocess.Popen([sys.executable, "-c", f"while {bool(os.environ.get('BUSY'))}: pass"])
        try:
            yield server
        finally:
            spinner.kill()


async def takes_over(server, detection, pcm, pause_s):
    """Whether the turn is ended within the pause. Only `semantic_vad` depends on the wall clock."""
    async with client(server) as call:
        await call.configure(turn_detection=detection | {"create_response": False})
        await call.append(silence(0.2) + pcm)
        await call.append(silence(pause_s), 640, real_time=detection is SEMANTIC_VAD)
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
    parts += half(utterances.DICTATIONS, TUNING)
    hesitations += [(say(*part), 0.8) for part in parts[len(hesitations) :]]
    questions = [say(*each) for each in half(utterances.QUESTIONS, TUNING)[::4]]
    with serving("cascade", "--log-format", "json") as server:
        for detection in (SERVER_VAD, SEMANTIC_VAD):
            taken = [await takes_over(server, detection, *each) for each in hesitations]
            print(f"{detection['type']}: took over in {sum(taken)} of {len(taken)} pauses")
            if detection is SEMANTIC_VAD:
                print([part for part, was_taken in zip(parts, taken, strict=True) if was_taken])
        pairs = [
            [await first_audio_s(server, detection, pcm) for detection in (SERVER_VAD, SEMANTIC_VAD)]
            for pcm in questions
        ]
        log = server.log.read_text()
    turns = [json.loads(line) for line in log.splitlines() if '"stages_ms"' in line and '"outcome"' in line]
    for name, own in (
        ("server_vad", turns[-2 * len(pairs) :: 2]),
        ("semantic_vad", turns[1 - 2 * len(pairs) :: 2]),
    ):
        stages = {stage for turn in own for stage in turn["stages_ms"]}
        print(
            name, {s: statistics.median(turn["stages_ms"].get(s, 0) for turn in own) for s in sorted(stages)}
        )
    plain, semantic = map(statistics.median, zip(*pairs, strict=True))
    slowest = max(pair[1] for pair in pairs)
    print(
        f"first audio: {semantic:.2f} s (at most {slowest:.2f}) against {plain:.2f} s: {semantic / plain:.2f}"
    )


async def interrupts(call, pcm):
    """Whether speech over a reply ends it, and after how long the reply first falls silent."""
    await call.type("Please tell me the story of a very large and very old grey elephant.")
    await call.next("response.output_audio.delta")
    await asyncio.sleep(0.3)
    began_at, silent_s = time.monotonic() + 0.2, None
    async with in_background(call.append(silence(0.2) + pcm + silence(30), 640, real_time=True)):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.2 + len(pcm) / 32_000 + WORDS_S):
                while True:
                    event = await call.next(STARTED, "gateway.ducking")
                    if silent_s is None and (event["type"] == STARTED or event.get("paused")):
                        silent_s = time.monotonic() - began_at
                    if event["type"] == STARTED:
                        return True, silent_s
    return False, silent_s


async def backchannels():
    with serving() as server:
        for name in ("BACKCHANNELS", "SHORT_WORDS", "INTERRUPTIONS"):
            outcomes = {}
            for each in half(getattr(utterances, name), TUNING):
                pcm = say(*each)
                async with client(server) as call:
                    await call.configure(turn_detection=SEMANTIC_VAD | {"create_response": False})
                    outcomes[each] = await interrupts(call, pcm)
            ended = {each: silent_s for each, (has_ended, silent_s) in outcomes.items() if has_ended}
            wrong = [each for each in outcomes if (each in ended) == (name == "BACKCHANNELS")]
            print(f"{name.lower()}: {len(ended)} of {len(outcomes)} ended the reply; wrong: {wrong}")
    for kind, is_sentence in (("a sentence", True), ("one word", False)):
        delays = [silent_s for (text, _), silent_s in ended.items() if (" " in text) == is_sentence]
        print(
            f"{kind} silences the reply after {statistics.median(delays):.2f} s, at most {max(delays):.2f} s"
        )
