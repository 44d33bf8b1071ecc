"""How many calls one core holds, and the delay that the gateway adds at half of that."""

import asyncio
import tempfile
import time
from contextlib import AsyncExitStack

from websockets.asyncio.client import connect

from bench.calls import (
    AUDIO,
    PAGE,
    measure,
    p99_ms,
)
from bench.media import talk
from bench.servers import on_server_core, ours, pipecat
from duplex import Open, Unit
from duplex.contract import Done
from gateway.protocols import native as wire
from tests.support.servers import command


async def most_calls(start, work, count):
    held, failed = 0, None
    while failed is None or failed - held > max(1, held / 10):
        with start() as server:
            await measure(server, [work], 1)
            result = await measure(server, [work] * count)
        print(f"  {start.__name__} at {count}: {result.late} late, client {result.client_share:.0%} busy")
        held, failed = (held, count) if result.late else (count, failed)
        count = (held + failed) // 2 if failed else count * 4 // 3
    return held


async def capacity():
    for name, work, guesses in (("the page's calls", PAGE, (80, 25)), ("audio calls", AUDIO, (450, 100))):
        mine, theirs = [
            await most_calls(start, work, count)
            for start, count in zip((ours, pipecat), guesses, strict=True)
        ]
        print(f"{name} on one core with none late: {mine} against {theirs}, {mine / theirs:.1f}x")
    await delay(mine // 2)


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
    ):
        direct = p99_ms(await straight_to_worker(worker.url, count, 20))
        print(f"p99 at {count} calls: {direct:.1f} ms straight to the worker")
        for _ in range(2):
            with ours("--worker", worker.url) as server:
                through = p99_ms((await measure(server, [AUDIO] * count, 20)).delays_s)
            print(f"  through the gateway: {through:.1f} ms, {(through - direct) / 10:.2f}% of a unit added")
