"""CPU and memory per call, and the time to start, beside Pipecat."""

import os
import time
from functools import partial

import httpx
import numpy as np

from bench.calls import (
    AUDIO,
    FULL_FRAMES,
    PAGE,
    WEBRTC_FULL_FRAMES,
    WEBRTC_PAGE,
    Work,
    kbits,
    measure,
)
from bench.media import conversation, muted, talk
from bench.servers import baseline, floor, ours, pipecat

ROUNDS = int(os.environ.get("ROUNDS", 3))


async def cost(start, work, count):
    with start() as server:
        await measure(server, [work], 1)  # Whatever is loaded on first use is not the calls' cost.
        result = await measure(server, [work] * count)
        turns, pictures = result.counts["input_audio_buffer.speech_started"], result.counts["composites"]
        if start is pipecat:
            seen = httpx.get(f"{server.http}/seen").json()
            turns, pictures = seen.get("turns", 0), seen.get("frames", 0)
    if start is floor:
        return result
    assert result.delivered, f"not all audio came back from {start}"
    assert turns >= count or not work.detection or work.sound is muted, "speech was not detected"
    assert pictures >= 10 * count or not work.frames, f"only {pictures} pictures came"
    return result


async def compare(title, count, *runs):
    """Each run is a server and its work. They take turns, because the machine's speed changes."""
    rounds = np.array([[(await cost(*run, count)).cpu_ms for run in runs] for _ in range(ROUNDS)])
    print(f"{title}, {count} calls")
    for (start, work), costs in zip(runs, rounds.T, strict=True):
        ratios = costs / rounds[:, 0]
        frames = f"{len(work.frames)} x {work.frames[-1]}" if work.frames else "no frames"
        print(
            f"  {start.__name__}, {frames}, {kbits(work):.0f} kbit/s: {np.median(costs):.1f} ms, "
            f"{np.median(ratios):.2f}x of the first ({ratios.min():.2f} to {ratios.max():.2f})"
        )


async def main_job():
    """BASELINE=FOLDER adds a checkout of another release."""
    servers = ours, pipecat, floor, *[baseline] * ("BASELINE" in os.environ)
    for title, count, work in (
        ("WebSocket, camera and voice detection", 12, PAGE),
        ("WebRTC, the same", 3, WEBRTC_PAGE),
        ("WebSocket, audio alone", 20, AUDIO),
    ):
        await compare(title, count, *((start, work) for start in servers))


async def other_jobs():
    for title, count, work in (
        ("WebSocket, full frames", 12, FULL_FRAMES),
        ("WebRTC, full frames", 3, WEBRTC_FULL_FRAMES),
        ("WebRTC, audio alone", 6, Work(webrtc=True)),
    ):
        await compare(title, count, (ours, work), (pipecat, work))


async def semantic():
    """Among many calls, verdicts queue up and some go stale before they are run. Among few, all are run."""
    for work, count in ((PAGE, 12), (PAGE, 3), (WEBRTC_PAGE, 5)):
        title = f"The page over {'WebRTC' if work.webrtc else 'WebSocket'}, server_vad and then semantic_vad"
        await compare(title, count, (ours, work), (ours, work._replace(detection="semantic_vad")))


async def live():
    for work in (AUDIO, AUDIO._replace(chunk_ms=100)):
        title = f"Realtime and then Live, audio in {work.chunk_ms} ms pieces"
        await compare(title, 20, (ours, work), (ours, work._replace(live=True)))


async def start_up():
    """The time until the default model is ready, on one core, once its files are in the cache."""

    def ready_s(start, *arguments):
        started = time.monotonic()
        with start(*arguments):
            return time.monotonic() - started

    ready_s(ours, "--worker=cascade")
    print(f"ready in {np.median([ready_s(ours, '--worker=cascade') for _ in range(ROUNDS)]):.1f} s")


async def extras():
    detecting, recording = (
        Work(sound=conversation, detection="server_vad"),
        partial(ours, "--record", "calls"),
    )
    for name, start, work, count in (
        ("audio", ours, AUDIO, 20),
        ("audio", ours, AUDIO, 200),
        ("audio, voice detection", ours, detecting, 20),
        ("the same, speaking without a pause", ours, detecting._replace(sound=talk), 20),
        ("the same, muted", ours, detecting._replace(sound=muted), 20),
        ("the page", ours, PAGE, 12),
        ("the page, recorded", recording, PAGE, 12),
        ("the page over WebRTC", ours, WEBRTC_PAGE, 5),
        ("the page over WebRTC, recorded", recording, WEBRTC_PAGE, 5),
    ):
        result = await cost(start, work, count)
        print(f"{name}, {count} calls: {result.cpu_ms:.1f} ms, {result.megabytes:.2f} MB a call")
