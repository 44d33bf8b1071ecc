"""Where the work on a client's input runs, and what bounds it."""

import asyncio
import json
import os
import threading
import time

import pytest

from duplex import events as ev
from duplex_codecs import MediaError, pictures
from duplex_codecs.work import checkpoint
from gateway.calls import media_work
from gateway.calls.intake import PendingInput
from gateway.calls.media_work import MediaWork
from gateway.protocols import inline
from tests.support import awkward
from tests.support.clients import b64, client
from tests.support.media import level, solid
from tests.support.models import Witness
from tests.support.servers import gateway_for, until


async def test_a_voice_and_an_unusual_header_are_read_off_the_event_loop(monkeypatch):
    threads, comments, voice = [], awkward.many_comments(), b64(awkward.long_mp3())
    for module, name in ((inline, "decode_audio"), (pictures, "read_header")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *given, real=real: threads.append(threading.current_thread()) or real(*given)
        )
    async with (
        gateway_for(model := Witness(features=frozenset({"reference_audio"}))) as server,
        client(server) as call,
    ):
        await call.frame(solid("red", format="PNG"))
        await call.frame(comments)
        await call.configure(gateway={"reference_audio": voice})
        await until(lambda: model.openings)
    assert len(threads) == 3 and threading.main_thread() not in threads and call.errors() == ["invalid_image"]
    assert len(model.openings[0].persona.reference_audio) == pytest.approx(59 * 32_000, rel=0.01)


async def test_heavy_work_yields_to_the_event_loop_but_not_so_far_that_it_starves():
    own = os.nice(0)
    heavy = await MediaWork(None).run(lambda: os.nice(0), is_heavy=True)
    assert min(19, own + 1) <= heavy <= own + 5 and os.nice(0) == own


async def test_a_message_with_very_many_values_is_refused_unparsed_and_slows_only_its_sender(echo):
    async with client(echo) as call:
        await call.socket.send(awkward.update_with(1_000_000))
        await call.next("error")
        await call.socket.send(awkward.update_with(40_000))
        assert (await call.next("gateway.warning"))["code"] == "rate_limit_exceeded"
        async with client(echo) as other:
            await other.configure()
            await other.append(level(3))
            await other.finish()
        call.socket.transport.abort()
    assert call.errors() == ["event_too_large"] and other.audio() == level(3)


def spin(started, stopped):
    started.set()
    try:
        while True:
            checkpoint()
    finally:
        stopped.set()


async def test_a_heavy_job_delays_no_frame_and_stops_with_its_call(monkeypatch):
    monkeypatch.setattr(media_work, "MAX_JOB_CPU_S", 1000)
    started, stopped = threading.Event(), threading.Event()
    hogs = [asyncio.create_task(MediaWork(None).run(lambda: spin(started, stopped), True)) for _ in range(20)]
    await until(started.is_set)
    assert await MediaWork(None).run(lambda: "a frame", is_heavy=False) == "a frame" and not stopped.is_set()
    for hog in hogs:
        hog.cancel()
    assert await MediaWork(None).run(stopped.is_set, is_heavy=True)


async def test_a_job_has_a_limit_of_processor_time(monkeypatch):
    monkeypatch.setattr(media_work, "MAX_JOB_CPU_S", 0.01)
    with pytest.raises(MediaError, match="too long"):
        await MediaWork(None).run(lambda: spin(threading.Event(), threading.Event()), is_heavy=False)


def test_a_caller_in_line_holds_only_its_last_voice():
    pending = PendingInput()
    for number in range(99):
        assert not pending.hold(
            ev.Configure({"reference_audio": bytes([number]) * 1_900_000, "speed": 2}), None, "caller"
        )
    held = [event.persona for event, *_ in pending.release()]
    assert held[:-1] == [{"speed": 2}] * 98 and held[-1]["reference_audio"][0] == 98


async def test_a_model_is_not_opened_without_a_voice_that_is_still_being_read(monkeypatch):
    monkeypatch.setattr("gateway.calls.call.TICK_S", 0.01)
    monkeypatch.setattr("duplex.session.OPEN_WITHIN_S", 0.5)
    real = inline.decode_audio
    monkeypatch.setattr(inline, "decode_audio", lambda *given: time.sleep(1) or real(*given))
    update = {
        "type": "session.update",
        "session": {"gateway": {"reference_audio": b64(awkward.wav_at(16_000))}},
    }
    async with (
        gateway_for(model := Witness(features=frozenset({"reference_audio"}))) as server,
        client(server) as call,
    ):
        await call.socket.send(json.dumps(update))
        await until(lambda: model.openings)
    assert model.openings[0].persona.reference_audio
