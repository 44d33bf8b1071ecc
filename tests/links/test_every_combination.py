"""One conversation through every dialect, transport and link."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import pytest

from duplex_codecs import pcm
from duplex_codecs.resample import resample
from gateway.base.tasks import in_background
from tests.support import stand_ins
from tests.support.clients import b64, client
from tests.support.media import DATA, level, near, opened, rms, samples, silence, solid, speech, tone
from tests.support.model_servers import VllmOmni as VllmOmniServer
from tests.support.models import Witness
from tests.support.peers import rtc_client
from tests.support.servers import gateway, worker

UNITS = 600
# The last two have another gateway as their model server.
LINKS = ["native", "vllm-omni", "minicpm", "chat", "gateway as vllm-omni", "gateway as minicpm"]
APPEND = "input_audio_buffer.append"


class WitnessAt24Khz(Witness):
    """As real model servers speak. One that resampled would still hold a millisecond at each rollover."""

    async def listen(self, unit):
        async for envelope in super().listen(unit):
            audio = resample(envelope["audio"], 16_000, 24_000)
            yield {"payload": {"audio": audio}, "metadata": {"audio": {"sample_rate": 24_000}}}


@asynccontextmanager
async def behind(link):
    """A gateway, and an async function that gives the (audio, images) which reached the model."""

    async def reached():
        if link == "vllm-omni":
            units = await model.units()
            return [(base64.b64decode(u["pcm"]), list(map(base64.b64decode, u["images"]))) for u in units]
        return [unit[:2] if isinstance(unit, tuple) else (unit.pcm, unit.images) for unit in model.units]

    servers = {
        "vllm-omni": VllmOmniServer(echo=True, unit_s=0),
        "minicpm": stand_ins.MiniCpm(),
        "chat": stand_ins.Chat(),
    }
    async with AsyncExitStack() as stack:
        if model := servers.get(link):
            url = (await stack.enter_async_context(model.running())).url
        else:
            model = Witness() if link == "native" else WitnessAt24Khz()
            url = (await stack.enter_async_context(worker(model))).url
            if link != "native":
                inner = await stack.enter_async_context(gateway(url))
                url = (
                    f"vllm-omni+{inner.url}"
                    if "vllm" in link
                    else f"minicpm+{inner.url}/v1/realtime?mode=video"
                )
        yield await stack.enter_async_context(gateway(url, reference_audio=DATA / "q_see.wav")), reached


def sound(k):
    return level(1000 + 20 * k)


def colour(k):
    """Far from the last one, or the chat link would leave it out as unchanged."""
    return k * 80 % 256, k // 16 * 6, 128


def frames(k):
    return [b64(solid(colour(k), (32, 32))), b64(solid(colour(k), (40, 40)))]


async def camera_stream(call, k, audio):
    for slot in range(2):
        await call.send("input_video_frame.append", image=frames(k)[0], timestamp_ms=1000 * k + 400 * slot)
    await call.send(APPEND, audio=b64(audio))


class OpenAI:
    path, first, options, finishes_turns = "/v1/realtime", "session.created", {}, True

    async def open(self, call):
        await call.send("session.update", session={"audio": {"input": {"turn_detection": None}}})

    async def second(self, call, k):
        await camera_stream(call, k, np.full(24_000, 1000 + 20 * k, "<i2").tobytes())

    def heard(self, events):
        return b"".join(base64.b64decode(e["delta"]) for e in events if e["type"].endswith("audio.delta"))


class Beta(OpenAI):
    options = {"additional_headers": {"OpenAI-Beta": "realtime=v1"}}  # noqa: RUF012

    async def open(self, call):
        await call.send("session.update", session={"turn_detection": None, "input_audio_format": "pcm16"})


class VllmOmni(OpenAI):
    path, first = "/v1/realtime?duplex=1&autostart=0", None

    async def open(self, call):
        await call.send("session.update", session={})

    async def second(self, call, k):
        await call.send(APPEND, audio=b64(sound(k)[:25_600]))
        await call.send(APPEND, audio=b64(sound(k)[25_600:]), video_frames=frames(k))


class MiniCpm(OpenAI):
    path, first, finishes_turns = "/v1/realtime?mode=video", "session.queue_done", False

    async def open(self, call):
        await call.send("session.init", payload={})

    async def second(self, call, k):
        await call.send(
            "input.append", input={"audio": b64(pcm.encode(sound(k), "float32")), "video_frames": frames(k)}
        )

    def heard(self, events):
        return pcm.decode(b"".join(base64.b64decode(e["audio"]) for e in events if "audio" in e), "float32")


class EarlierMiniCpm(MiniCpm):
    async def open(self, call):
        await call.send("session.update", session={})

    async def second(self, call, k):
        await call.send(APPEND, audio=b64(pcm.encode(sound(k), "float32")), video_frames=frames(k))


DIALECTS = [OpenAI, Beta, VllmOmni, MiniCpm, EarlierMiniCpm]


@pytest.mark.parametrize(
    ("dialect", "link"), [(d, link) for d in DIALECTS for link in LINKS if d.finishes_turns or link != "chat"]
)
async def test_unit_k_holds_frame_k_and_every_sample_comes_back(dialect, link):
    talk, turn_done = dialect(), asyncio.Queue()

    async def speak(call):
        await talk.open(call)
        for k in range(UNITS):
            await talk.second(call, k)
            await asyncio.sleep(0)
            if link == "chat" and k % 4 == 3:
                await call.send("input_audio_buffer.commit")
                await call.send("response.create")
                await turn_done.get()
        await call.send("session.close")

    async with (
        behind(link) as (server, reached),
        client(server, talk.path, talk.first, **talk.options) as call,
        in_background(speak(call)),
    ):
        async for text in call.socket:
            call.events.append(json.loads(text))
            if call.events[-1]["type"] == "response.done":
                turn_done.put_nowait(None)
        units = await reached()
    assert not call.errors() and set(call.warnings()) <= {"context_rollover"}
    expected = [1000 + 20 * k for k in range(UNITS)]
    heard, sent = samples(talk.heard(call.events)), samples(b"".join(audio for audio, _ in units))
    assert (len(sent), len(heard)) == (16_000 * UNITS, 24_000 * UNITS)
    assert (
        np.abs(sent[8000::16_000] - expected).max() <= 2
        and np.abs(heard[12_000::24_000] - expected).max() <= 3
    )
    if link == "chat":
        bases = [image for _, images in units for image in images]
    else:
        bases = [base for _, (base, _composite) in units]
        assert all(
            near(opened(images[1]).getpixel((9, 9)), colour(k), 5) for k, (_, images) in enumerate(units)
        )
    assert len(bases) == UNITS and all(
        near(opened(base).getpixel((9, 9)), colour(k), 5) for k, base in enumerate(bases)
    )


@pytest.mark.parametrize("dialect", [MiniCpm, EarlierMiniCpm])
async def test_a_client_that_never_commits_reaches_a_turn_based_model_through_voice_detection(dialect):
    async with behind("chat") as (server, reached), client(server, dialect.path, dialect.first) as call:
        await dialect().open(call)
        audio = b64(pcm.encode(speech("colour") + silence(1), "float32"))
        await (
            call.send("input.append", input={"audio": audio})
            if dialect is MiniCpm
            else call.send(APPEND, audio=audio)
        )
        await call.finish()
        ((asked, _),) = await reached()
    assert rms(asked) > 1000 and dialect().heard(call.events) == resample(asked, 16_000, 24_000)


@pytest.mark.parametrize("link", LINKS)
async def test_webrtc_reaches_every_link(link):
    """WebRTC runs in real time through lossy codecs, so this is three seconds and not sample-exact."""
    async with behind(link) as (server, reached), rtc_client(server) as call:
        await call.configure(turn_detection=None)
        for fifth in range(15):
            await call.frame(solid((80 * (fifth // 5), 0, 255), (160, 120)))
            await call.append(tone(0.2, hz=400 + 200 * (fifth // 5)))
        await asyncio.sleep(0.1)
        await call.send("input_audio_buffer.commit")
        await call.send("response.create")
        async with asyncio.timeout(20):
            while sum(len(audio) for audio, _ in await reached()) < 96_000:
                await asyncio.sleep(0.05)
        units = await reached()
        while len(call.audio()) < 2 * 48_000:
            await call.next("response.output_audio.delta")
    audio, images = units[0 if link == "chat" else 1]
    middle = audio[32_000:64_000] if link == "chat" else audio
    assert (
        np.argmax(np.abs(np.fft.rfft(samples(middle)))) == pytest.approx(600, abs=3)
        and rms(call.audio()) > 3000
    )
    assert any(
        near(opened(image).getpixel((opened(image).width - 9, 9)), (80, 0, 255), 25) for image in images
    )
