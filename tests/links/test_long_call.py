"""A long video call from the OpenAI SDK, over WebSocket, to vLLM-Omni's own server code."""

import asyncio
import base64
import random
import time
from collections import defaultdict

import numpy as np
import pytest
from openai import AsyncOpenAI

from gateway.base.tasks import in_background
from tests.support import long_call
from tests.support.clients import b64
from tests.support.media import DATA, near, pieces, samples, solid
from tests.support.model_servers import VllmOmni
from tests.support.servers import gateway


def colour(second):
    return second % 16 * 16, second // 16 * 6, 128


async def speak(connection):
    chance, started = random.Random(1), time.monotonic()
    for tenth, piece in enumerate(pieces(long_call.microphone(24_000), 4800)):
        await asyncio.sleep(
            started + (tenth + 1) / 10 + chance.uniform(0, long_call.JITTER_S) - time.monotonic()
        )
        if tenth % 2 == 0:
            image = b64(solid(colour(tenth // 10), (640, 480)))
            await connection.send(
                {"type": "input_video_frame.append", "image": image, "timestamp_ms": 100 * tenth}
            )
        await connection.input_audio_buffer.append(audio=b64(piece))
    await connection.send({"type": "session.close"})


@pytest.mark.timeout(long_call.SECONDS + 120)
async def test_every_second_arrives_once_and_every_answer_whole():
    audio, words, statuses = defaultdict(bytes), defaultdict(list), []
    async with (
        VllmOmni(**long_call.PEER_OPTIONS).running() as peer,
        gateway(peer.url, reference_audio=DATA / "q_see.wav") as server,
        AsyncOpenAI(base_url=f"{server.http}/v1", api_key="unused") as sdk,
        sdk.realtime.connect(model="gpt-realtime") as connection,
        in_background(speak(connection)),
    ):
        async for event in connection:
            assert event.type not in ("error", "gateway.warning"), event
            answer = len(statuses)
            if event.type == "response.output_audio.delta":
                audio[answer] += base64.b64decode(event.delta)
            elif event.type == "response.output_audio_transcript.delta":
                words[answer] += event.delta.split()
                if long_call.is_interrupted(answer) and len(words[answer]) == 2:
                    await connection.response.cancel()
            elif event.type == "response.done":
                statuses.append(event.response.status)
        (session,) = await peer.sessions()

    units = session["units"]
    assert len(units) == long_call.SECONDS
    long_call.check_every_second_came_once(units)
    assert all(
        near(frame["colour"], colour(k), 5) for k, unit in enumerate(units) for frame in unit["frames"]
    )
    assert statuses == ["completed", "cancelled", "completed"] * long_call.CYCLES
    for answer in long_call.ANSWERS:
        count, seconds = (2, 2) if long_call.is_interrupted(answer) else (long_call.WORDS, long_call.REPLY_S)
        assert words[answer] == [f"a{answer}w{word}" for word in range(count)]
        phase = 2 * np.pi * long_call.pitch(answer) * np.arange(round(24_000 * seconds)) / 24_000
        assert np.abs(samples(audio[answer]) - 0.3 * 32768 * np.sin(phase)).max() <= 2
