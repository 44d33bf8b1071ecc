"""The link to the MiniCPM-o demo's backend and to llama.cpp-omni, against stand-ins."""

import base64

import pytest

from duplex_codecs import pcm
from gateway.links import minicpm
from gateway.prompts.record import HEADING
from tests.support import stand_ins
from tests.support.clients import client
from tests.support.media import level, samples, silence, solid, speech
from tests.support.servers import calling, until

both_servers = pytest.mark.parametrize("kind", [stand_ins.MiniCpm, stand_ins.LlamaCppOmni])


async def video_second(call, second, audio):
    for at in (0, 400):
        await call.frame(solid("red"), timestamp_ms=1000 * second + at)
    await call.append(audio)


async def test_the_persona_arrives_in_its_form_and_the_slot_is_closed_over_http():
    async with calling(model := stand_ins.MiniCpm()) as call:
        await call.configure(instructions="Be kind.", temperature=0.2, gateway={"sampling": {"top_k": 5}})
        await call.append(silence(1))
        await call.finish()
        await until(lambda: model.closed_over_http == ["s1"])
    (opening,) = model.openings
    assert opening["system_prompt"] == "Be kind."
    assert opening["config"].items() >= {"top_k": 5, "temperature": 0.2}.items()
    assert base64.b64decode(opening["voice"]["ref_audio_base64"]) == pcm.encode(speech("see"), "float32")


async def test_a_video_call_outlives_its_rollovers():
    async with calling(model := stand_ins.MiniCpm()) as call:
        await call.configure()
        for second in range(120):
            await video_second(call, second, silence(1))
        await call.finish()
    assert not call.errors() and set(call.warnings()) == {"context_rollover"}
    assert len(model.units) == 120 and len(model.openings) >= 3
    assert model.closed_over_http[:2] == ["s1", "s2"]


async def test_the_next_caller_gets_the_default_prompt_and_none_of_the_last_ones_settings():
    async with calling(model := stand_ins.MiniCpm()) as first:
        await first.configure(instructions="Be kind.", gateway={"sampling": {"top_k": 5, "listen_top_k": 2}})
        await first.append(silence(1))
        await first.finish()
        async with client(first.server) as second:
            await second.configure()
            await until(lambda: len(model.openings) == 2)
    assert model.openings[1]["system_prompt"] == "Streaming Omni Conversation."
    assert model.configs[1]["top_k"] == 20 and "listen_top_k" not in model.configs[1]


async def test_the_servers_own_times_and_token_counts_are_reported():
    async with calling(stand_ins.MiniCpm()) as call:
        await call.configure(gateway={"unit_reports": "timings"})
        await call.append(silence(1) + level(1000))
        await call.finish()
    reports = [(unit["worker_ms"], unit["context_tokens"]) for unit in call.all("gateway.unit")]
    assert reports == [(321, 120), (321, 140)]


@both_servers
async def test_an_interrupt_forces_a_listen_and_keeps_the_session(kind):
    async with calling(model := kind()) as call:
        await call.configure(rate=24_000)
        await call.append(level(1000, 1.5))
        await call.next("response.output_audio.delta")
        await call.send("response.cancel")
        await call.append(level(2000, 1.5) + level(3000, 1.5) + silence(3))
        await call.finish()
    assert [forced for _, _, forced in model.units] == [False, True, False, False, False]
    assert len(model.openings) == 1
    assert [event["response"]["status"] for event in call.all("response.done")] == ["cancelled", "completed"]
    assert samples(call.audio(call.all("response.done")[1]["response"]["id"]))[12_000::24_000][0] == 3000


@both_servers
async def test_new_instructions_reopen_the_model_with_the_transcript(kind):
    async with calling(model := kind()) as call:
        await call.configure(instructions="One.")
        await call.append(level(1000) + silence(1))
        await call.next("response.done")
        await call.configure(instructions="Two.")
        await call.append(silence(5), real_time=True)  # It waits for a quiet moment.
        await call.finish()
    prompts = [opening["system_prompt"] for opening in model.openings]
    assert prompts == ["One.", f'Two.\n\n{HEADING}\nassistant: "word"']


async def test_llama_cpp_omni_gets_no_composites_and_its_trailing_audio_is_whole():
    async with calling(model := stand_ins.LlamaCppOmni(), "?composites=0") as call:
        await call.configure()
        for second in range(4):
            await video_second(call, second, level(1000 * (second < 3)))
        await call.finish()
    assert [len(images) for _, images, _ in model.units] == [1] * 4
    assert len(call.audio()) == 3 * 32_000


async def test_a_busy_server_is_not_disturbed_and_is_a_named_error(monkeypatch):
    monkeypatch.setattr(minicpm, "SLOT_WAIT_S", 0.2)
    async with calling(model := stand_ins.MiniCpm(), "?slots=2") as first:
        model.fatal = None  # Refusing a session would also stop the model under the first one.
        await first.configure()
        await until(lambda: model.openings)
        async with client(first.server, first=None) as second:
            await second.send("session.update", session={})
            await second.rest()
    assert second.errors() == ["worker_busy"] and second.socket.close_code == 1013


async def test_the_reason_for_a_refusal_is_logged_and_mapped(caplog):
    model = stand_ins.MiniCpm(active="someone else's")
    model.health = stand_ins.StandIn().health  # As if the other session had only just begun.
    async with calling(model) as call:
        await call.configure()
        await call.rest()
    assert call.errors() == ["worker_busy"] and "already has an active session" in caplog.text
