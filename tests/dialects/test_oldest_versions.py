"""One call in each dialect, on the oldest versions that pyproject.toml allows."""

import base64
import json
import re

import msgspec
import numpy as np
import pytest
from websockets.asyncio.client import connect

from duplex_codecs import pcm
from duplex_codecs.resample import resample
from gateway.client.dialects import CLIENT_DIALECTS
from gateway.client.script import AudioStep, FrameStep
from tests.support.media import pieces, samples, shape, tone
from tests.support.servers import ROOT, command


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    program = ROOT / ".venvs/oldest/bin/duplex-gateway"
    with command(tmp_path_factory.mktemp("oldest"), "serve", "--worker", "echo", program=program) as server:
        yield server


@pytest.mark.parametrize("name", CLIENT_DIALECTS)
async def test_a_call_with_sound_and_pictures(oldest, name):
    dialect, sound, events = CLIENT_DIALECTS[name](), tone(6), []
    steps = [
        step
        for number, piece in enumerate(pieces(sound, 6400))
        for step in (FrameStep(0, shape("red"), 3200 * number), AudioStep(0, piece))
    ]
    url = f"{oldest.url}{dialect.path}?{'&'.join(map('='.join, dialect.query.items()))}"
    async with connect(url, additional_headers=dialect.headers, max_size=None, max_queue=None) as socket:
        script = [message for _, messages in dialect.script(steps) for message in messages]
        for message in (dialect.opening(), *script, dialect.farewell()):
            await socket.send(msgspec.json.encode(message), text=True)
        events += [dialect.understood(json.loads(text)) async for text in socket]
    encoded = [
        e.get("audio") or e["delta"] for e in events if "audio" in e or e["type"].endswith("audio.delta")
    ]
    heard = pcm.decode(b"".join(map(base64.b64decode, encoded)), dialect.reply_format.encoding)
    heard = samples(resample(heard, dialect.reply_format.rate, 16_000))[1000:-1000]
    spectrum = np.abs(np.fft.rfft(heard * np.hanning(len(heard)))) ** 2
    peak = spectrum.argmax()
    assert len(heard) == pytest.approx(94_000, abs=100) and peak * 16_000 / len(heard) == pytest.approx(
        440, abs=1
    )
    assert spectrum[peak - 4 : peak + 5].sum() > 0.999 * spectrum.sum(), "the speech is garbled"
    # Live sends a word at a time.
    words = (
        json.dumps(events)
        if name != "openai-live"
        else "".join(e["delta"] for e in events if "transcript" in e["type"])
    )
    assert (
        set(re.findall(r"unit (\d): 16000 samples, base \d+x\d+, composite \d", words)) == set("012345")
        and "Traceback" not in oldest.log.read_text()
    )
