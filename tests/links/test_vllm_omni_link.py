"""The link to vLLM-Omni, against its own server code with a scripted model."""

import asyncio
import random
import time

import pytest

from duplex_codecs import pcm
from gateway.prompts.record import HEADING
from tests.support.clients import b64, client, said
from tests.support.media import level, silence, solid, tone
from tests.support.model_servers import VllmOmni
from tests.support.servers import calling, until

QUESTION = tone(1)


async def in_real_time(call, audio, jitter_s=0):
    """Each 100 ms of audio is up to `jitter_s` late."""
    chance, started = random.Random(1), time.monotonic()
    for count, at in enumerate(range(0, len(audio), 3200), 1):
        await asyncio.sleep(started + count / 10 + chance.uniform(0, jitter_s) - time.monotonic())
        await call.append(audio[at : at + 3200])


async def video(call, seconds):
    for second in range(seconds):
        for at in (0, 400):
            await call.frame(solid("red", (640, 480)), timestamp_ms=1000 * second + at)
        await call.append(silence(1))


def answers(call):
    return [(done["response"]["status"], said(done).split()) for done in call.all("response.done")]


async def test_the_persona_reaches_the_model_and_the_slot_is_freed():
    async with calling(peer := VllmOmni(), voice=None) as call:
        reference = f"data:audio/wav;base64,{b64(pcm.to_wav(level(5), 16_000))}"
        await call.configure(instructions="Be kind.", temperature=0.2, gateway={"reference_audio": reference})
        await call.append(silence(1))
        await call.finish()
        await until(lambda: not call.server.registry.calls)
        (session,) = await peer.sessions()
    assert (session["instructions"], session["reference_bytes"], session["closed"]) == (
        "Be kind.",
        64_000,
        True,
    )
    assert session["config"]["duplex_stage_sampling_params"]["0"]["temperature"] == 0.2


@pytest.mark.parametrize("unit_s", [0.2, 0.7])
async def test_an_interrupt_costs_the_next_answer_nothing_and_no_old_speech_follows(unit_s):
    async with calling(peer := VllmOmni(unit_s=unit_s, reply=4.6)) as call:
        await call.configure()
        audio = QUESTION + silence(3) + QUESTION + silence(6)
        speaking = asyncio.create_task(in_real_time(call, audio))
        await call.next("response.output_audio.delta")
        await call.send("response.cancel")
        await speaking
        await call.finish()
        (session,) = await peer.sessions()
    (first, _), second = answers(call)
    assert (first, second) == ("cancelled", ("completed", [f"a1w{word}" for word in range(5)]))
    assert len(call.audio()) / 32_000 == pytest.approx(1 + 4.6, abs=0.01)
    assert sum(unit["force_listen"] for unit in session["units"]) == 1
    assert {unit["epoch"] for unit in session["units"]} == {0}  # A cancel would have emptied its context.


async def test_jitter_puts_no_made_up_silence_among_the_callers_units():
    async with calling(peer := VllmOmni(unit_s=0.2, reply=8)) as call:
        await call.configure()
        await in_real_time(call, QUESTION + silence(9), jitter_s=0.15)
        await call.finish()
        units = await peer.units()
    assert [unit["inserted"] for unit in units] == [False] * 10
    assert sum(unit["spoken"] for unit in units) == 8 * 24_000


async def test_a_slow_server_gets_lighter_units_and_the_caller_is_told():
    async with calling(peer := VllmOmni(unit_s=2)) as call:
        await call.configure(gateway={"unit_reports": "timings"})
        for second in range(8):
            for at in (0, 400):
                await call.frame(solid("red"), timestamp_ms=1000 * second + at)
            await in_real_time(call, silence(1))
        assert sum(not unit["done"] for unit in await peer.units()) <= 2
        await call.finish()
        units = await peer.units()
    assert call.warnings()[0] == "overload" and "close_timeout" not in call.warnings()
    assert [len(unit["frames"]) for unit in (units[0], units[-1])] == [2, 0]
    assert [unit["done"] for unit in units] == [True] * 8  # The close waited for the model.
    reports = call.all("gateway.unit")
    assert all(report["worker_ms"] >= 1900 for report in reports) and reports[-1]["round_trip_ms"] > 6000
    assert [report["late"] for report in reports] == [True] * 8


@pytest.mark.parametrize(("context", "window"), [(40_960, 8000), (4096, 3840)])
async def test_a_video_call_slides_a_window_that_fits_the_servers_context(context, window, caplog):
    caplog.set_level("INFO", "gateway")
    async with calling(peer := VllmOmni(max_model_len=context)) as call:
        await call.configure()
        await video(call, 100)
        await call.finish()
        (session,) = await peer.sessions()
    assert len(session["units"]) == 100 and not call.warnings()
    assert (
        session["window"].items()
        >= {"sliding_window_mode": "basic", "basic_window_high_tokens": window}.items()
    )
    assert f"openbmb/MiniCPM-o-4_5, duplex, a context of {context:,} tokens (from the server)" in caplog.text


@pytest.mark.parametrize(
    ("context", "query", "fits"),
    [(40_960, "?window=0", 40_960), (4096, "?window=0", 4096), (40_960, "?window=0&context=4096", 4096)],
)
async def test_without_a_window_the_model_is_reopened_only_when_its_context_is_full(context, query, fits):
    async with calling(peer := VllmOmni(max_model_len=context), query) as call:
        await call.configure()
        await video(call, 100)
        await call.finish()
        sessions = await peer.sessions()
    used = [sum(unit["tokens"] for unit in session["units"]) for session in sessions]
    assert sum(len(session["units"]) for session in sessions) == 100 and max(used) <= fits
    assert len(sessions) == 1 if fits > 4096 else min(used[:-1]) > fits / 2


async def test_the_model_may_speak_in_a_silent_room():
    async with calling(peer := VllmOmni()) as call:
        await call.configure()
        await call.append(silence(3))
        await call.finish()
        assert [unit["force_listen"] for unit in await peer.units()] == [False] * 3


async def test_a_voice_and_a_token_limit_that_minicpm_o_would_mistake_are_not_offered():
    async with calling(peer := VllmOmni()) as call:
        await call.configure(max_output_tokens=3)
        await call.append(silence(1))
        await call.finish()
        (session,) = await peer.sessions()
    assert not {"voice", "max_output_tokens"} & set(call.events[0]["session"]["capabilities"]["features"])
    assert 3 not in session["config"]["duplex_stage_max_tokens"].values()


async def test_new_instructions_reopen_the_model_with_the_transcript():
    async with calling(peer := VllmOmni(reply=0.5)) as call:
        await call.configure(instructions="One.")
        await call.append(QUESTION + silence(1))
        await call.next("response.done")
        await call.configure(instructions="Two.")
        await call.append(silence(5), real_time=True)  # It waits for a quiet moment.
        await call.finish()
        prompts = [session["instructions"] for session in await peer.sessions()]
    assert prompts == ["One.", f'Two.\n\n{HEADING}\nassistant: "a0w0"']


async def test_a_full_server_is_a_named_error():
    async with calling(VllmOmni(max_sessions=1), "?slots=2") as first:
        await first.configure(gateway={"unit_reports": "timings"})
        await first.append(silence(1))
        await first.next("gateway.unit")
        async with client(first.server, first=None) as second:
            await second.send("session.update", session={})
            await second.rest()
    assert second.errors() == ["worker_busy"] and second.socket.close_code == 1013


async def test_missing_reference_audio_says_what_to_do():
    async with calling(VllmOmni(), voice=None) as call:
        await call.configure()
        assert "--reference-audio" in (await call.next("error"))["error"]["message"]
