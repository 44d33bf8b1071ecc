"""A model that steps every 80 ms: Moshi's own server, saying each frame back at once."""

import asyncio
import os
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import msgspec
import numpy as np
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from bench.calls import AUDIO, WARM_UP_S, Caller, measure, stream, wire
from bench.servers import CORES, cpu_s, ours
from duplex_codecs.ogg import OggReader, OggWriter
from gateway.base.tasks import in_background
from tests.support.clients import client, microphone
from tests.support.media import pieces, silence, tone
from tests.support.model_servers import Moshi
from tests.support.servers import gateway, until

CALLS, SECONDS, ROUNDS = 20, 12, 3
STEP_BYTES, TICKS_PER_STEP = 3840, 4
# The sound begins after some silence, so that a reply has a start to find.
QUIET_STEPS = 25
STEPS = pieces(silence(0.08 * QUIET_STEPS, 24_000) + tone(20, 24_000), STEP_BYTES)


class Timed(Caller):
    """When each step had been sent, and when all of it had come back."""

    def __init__(self, messages, write, first_step):
        super().__init__(self._send)
        self.sent_at, self.back_at = [], {}
        self._messages, self._write, self._bytes = messages, write, first_step * STEP_BYTES

    def _send(self, tick):
        if (tick + 1) % TICKS_PER_STEP == 0:
            self.sent_at.append(time.monotonic())
            self._write(self._messages[tick // TICKS_PER_STEP])

    def heard(self, byte_count):
        before, self._bytes = self._bytes, self._bytes + byte_count
        for step in range(before // STEP_BYTES, self._bytes // STEP_BYTES):
            self.back_at[step] = time.monotonic()

    def round_trips_ms(self, steps):
        return [1000 * (self.back_at[step] - self.sent_at[step]) for step in steps]


@asynccontextmanager
async def listening(socket, take):
    async def listen():
        with suppress(ConnectionClosed):
            while True:
                take(await socket.recv(decode=False))

    async with in_background(listen()):
        yield


@asynccontextmanager
async def direct(port):
    """It encodes in advance, but decodes as it must."""
    writer, reader = OggWriter(24_000), OggReader(24_000)
    async with connect(f"ws://127.0.0.1:{port}/api/chat", compression=None, ping_interval=None) as socket:
        await socket.recv()
        await socket.send(b"\1" + writer.headers())
        frames = [Frame(Opcode.BINARY, b"\1" + writer.feed(step)).serialize(mask=True) for step in STEPS]
        caller = Timed(frames, socket.transport.write, 0)
        async with listening(socket, lambda message: caller.heard(len(reader.feed(message[1:])))):
            yield caller


@asynccontextmanager
async def through(server):
    messages = [wire({"type": "input_audio_buffer.append", "audio": step}) for step in STEPS]
    async with connect(f"{server.url}/v1/realtime", compression=None, ping_interval=None) as socket:
        await socket.send('{"type":"session.update","session":{}}')
        caller = Timed(messages, socket.transport.write, QUIET_STEPS - 1)  # A reply has a step of lead.

        def take(message):
            if (event := msgspec.json.decode(message))["type"] == "response.output_audio.delta":
                caller.heard(len(event["delta"]) * 3 // 4 - event["delta"][-2:].count("="))

        async with listening(socket, take):
            yield caller


async def timings(connections, server=None):
    """The p99 and median round trip, the slowest first audio, and the gateway's CPU per call-second."""
    async with AsyncExitStack() as stack:
        callers = [await stack.enter_async_context(each) for each in connections]
        await asyncio.sleep(1)
        async with in_background(stream(callers, WARM_UP_S + SECONDS + 3)):
            await asyncio.sleep(WARM_UP_S)
            before = cpu_s(server) if server else 0
            await asyncio.sleep(SECONDS)
            cpu_ms = 1000 * (cpu_s(server) - before) / SECONDS / CALLS if server else 0
            await asyncio.sleep(2)
    steps = range(QUIET_STEPS + 12, round((WARM_UP_S + SECONDS) / 0.08))
    trips = np.concatenate([caller.round_trips_ms(steps) for caller in callers])
    first = max(caller.round_trips_ms([QUIET_STEPS])[0] for caller in callers)
    return np.percentile(trips, 99), np.median(trips), first, cpu_ms


async def opening():
    """PersonaPlex's habits on Moshi's handler: 60 ms a step, and a step for each token of its prompt."""
    async with Moshi(personaplex=True, step_s=0.06, reply=0.5).running() as peer:
        for _ in range(ROUNDS):
            async with gateway(peer.url) as server, client(server) as call, microphone(call) as say:
                started = time.monotonic()
                await call.configure(instructions="Be kind. " * 111)
                (running,) = server.registry.calls.values()
                await asyncio.sleep(2)
                await until(
                    lambda running=running: not running.session.state.dispatcher.present.is_starting, 60
                )
                opened = time.monotonic()
                say(tone(1))
                await call.next("response.output_audio.delta", timeout_s=60)
                late_s = time.monotonic() - opened - 1 - 0.4  # The question, and the model's own pause.
            print(f"it opens in {opened - started:.1f} s, and its first answer is {late_s:.2f} s late")


async def steps():
    rounds = []
    async with Moshi(echo=True, copies=CALLS).running() as moshi:
        os.sched_setaffinity(
            moshi.process.pid, CORES[-1:]
        )  # With the client, so that the gateway has its core.
        ports = range(moshi.port, moshi.port + CALLS)
        for _ in range(ROUNDS):
            with ours() as server:
                plain_ms = (await measure(server, [AUDIO] * CALLS)).cpu_ms
                straight = await timings(map(direct, ports))
            with ours(*(f"--worker=moshi+ws://127.0.0.1:{port}" for port in ports)) as server:
                await asyncio.sleep(3)
                ours_ = await timings((through(server) for _ in ports), server)
            rounds.append([*straight[:3], *ours_, plain_ms, ours_[3] / plain_ms])
            print("  a round:", np.round(rounds[-1], 1))
    p99, median, first, our_p99, our_median, our_first, cpu_ms, plain_ms, ratio = np.median(rounds, axis=0)
    print(f"An 80 ms model, {CALLS} calls, direct and then through the gateway")
    print(f"  round trip: p99 {p99:.1f} and {our_p99:.1f} ms; median {median:.1f} and {our_median:.1f} ms")
    print(f"  the slowest first audio: {first:.1f} and {our_first:.1f} ms")
    print(f"  CPU: {cpu_ms:.1f} ms, which fills a core at {1000 / cpu_ms:.0f} calls")
    print(f"  {ratio:.2f}x of the one-second audio call's {plain_ms:.1f} ms")
