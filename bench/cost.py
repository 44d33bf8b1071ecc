"""CPU and memory per call, beside Pipecat."""

import asyncio
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial

import httpx
import numpy as np
from websockets.asyncio.client import connect

from bench.calls import measure, webrtc_caller, websocket_caller
from bench.media import talk
from bench.servers import on_server_core, ours, pipecat
from duplex import Open, Unit
from duplex.contract import Done
from gateway.protocols import native as wire
from tests.support.servers import command

ROUNDS = 3


async def cost(start, opener, count, **options):
    with start() as server:
        await measure(server, [opener], 1)  # Whatever is loaded on first use is not the calls' cost.
        result = await measure(server, [opener] * count, **options)
        if start is pipecat and getattr(opener, "keywords", {}).get("video"):
            assert httpx.get(f"{server.http}/frames").json() > 0, "Pipecat decoded no video"
    assert result.delivered, "not all audio came back"
    return result


async def compare(name, opener, count):
    """In turns, so that a change in the machine's speed hits both."""
    pairs = [[(await cost(start, opener, count)).cpu_ms for start in (ours, pipecat)] for _ in range(ROUNDS)]
    mine, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(b / a for a, b in pairs)
    ratios = ", ".join(f"{b / a:.1f}" for a, b in pairs)
    print(f"{name}, {count} calls: {mine:.1f} ms against {theirs:.1f} ms, {ratio:.1f}x ({ratios})")


async def websocket():
    await compare("WebSocket audio", websocket_caller, 20)


async def webrtc():
    await compare("WebRTC audio", webrtc_caller, 6)
    for fps in (30, 10):
        await compare(f"WebRTC with 480p at {fps} fps", partial(webrtc_caller, video="480p", fps=fps), 3)


async def most_calls(start, count):
    held, failed = 0, None
    while failed is None or failed - held > max(1, held / 12):
        with start() as server:
            result = await measure(server, [websocket_caller] * count, 15)
        print(f"  {start.__name__} at {count}: {result.late} late, client {result.client_share:.0%} busy")
        held, failed = (held, count) if result.late else (count, failed)
        count = (held + failed) // 2 if failed else count * 3 // 2
    return held


async def capacity():
    mine, theirs = await most_calls(ours, 250), await most_calls(pipecat, 80)
    print(f"calls on one core with none late: {mine} against {theirs}, {mine / theirs:.1f}x")
    for share in (2, 4):
        await delay(mine // share)


async def extras():
    detection = {"type": "server_vad", "create_response": False, "interrupt_response": False}
    detecting, camera = (
        partial(websocket_caller, detection=detection),
        partial(websocket_caller, video="480p"),
    )
    recording = partial(ours, "--record", "calls")
    for name, start, opener, count in (
        ("audio", ours, websocket_caller, 20),
        ("audio", ours, websocket_caller, 200),
        ("audio, voice detection", ours, detecting, 20),
        ("muted, voice detection", ours, partial(detecting, silent=True), 20),
        ("audio, recorded", recording, websocket_caller, 20),
        ("480p JPEGs at 5 fps", ours, camera, 20),
        ("480p JPEGs at 5 fps, recorded", recording, camera, 20),
        ("WebRTC audio", ours, webrtc_caller, 10),
        ("WebRTC 480p at 10 fps", ours, partial(webrtc_caller, video="480p", fps=10), 6),
        ("WebRTC 480p at 10 fps, recorded", recording, partial(webrtc_caller, video="480p", fps=10), 6),
    ):
        result = await cost(start, opener, count)
        print(f"{name}, {count} calls: {result.cpu_ms:.1f} ms, {result.megabytes:.2f} MB a call")


def p99_ms(delays_s):
    return 1000 * np.percentile(np.concatenate(delays_s), 99)


async def straight_to_worker(url, count, seconds):
    async def call(socket, first_at):
        delays = []
        for index in range(seconds):
            await asyncio.sleep(first_at + index - time.monotonic())
            await socket.send(wire.encode(Unit(index, 0, talk_second)))
            while not isinstance(wire.decode_answer(await socket.recv()), Done):
                delays.append(time.monotonic() - first_at - index)
        return delays

    talk_second = talk()[:32_000]
    async with AsyncExitStack() as stack:
        sockets = [await stack.enter_async_context(connect(url, compression=None)) for _ in range(count)]
        for socket in sockets:
            await socket.recv()
            await socket.send(wire.encode(Open()))
        now = time.monotonic()
        return await asyncio.gather(*(call(socket, now + 1 + n / count) for n, socket in enumerate(sockets)))


async def delay(count):
    with (
        tempfile.TemporaryDirectory() as folder,
        command(folder, "worker", "--model", "echo", preexec_fn=on_server_core) as worker,
        ours("--worker", worker.url) as server,
    ):
        direct = p99_ms(await straight_to_worker(worker.url, count, 20))
        through = p99_ms((await measure(server, [websocket_caller] * count, 20)).delays_s)
    print(
        f"p99 at {count} calls: {through:.1f} ms through the gateway, {direct:.1f} ms straight, "
        f"{(through - direct) / 10:.2f}% of a unit added"
    )


async def neighbour():
    heavy = partial(websocket_caller, video="1080p", fps=30)
    with ours() as server:
        alone = p99_ms((await measure(server, [websocket_caller] * 10, 60)).delays_s)
        beside = p99_ms((await measure(server, [websocket_caller] * 10 + [heavy], 60)).delays_s[:10])
    print(
        f"p99 of ten audio callers: {alone:.1f} ms alone, "
        f"{beside:.1f} ms beside 1080p at 30 fps, {beside / alone:.1f}x"
    )
