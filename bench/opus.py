"""Whether the Opus settings cost any words: Whisper transcribes speech before and after a WebRTC call."""

import asyncio
import re

from bench.servers import ours
from duplex_codecs.pcm import to_floats
from duplex_codecs.resample import resample
from tests.support.media import silence, speech
from tests.support.peers import rtc_client

NAMES = ("colour", "see", "france", "story", "stop")


async def there_and_back(server, pcm):
    async with rtc_client(server) as call:
        await call.append(silence(0.3) + pcm + silence(0.3))
        await asyncio.sleep(0.1)
        await call.send("session.close")
        await call.next("session.closed")
        return resample(call.audio(), 24_000, 16_000)


async def opus():
    import transformers

    from gateway.models.cascade.hardware import choose_hardware
    from gateway.models.cascade.whisper import Whisper

    with ours() as server:
        echoed = [await there_and_back(server, speech(name)) for name in NAMES]
    transformers.logging.set_verbosity_error()
    hearing = Whisper("openai/whisper-base", choose_hardware("cpu"))
    for name, pcm in zip(NAMES, echoed, strict=True):
        before, after = (hearing.read(to_floats(sound), "en").text for sound in (speech(name), pcm))
        same = re.findall(r"\w+", before.lower()) == re.findall(r"\w+", after.lower())
        print(f"{'same' if same else 'DIFFERENT'} after Opus both ways: {before!r}, {after!r}")
