"""The delay of ordinary calls beside the most costly callers that the limits allow, under a memory cap."""

import asyncio
import resource
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from bench.calls import AUDIO, measure, p99_ms, wire
from bench.media import jpeg
from bench.servers import ours
from gateway.base.tasks import in_background
from tests.support import awkward
from tests.support.media import encoded, silence

MEMORY_CAP = 1 << 30
BYSTANDERS, SECONDS = 20, 20


def second_with(*pictures):
    audio = wire({"type": "input_audio_buffer.append", "audio": silence(1 / len(pictures), 24_000)})
    return b"".join(wire({"type": "input_video_frame.append", "image": each}) + audio for each in pictures)


def update(**session):
    return wire({"type": "session.update", "session": session})


def costly_seconds():
    """What each such caller sends every second, if the gateway reads that fast."""
    return {
        "1080p at 30 fps": second_with(*[jpeg("1080p", 0)] * 30),
        "64-megapixel JPEGs": second_with(*[encoded(Image.new("RGB", (8000, 8000)))] * 5),
        "25-megapixel JPEGs of 40 scans": second_with(*[awkward.many_scans(34, 5000)] * 5),
        "13-megapixel WebPs": second_with(*[awkward.tiny_webp(3600)] * 5),
        "59 s MP3 voices": update(gateway={"reference_audio": awkward.long_mp3()}) * 2,
        "updates of 49,000 settings": update(**{f"k{number}": 1 for number in range(49_000)}) * 2,
        "16 MB messages": wire({"type": "session.heartbeat", "padding": "x" * 16_000_000}),
    }


async def keep_sending(server, second):
    """A caller whose call is ended calls again."""

    async def read():
        with suppress(ConnectionClosed):
            while True:
                await socket.recv(decode=False)

    while True:
        async with (
            connect(
                f"{server.url}/v1/realtime", compression=None, ping_interval=None, close_timeout=0
            ) as socket,
            in_background(read()),
        ):
            while not socket.transport.is_closing():
                if not socket.transport.get_write_buffer_size():
                    socket.transport.write(second)
                await asyncio.sleep(0.97)  # Out of step with the others, so that it meets them all.


async def neighbour():
    for name, second in costly_seconds().items():
        with ours() as server:
            psutil.Process(server.pid).rlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            alone = p99_ms((await measure(server, [AUDIO] * BYSTANDERS, SECONDS)).delays_s)
            async with in_background(keep_sending(server, second)):
                beside = p99_ms((await measure(server, [AUDIO] * BYSTANDERS, SECONDS)).delays_s)
            peak_kb = Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        print(
            f"p99 beside {name}: {beside:.1f} ms against {alone:.1f} ms alone, {beside / alone:.1f}x; "
            f"peak memory {int(peak_kb) / 1000:.0f} MB"
        )
