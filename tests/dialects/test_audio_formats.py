"""Formats that change, and the fast path for small appends."""

import base64
import json

import pytest

from gateway.dialects.choice import DIALECTS
from gateway.protocols.inline import AudioChunk
from tests.support.clients import b64, client
from tests.support.media import level, samples, solid


@pytest.mark.parametrize("path", ["/v1/realtime", "/v1/realtime?duplex=1&model=echo"])
async def test_a_reply_changes_format_where_the_session_says_so(echo, path):
    def session(rate):
        kind = "pcm16" if "duplex" in path else "audio/pcm"
        sides = {"input": {"format": {"type": kind, "rate": 16_000}}}
        return {"audio": sides | {"output": {"format": {"type": kind, "rate": rate}}}}

    async with client(echo, path) as call:
        for rate in (24_000, 8000):
            await call.send("session.update", session=session(rate))
            await call.append(level(1000))
            await call.next("response.output_audio_transcript.delta")
        await call.finish()
    counts, rate = {24_000: 0, 8000: 0}, None
    for event in call.events:
        if event["type"] == "session.updated":
            rate = event["session"]["audio"]["output"]["format"]["rate"]
        elif event["type"] == "response.output_audio.delta":
            assert event.get("sample_rate_hz", rate) == rate
            counts[rate] += len(samples(base64.b64decode(event["delta"])))
    assert counts == {24_000: 24_000, 8000: 8000} and len(call.all("response.created")) == 1


@pytest.mark.parametrize(
    ("name", "fields", "absorbed"),
    [
        ("openai", {}, True),
        ("vllm-omni", {}, True),
        ("vllm-omni", {"format": "pcm16", "sample_rate_hz": 16_000}, True),
        ("vllm-omni", {"sample_rate_hz": 8000}, False),
        ("vllm-omni", {"force_listen": True}, False),
        ("vllm-omni", {"video_frames": [b64(solid("red"))]}, False),
    ],
)
def test_an_append_takes_the_fast_path_only_if_it_is_nothing_but_audio(name, fields, absorbed):
    dialect = DIALECTS[name].for_request("call_test", {})
    list(dialect.decode('{"type":"session.update","session":{}}'))
    append = {"type": "input_audio_buffer.append", "audio": b64(level(7, 0.06)), **fields}
    sound = dialect.only_audio(json.dumps(append).encode())
    assert sound == (AudioChunk(level(7, 0.06), dialect.input_format) if absorbed else None)
