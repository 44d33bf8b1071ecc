import asyncio
import json
import math
import time

import numpy as np
import pytest

from duplex_codecs import pcm
from gateway.base.settings import MAX_MESSAGE_BYTES
from gateway.calls import images, media_work
from tests.support.clients import b64, client, said
from tests.support.media import level, near, noise, opened, pieces, samples, shape, silence, solid, tone
from tests.support.models import Answerer, Witness
from tests.support.servers import gateway_for, until

FRAME = "input_video_frame.append"
APPEND = "input_audio_buffer.append"


async def test_exactly_one_second_at_the_default_rate_gets_its_unit(echo):
    async with client(echo) as call:
        await call.append(tone(1, 24_000))
        event = await call.next("response.output_audio_transcript.delta")
        await call.send("input_audio_buffer.commit")
        await call.next("response.done")
    assert event["delta"] == "unit 0: 16000 samples, base none, composite none. "
    assert len(call.audio()) == 48_000


async def test_chunks_that_split_samples_change_nothing_and_a_close_sends_the_padded_tail(echo):
    async with client(echo) as call:
        await call.configure()
        await call.append(noise(2.4), chunk_bytes=1323)
        await call.finish()
    assert call.audio() == noise(2.4) + silence(0.6) and call.socket.close_code == 1000
    assert [event["sample_offset"] for event in call.all("response.output_audio.delta")] == [
        0,
        16_000,
        32_000,
    ]


async def test_a_tone_at_44_khz_is_the_same_in_any_pieces(echo):
    async def heard(chunk_bytes):
        async with client(echo) as call:
            await call.configure(rate=44_100)
            await call.append(tone(2, 44_100), chunk_bytes)
            await call.finish()
        return call.audio()

    whole = await heard(10**6)
    assert len(whole) == 2 * 88_200 and await heard(777) == whole


@pytest.mark.parametrize(("name", "law"), [("audio/pcmu", "ulaw"), ("audio/pcma", "alaw")])
async def test_g711_both_ways(echo, name, law):
    async with client(echo) as call:
        formats = {side: {"format": {"type": name}} for side in ("input", "output")}
        await call.send("session.update", session={"audio": formats})
        await call.append(pcm.encode(tone(1, 8000), law))
        await call.finish()
    back = samples(pcm.decode(call.audio(), law))
    assert len(back) == 8000 and np.abs(back[124:-100] - samples(tone(1, 8000))[100:-124]).max() < 600


