"""One client for every server: it streams in real time, and checks that the audio comes back."""

import asyncio
import gc
import itertools
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import av
import httpx
import msgspec
import numpy as np
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from bench.media import LOOP_S, SIZES, conversation, frame, jpeg, talk
from bench.servers import cpu_s, megabytes
from duplex_codecs.resample import resample
from gateway.base.tasks import in_background
from gateway.client.script import AudioStep
from gateway.client.webrtc import Packetiser, Rtp, webrtc_transport
from tests.support.media import pieces

TICKS_PER_S = 50
WARM_UP_S = 3


class Work(NamedTuple):
    """What each caller sends."""

    webrtc: bool = False
    sound: Callable[[], bytes] = talk
    rate: int = 24_000
    chunk_ms: int = 20
    frames: tuple[str, ...] = ()  # The size of each frame of a second.
    kbits: int = 600
    detection: str | None = None
    live: bool = False


AUDIO = Work()
# The page, with the camera's frames as they are, and with only what the model uses.
FULL_FRAMES = Work(False, conversation, 48_000, 40, ("480p",) * 5, detection="server_vad")
PAGE = FULL_FRAMES._replace(rate=16_000, frames=("base", *["cell"] * 4))
WEBRTC_FULL_FRAMES = Work(True, conversation, frames=("480p",) * 10, detection="server_vad")
WEBRTC_PAGE = WEBRTC_FULL_FRAMES._replace(frames=("video",) * 6, kbits=300)


@dataclass
class Caller:
    send: object  # takes the number of a 20 ms tick
    heard_s: float = 0
    started_at: float = 0
    # For each second of audio, how long after its end it had come back.
    delays_s: list = field(default_factory=list)

    counts: Counter = field(default_factory=Counter)

    def note(self, event):
        self.counts[event["type"]] += 1
        # Live fills the gaps between replies with silence, which is no echo.
        is_filler = event["type"] == "session.output_audio.delta" and event["delta"].startswith("A" * 200)
        if event["type"].endswith(".output_audio.delta") and not is_filler:
            self.heard_s += (len(event["delta"]) * 3 // 4 - event["delta"][-2:].count("=")) / 48_000
        elif event["type"] == "response.output_audio_transcript.delta":
            self.counts["composites"] += "composite none" not in event["delta"]
        # A resampler may hold the last of each second back.
        while self.heard_s >= len(self.delays_s) + 0.99:
            self.delays_s.append(time.monotonic() - self.started_at - len(self.delays_s) - 1)


def wire(message):
    """Masked in advance, so that one core can drive hundreds of calls."""
    return Frame(Opcode.TEXT, msgspec.json.encode(message)).serialize(mask=True)


def session_update(work):
    if work.live:
        return {"type": "session.start", "session": {"model": "echo"}}
    # Speech is detected, but starts and stops no reply, so the echo goes on.
    detection = work.detection and {
        "type": work.detection,
        "create_response": False,
        "interrupt_response": False,
    }
    heard = {"turn_detection": detection, "format": {"type": "audio/pcm", "rate": work.rate}}
    return {"type": "session.update", "session": {"audio": {"input": heard}}}


def frame_times(work, ticks):
    """Each frame's tick, its size, and its phase of the pan."""
    fps = len(work.frames)
    for number in range(ticks // TICKS_PER_S * fps):
        yield number * TICKS_PER_S // fps, work.frames[number % fps], number / fps / LOOP_S % 1


@cache
def websocket_ticks(work):
    ticks, append = [], "session.input_audio.append" if work.live else "input_audio_buffer.append"
    for chunk in pieces(resample(work.sound(), 16_000, work.rate), work.rate * work.chunk_ms // 500):
        ticks += [b""] * (work.chunk_ms // 20 - 1) + [
            wire(
                {
                    "type": append,
                    "audio": chunk,
                }
            )
        ]
    for tick, size, phase in frame_times(work, len(ticks)):
        tick += work.chunk_ms // 20 - 1
        ticks[tick] = wire({"type": "input_video_frame.append", "image": jpeg(size, phase)}) + ticks[tick]
    return ticks


@asynccontextmanager
async def websocket_caller(server, work):
    ticks = websocket_ticks(work)
    path = "live/sessions" if work.live else "realtime"
    url = f"{server.url}/v1/{path}?detects={bool(work.detection):d}&rate={work.rate}"
    async with connect(url, compression=None, ping_interval=None, close_timeout=0) as socket:
        caller = Caller(
            lambda tick: socket.transport.is_closing() or socket.transport.write(ticks[tick % len(ticks)])
        )
        socket.transport.write(wire(session_update(work)))

        async def listen():
            with suppress(ConnectionClosed):
                while True:
                    caller.note(msgspec.json.decode(await socket.recv(decode=False)))

        async with in_background(listen()):
            yield caller


@cache
def webrtc_ticks(work):
    ticks = [[packet] for packet in Packetiser().packets(AudioStep(0, work.sound()))]
    if fps := len(work.frames):
        vp8 = av.CodecContext.create("libvpx", "w")
        vp8.width, vp8.height = SIZES[work.frames[0]]
        vp8.pix_fmt, vp8.time_base, vp8.framerate = "yuv420p", Fraction(1, fps), Fraction(fps)
        vp8.bit_rate, vp8.gop_size = 1000 * work.kbits, len(ticks)
        vp8.options = {"deadline": "realtime", "lag-in-frames": "0", "cpu-used": "-6"}
        for number, (tick, size, phase) in enumerate(frame_times(work, len(ticks))):
            picture = av.VideoFrame.from_image(frame(size, phase))
            picture.pts = number
            ticks[tick] += [Rtp("video", number / fps, bytes(p)) for p in vp8.encode(picture)]
    return ticks


@asynccontextmanager
async def webrtc_caller(server, work):
    ticks = webrtc_ticks(work)
    async with (
        httpx.AsyncClient(timeout=30, headers={"detects": f"{bool(work.detection):d}"}) as http,
        webrtc_transport(server.http, None, http) as line,
    ):

        def send(tick):
            lap, place = divmod(tick, len(ticks))
            for packet in ticks[place]:
                line.push(packet._replace(time_s=packet.time_s + lap * len(ticks) / TICKS_PER_S))

        async def listen():
            while event := await line.receive():
                caller.note(event)

        caller = Caller(send)
        await line.send(session_update(work))
        async with in_background(listen()):
            yield caller


def kbits(work):
    """What a caller sends, without the transport's own headers."""
    ticks = webrtc_ticks(work) if work.webrtc else websocket_ticks(work)
    size = (
        sum(len(packet.payload) for tick in ticks for packet in tick) if work.webrtc else sum(map(len, ticks))
    )
    return 8 * size * TICKS_PER_S / len(ticks) / 1000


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


async def measure(server, works, seconds=12):
    """`cpu_ms` is per call and second. Audio is late if it comes back over a second after its unit's end."""
    async with AsyncExitStack() as stack:
        idle_mb = megabytes(server)
        callers = [
            await stack.enter_async_context(
                (webrtc_caller if work.webrtc else websocket_caller)(server, work)
            )
            for work in works
        ]
        gc.freeze()  # A full collection would stall the client for 100 ms, and be blamed on the server.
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
        counts=sum((caller.counts for caller in callers), Counter()),
    )


def p99_ms(delays_s):
    return 1000 * np.percentile(np.concatenate(delays_s), 99)
