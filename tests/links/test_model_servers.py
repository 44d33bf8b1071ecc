"""Calls through each link to that server's own code, with a scripted model."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from gateway.links.base import LinkError, LinkOptions
from gateway.links.schemes import make_endpoint
from gateway.links.websocket import upstream
from tests.support.clients import client, microphone, run_tools, sdk_client
from tests.support.media import rms, shape, silence, solid, speech
from tests.support.model_servers import EVERY_KIND, Moshi, SglangOmni, VllmOmni, one_slot_and_a_spare
from tests.support.models import WEATHER
from tests.support.peers import rtc_client
from tests.support.servers import calling, gateway, run

AUDIO = "response.output_audio.delta"


def endings(call):
    return {event["response"]["id"]: event["response"]["status"] for event in call.all("response.done")}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("kind", EVERY_KIND)
async def test_check_passes_and_each_client_waits_talks_interrupts_and_fails_over(kind):
    async with EVERY_KIND[kind]().running() as peer:
        checked = await asyncio.to_thread(run, "check", peer.url)
        assert checked.returncode == 0 and 'It spoke: "' in checked.stdout, checked.stdout
        for connect, sound in ((sdk_client, AUDIO), (rtc_client, "output_audio_buffer.started")):
            async with one_slot_and_a_spare(peer) as server, AsyncExitStack() as stack:
                async with client(server):
                    call = await stack.enter_async_context(connect(server, first="session.queued"))
                await call.next("session.created")
                await call.configure()
                say = await stack.enter_async_context(microphone(call))
                await call.frame(shape("red"))
                say(speech("see"))
                first = (await call.next(sound))["response_id"]
                await call.send("response.cancel")  # It is an error unless a reply is being heard.
                await call.send("session.heartbeat")
                await call.next("session.heartbeat_ack")
                since = len(call.events)
                server.lose_worker()
                await call.next("gateway.worker_back")
                say(speech("see"))
                second = (await call.next(sound))["response_id"]
                while second not in (ended := endings(call)):
                    await call.next("response.done")
            assert ended[second] == "completed" and not call.errors()
            # A busy machine makes a model late, and the gateway rightly says so.
            late = ("overload", "overload_over", "model_starting", "audio_skipped")
            warnings = [e for e in call.all("gateway.warning") if e["code"] not in late]
            assert [e["code"] for e in warnings if e.get("param") != "camera"] == ["worker_lost"]
            if connect is sdk_client:  # Over WebRTC, a frame counts only if the first audio has overtaken it.
                has_camera = "camera" in call.all("session.created")[0]["session"]["capabilities"]["has"]
                assert len(warnings) == 1 + (not has_camera)
            assert not [e for e in call.events[since:] if "delta" in e and e.get("response_id") == first]
            if connect is sdk_client:
                assert 3.5 < len(call.audio(second)) / 32_000 < 5 and rms(call.audio(second)) > 4000


@pytest.mark.parametrize(
    ("peer", "name"),
    [
        (VllmOmni(newest=True), "MiniCPM-o"),
        *((VllmOmni(plugin=plugin), plugin) for plugin in ("nemotron", "qwen", "aura")),
        (SglangOmni(nemotron=True), "nemotron"),
        (Moshi(personaplex=True), "personaplex"),
    ],
    ids=["newest-minicpm", "0.30-nemotron", "0.30-qwen", "0.30-aura", "sglang-nemotron", "personaplex"],
)
async def test_the_other_releases_and_models_answer_and_a_voice_they_lack_is_only_a_warning(peer, name):
    async with calling(peer) as call, microphone(call) as say:
        assert name.lower() in call.events[0]["session"]["capabilities"]["worker"].lower()
        await call.configure()
        await call.send("session.update", session={"audio": {"output": {"voice": "marin"}}})
        await call.next("session.updated")
        say(speech("see"))
        assert (await call.next("response.done"))["response"]["status"] == "completed"
    assert rms(call.audio()) > 4000 and not call.errors() and "unsupported_feature" in call.warnings()


@pytest.mark.parametrize("kind", ["nemotron", "qwen", "speech-to-speech"])
async def test_a_tool_is_called_and_the_model_speaks_after_its_result(kind):
    async with calling(EVERY_KIND[kind](reply=1)) as call, microphone(call) as say:
        await call.configure(tools=[WEATHER])
        say(speech("see"))
        (asked,), answer = await run_tools(call, "sunny")
    assert asked["name"] == "get_weather" and not call.errors()
    assert rms(call.audio(answer["response"]["id"])) > 3000


async def test_a_server_that_finds_other_turns_than_the_gateway_did_keeps_each_transcript_with_its_turn():
    question = speech("see")
    ignored, split = question[-8000:], question + silence(12) + question
    async with calling(EVERY_KIND["speech-to-speech"](reply=1)) as call:
        await call.configure(turn_detection=None)
        for turns in ((ignored, question), (split, ignored, question)):
            for turn in turns:
                await call.append(turn)
                await call.send("input_audio_buffer.commit")
            await call.send("response.create")
            assert (await call.next("response.done"))["response"]["status"] == "completed"
    heard = call.all("conversation.item.input_audio_transcription.completed")
    transcripts = {event["item_id"]: event["transcript"] for event in heard}
    turns = [transcripts[event["item_id"]] for event in call.all("input_audio_buffer.committed")]
    assert turns[:2] == turns[3:] == ["", "A question?"] and not call.errors()


@pytest.mark.parametrize("kind", ["joyai", "aura"])
async def test_a_model_that_watches_is_silent_until_it_has_something_to_say(kind):
    async with calling(peer := EVERY_KIND[kind](reply=1)) as call, microphone(call):
        await call.configure()
        await call.frame(solid("red"))
        async with asyncio.timeout(30):
            while not any(unit["done"] for unit in await peer.units()):
                await asyncio.sleep(0.2)
        await call.frame(solid("blue"))
        done = await call.next("response.done")
    assert len(call.all("response.created")) == 1 and rms(call.audio(done["response"]["id"])) > 4000


async def test_sglang_omni_gets_the_base_frame_and_the_composite():
    async with calling(peer := SglangOmni()) as call:
        await call.configure(instructions="Be kind.")
        for at in (0, 400, 1000):
            await call.frame(solid("red"), timestamp_ms=at)
        await call.append(silence(3))
        await call.finish()
        seen = (await peer.sessions())[-1]
    assert seen["pictures"] == [2, 1, 0] and "Be kind." in seen["instructions"] and seen["has_voice"]


async def test_personaplex_gets_its_prompts_and_an_interrupt_costs_it_no_context():
    async with calling(peer := Moshi(personaplex=True)) as call, microphone(call) as say:
        await call.send(
            "session.update", session={"instructions": "Be kind.", "audio": {"output": {"voice": "NATM1"}}}
        )
        await call.configure()
        say(speech("see"))
        await call.next(AUDIO)
        await call.send("response.cancel")
        await call.next("response.done")
        (seen,) = await peer.sessions()
    assert "Be kind." in seen["text_prompt"] and seen["voice_prompt"] == "NATM1.pt"


async def test_a_moshi_that_another_caller_holds_is_busy(monkeypatch):
    async with calling(peer := Moshi()) as first:
        await first.configure()
        await first.append(silence(1))
        async with asyncio.timeout(30):
            while not any(each.get("steps") for each in await peer.sessions()):
                await asyncio.sleep(0.1)
        monkeypatch.setattr(upstream, "OPEN_TIMEOUT_S", 0.2)
        async with gateway(peer.url) as other, client(other) as second:
            await second.configure()
            await second.rest()
    assert second.errors() == ["worker_busy"]


async def test_a_server_of_another_protocol_is_named_as_that():
    async with SglangOmni().running() as sglang, VllmOmni().running() as vllm:
        for scheme, peer, words in (
            ("sglang-omni", vllm, "no realtime capabilities"),
            ("moshi", vllm, "403"),
        ):
            backend = make_endpoint(f"{scheme}+ws://127.0.0.1:{peer.port}", LinkOptions())
            with pytest.raises(LinkError, match=words):
                await backend.probe()
        checked = await asyncio.to_thread(run, "check", f"realtime+ws://127.0.0.1:{sglang.port}")
    assert checked.returncode == 1 and "scheme" in checked.stdout