async def test_unit_k_holds_sound_k_and_frames_k_for_600_units_sent_fast():
    model = Witness()
    async with gateway_for(model) as server, client(server) as call:
        await call.configure()
        for k in range(600):
            for slot in range(5):
                await call.frame(solid((k % 16 * 16, k // 16 * 6, slot * 50), (48, 48)))
                await call.append(level(k, 0.2))
            await asyncio.sleep(0)
        await call.finish()
    assert call.audio() == b"".join(map(level, range(600))) and not call.warnings()
    for k, unit in enumerate(model.units):
        tiled = opened(unit.composite)
        seen = [
            opened(unit.base).getpixel((8, 8)),
            *map(tiled.getpixel, [(24, 24), (78, 24), (24, 78), (78, 78)]),
        ]
        assert all(
            near(pixel, (k % 16 * 16, k // 16 * 6, slot * 50), 7) for slot, pixel in enumerate(seen)
        ), k


@pytest.mark.parametrize(("budget", "most"), [(None, 448 * 448), (50_000, 50_000), (0, None)])
async def test_1080p_is_scaled_to_the_budget(budget, most):
    model = Witness()
    async with gateway_for(model, image_budget=budget) as server, client(server) as call:
        await call.configure(gateway={"unit_reports": "pictures"})
        for slot in range(5):
            await call.frame(shape("red", (1920, 1080)), timestamp_ms=200 * slot)
        await call.append(silence(1))
        report = await call.next("gateway.unit")
    base, tiled = (opened(image).size for image in model.units[0].images)
    assert (math.prod(base) <= most and math.prod(tiled) <= 2 * most) if most else tiled == (3846, 2166)
    assert (report["frames"], report["tokens"], report["base"]) == (5, 145, b64(model.units[0].base))


async def test_a_slow_tiler_gets_only_chosen_frames_and_blocks_nothing(monkeypatch):
    rendered, render = [], images.render

    def slow(chosen, budget):
        rendered.append(chosen.frame_count)
        time.sleep(0.05)
        return render(chosen, budget)

    monkeypatch.setattr(media_work, "render", slow)
    async with gateway_for(Witness()) as server, client(server) as call:
        await call.configure()
        for piece in range(25 * 20):
            await call.frame(solid("red"))
            await call.append(level(piece // 25, 0.04))
        await call.finish()
    assert rendered == [5] * 20 and call.audio() == b"".join(map(level, range(20)))


async def test_a_frame_found_damaged_only_when_decoded_costs_that_frame():
    model, damaged = Witness(), shape("red")[:3000] + b"\xff\xd9"
    async with gateway_for(model, image_budget=0) as server, client(server) as call:
        await call.configure()
        for slot, image in enumerate([damaged, shape("blue"), shape("red"), damaged, shape("red")]):
            await call.frame(image, timestamp_ms=200 * slot)
        await call.append(silence(1))
        await call.finish()
    assert call.errors() == ["invalid_image"] * 2
    assert model.units[0].base == shape("blue") and opened(model.units[0].composite).size == (640, 966)


def item(**part):
    return {
        "type": "conversation.item.create",
        "item": {"type": "message", "role": "user", "content": [part]},
    }


BAD_INPUT = [
    ("{broken", "invalid_json"),
    (b"\xff\x00binary", "invalid_json"),
    ("", "invalid_json"),
    ('{"type":"session.update","session":{"a":' + "[" * 100_000, "invalid_json"),
    ("[1]", "invalid_event"),
    ({}, "invalid_event"),
    ({"type": "dance"}, "unknown_event"),
    ({"type": APPEND}, "invalid_value"),
    ({"type": APPEND, "audio": 5}, "invalid_value"),
    ({"type": APPEND, "audio": "not base64!"}, "invalid_base64"),
    ({"type": FRAME, "image": "***"}, "invalid_base64"),
    ({"type": FRAME, "image": b64(b"hello")}, "invalid_image"),
    ({"type": FRAME, "image": b64(shape("red")[:3000])}, "invalid_image"),
    ({"type": FRAME, "image": b64(solid("red", (17_000, 1)))}, "invalid_image"),
    ({"type": FRAME, "image": b64(solid("red")), "timestamp_ms": -1}, "invalid_value"),
    ({"type": FRAME, "image": "A" * MAX_MESSAGE_BYTES}, "event_too_large"),
    ({"type": "session.update", "session": {"instructions": 5}}, "invalid_value"),
    ({"type": "session.update", "session": {"audio": {"input": {"format": {"rate": 1}}}}}, "invalid_value"),
    (item(type="input_image", image_url="http://127.0.0.1:9/cat.jpg"), "invalid_value"),
    (item(type="input_text", text="x" * 40_000), "invalid_value"),
    ({"type": "conversation.item.create", "item": {"type": "function_call_output"}}, "invalid_value"),
]


async def test_each_bad_message_gets_one_typed_error_and_the_call_goes_on(echo):
    async with client(echo) as call:
        await call.configure()
        for message, code in BAD_INPUT:
            await call.append(level(1, 0.1))
            is_event = isinstance(message, dict)
            await call.socket.send(json.dumps(message | {"event_id": code}) if is_event else message)
            error = (await call.next("error"))["error"]
            assert (error["type"], error["code"]) == ("invalid_request_error", code), error
            assert error["event_id"] == (code if is_event and code != "event_too_large" else None)
        await call.finish()
    assert len(call.errors()) == len(BAD_INPUT)
    assert call.audio().rstrip(b"\0") + b"\0" == level(1, len(BAD_INPUT) / 10)


async def test_nan_samples_cost_only_their_append(echo):
    async with client(echo) as call:
        await call.configure()
        await call.send(
            "session.update",
            session={"audio": {"input": {"format": {"type": "audio/float32", "rate": 16_000}}}},
        )
        half = pcm.encode(noise(0.5), "float32")
        for chunk in (half, np.float32([np.nan] * 10).tobytes(), half):
            await call.send(APPEND, audio=b64(chunk))
        await call.finish()
    assert call.errors() == ["invalid_audio"] and call.audio() == noise(0.5) * 2


async def test_a_duplex_model_takes_image_items_as_frames_and_refuses_text_that_it_cannot_read():
    model = Witness(features=frozenset())
    async with gateway_for(model) as server, client(server) as call:
        await call.configure()
        await call.socket.send(
            json.dumps(item(type="input_image", image_url=f"data:image/jpeg;base64,{b64(solid('red'))}"))
        )
        await call.socket.send(json.dumps(item(type="input_text", text="Hello")))
        await call.append(silence(1))
        await call.finish()
    assert model.units[0].base == solid("red")
    assert "text_input" in call.all("error")[0]["error"]["message"]


async def test_echo_answers_typed_text(echo):
    async with client(echo) as call:
        await call.type("<b>héllo</b>")
        assert said(await call.next("response.done")) == "You wrote: <b>héllo</b>"


async def test_a_dropped_connection_frees_its_slot(echo):
    async with client(echo) as call:
        await call.append(silence(1, 24_000))
        await call.next("response.created")
        call.socket.transport.abort()
    await until(lambda: not echo.registry.calls and echo.worker.calls == 0)
    assert (await echo.registry.pool.store.groups())[""].busy == 0


async def test_appends_taken_without_a_task_keep_their_place_among_other_events(echo):
    sound = noise(3)
    async with client(echo) as call:
        await call.configure()
        for number, piece in enumerate(pieces(sound, 640), 1):
            await call.append(piece)
            if number == 70:
                await call.send("input_audio_buffer.commit")
            await asyncio.sleep(0.002 * (number % 3))  # Some arrive alone, and some in a burst.
        await call.finish()
    assert call.audio() == sound[:44_800].ljust(64_000, b"\0") + sound[44_800:].ljust(64_000, b"\0")


async def test_a_model_that_owes_a_transcript_and_gives_none_does_not_hold_up_a_close():
    class Deaf(Answerer):
        def cue(self, cue):
            return ()

    async with gateway_for(Deaf()) as server, client(server) as call:
        await call.configure(turn_detection=None)
        await call.append(tone(1))
        await call.send("input_audio_buffer.commit")
        await call.finish()
    (heard,) = call.all("conversation.item.input_audio_transcription.completed")
    assert heard["transcript"] == "" and not call.warnings()
