"""Whatever one peer does costs only its own call."""

import re

import pytest

from gateway.client.script import AudioStep
from gateway.transports.webrtc import inbound, peer
from tests.support.clients import client
from tests.support.media import level, tone
from tests.support.peers import rtc_client
from tests.support.servers import until


@pytest.mark.logs_error("the others go on")
async def test_a_bug_in_one_call_leaves_the_others_running(echo, monkeypatch, caplog):
    async with client(echo) as other, rtc_client(echo) as call:
        await other.configure()
        monkeypatch.setattr(inbound.Inbound, "_decode", lambda _: 1 / 0)
        await call.send("input_audio_buffer.clear")
        await until(lambda: "the others go on" in caplog.text and len(echo.registry.calls) == 1)
        await other.append(level(1))
        await other.finish()
    assert other.audio() == level(1)


async def test_a_channel_too_small_for_any_event_still_carries_speech(echo, monkeypatch):
    answer = peer.Peer.answer
    small = lambda self, offer: answer(self, re.sub(r"max-message-size:\d+", "max-message-size:20", offer))  # noqa: E731
    monkeypatch.setattr(peer.Peer, "answer", small)
    async with rtc_client(echo, first=None) as call:
        await call.append(tone(1.2))
        await call.next("response.output_audio.delta")
    assert not call.all("session.created")


async def test_audio_far_faster_than_real_time_ends_the_call(echo, monkeypatch):
    monkeypatch.setattr(inbound, "MAX_SPEED", 0.05)
    async with rtc_client(echo) as call:
        await call.transport.play(AudioStep(0, tone(1.9)))
        assert (await call.next("session.closed"))["reason"] == "rate_limit_exceeded"
