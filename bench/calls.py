"""One client for every server: it streams in real time, and checks that the audio comes back."""

import asyncio
import itertools
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from types import SimpleNamespace

import av
import httpx
import msgspec
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from bench.media import LOOP_S, SIZES, frame, jpeg, talk
from bench.servers import cpu_s, megabytes
from duplex_codecs.resample import resample
from gateway.base.tasks import in_background
from gateway.client.script import AudioStep
from gateway.client.webrtc import Packetiser, Rtp, webrtc_transport
from tests.support.media import pieces

TICKS_PER_S = 50
WARM_UP_S = 3


@dataclass
class Caller:
    send: object  # takes the number of a 20 ms tick
    heard_s: float = 0
    started_at: float = 0
    # For each second of audio, how long after its end it had come back.
    delays_s: list = field(default_factory=list)

    def heard(self, seconds):
        self.heard_s += seconds
        # A resampler may hold the last of each second back.
        while self.heard_s >= len(self.delays_s) + 0.99:
            self.delays_s.append(time.monotonic() - self.started_at - len(self.delays_s) - 1)


def wire(message):
    """Masked in advance, so that one core can drive hundreds of calls."""
    return Frame(Opcode.TEXT, msgspec.json.encode(message)).serialize(mask=True)


@cache
def websocket_ticks(video, fps, silent):
    sound = bytes(LOOP_S * 48_000) if silent else resample(talk(), 16_000, 24_000)
    ticks = [wire({"type": "input_audio_buffer.append", "audio": chunk}) for chunk in pieces(sound, 960)]
    for number in range(LOOP_S * fps if video else 0):
        picture = wire({"type": "input_video_frame.append", "image": jpeg(video, number / fps / LOOP_S)})
        ticks[number * TICKS_PER_S // fps] = picture + ticks[number * TICKS_PER_S // fps]
    return ticks


@asynccontextmanager
async def websocket_caller(server, video=None, fps=5, detection=None, silent=False):
    ticks = websocket_ticks(video, fps, silent)
    async with connect(
        f"{server.url}/v1/realtime", compression=None, ping_interval=None, close_timeout=0
    ) as socket:
        caller = Caller(
            lambda tick: socket.transport.is_closing() or socket.transport.write(ticks[tick % len(ticks)])
        )
        socket.transport.write(
            wire({"type": "session.update", "session": {"audio": {"input": {"turn_detection": detection}}}})
        )

        async def listen():
            with suppress(ConnectionClosed):
                while True:
                    event = msgspec.json.decode(await socket.recv(decode=False))
                    if event["type"] == "response.output_audio.delta":
                        caller.heard((len(event["delta"]) * 3 // 4 - event["delta"][-2:].count("=")) / 48_000)

        async with in_background(listen()):
            yield caller


@cache
def webrtc_ticks(video, fps):
    ticks = [[packet] for packet in Packetiser().packets(AudioStep(0, talk()))]
    if video:
        vp8 = av.CodecContext.create("libvpx", "w")
        vp8.width, vp8.height = SIZES[video]
        vp8.pix_fmt, vp8.time_base, vp8.framerate = "yuv420p", Fraction(1, fps), Fraction(fps)
        vp8.bit_rate, vp8.gop_size = 600_000, LOOP_S * fps
        vp8.options = {"deadline": "realtime", "lag-in-frames": "0", "cpu-used": "-6"}
        for number in range(LOOP_S * fps):
            picture = av.VideoFrame.from_image(frame(video, number / fps / LOOP_S))
            picture.pts = number
            ticks[number * TICKS_PER_S // fps] += [
                Rtp("video", number / fps, bytes(p)) for p in vp8.encode(picture)
            ]
    return ticks


@asynccontextmanager
async def webrtc_caller(server, video=None, fps=30):
    ticks = webrtc_ticks(video, fps)
    async with httpx.AsyncClient(timeout=30) as http, webrtc_transport(server.http, None, http) as line:

        def send(tick):
            lap, place = divmod(tick, len(ticks))
            for packet in ticks[place]:
                line.push(packet._replace(time_s=packet.time_s + lap * LOOP_S))

        async def listen():
            while event := await line.receive():
                if event["type"] == "response.output_audio.delta":
                    caller.heard(len(event["delta"]) * 3 / 4 / 48_000)

        caller = Caller(send)
        async with in_background(listen()):
            yield caller


async def stream(callers, seconds):
    """Callers start at evenly spread moments of the first second, as strangers would."""
    origin, steps_per_tick = time.monotonic() + 0.1, 20
    phases = [[] for _ in range(steps_per_tick)]
    for number, caller in enumerate(callers):
        first_tick, phase = number * TICKS_PER_S // len(callers), number * 7 % steps_per_tick
        caller.started_at = origin + (first_tick - 1 + phase / steps_per_tick) / TICKS_PER_S
        phases[phase].append((caller, first_tick))
    for tick, (phase, due) in itertools.product(range(seconds * TICKS_PER_S), enumerate(phases)):
        if due:
            await asyncio.sleep(origin + (tick + phase / steps_per_tick) / TICKS_PER_S - time.monotonic())
        for caller, first_tick in due:
            if tick >= first_tick:
                caller.send(tick - first_tick)


async def measure(server, openers, seconds=10):
    """`cpu_ms` is per call and second. Audio is late if it comes back over a second after its unit's end."""
    async with AsyncExitStack() as stack:
        idle_mb = megabytes(server)
        callers = [await stack.enter_async_context(opener(server)) for opener in openers]
        await asyncio.sleep(1)
        async with in_background(stream(callers, WARM_UP_S + seconds + 3)):
            await asyncio.sleep(WARM_UP_S)
            before, own, started = cpu_s(server), time.process_time(), time.monotonic()
            await asyncio.sleep(seconds)
            spent, elapsed = cpu_s(server) - before, time.monotonic() - started
            client_share, grown_mb = (time.process_time() - own) / elapsed, megabytes(server) - idle_mb
            await asyncio.sleep(2)
    due = WARM_UP_S + seconds - 1
    delays = [(caller.delays_s + [float("inf")] * due)[WARM_UP_S - 1 : due] for caller in callers]
    return SimpleNamespace(
        cpu_ms=1000 * spent / elapsed / len(callers),
        megabytes=grown_mb / len(callers),
        delays_s=delays,
        late=sum(delay > 1 for each in delays for delay in each),
        delivered=all(len(caller.delays_s) >= due for caller in callers),
        client_share=client_share,
    )
