"""With the real `DuplexClient`."""

import asyncio

import pytest

from duplex_codecs.pcm import to_wav
from gateway.base.tasks import in_background
from gateway.models.echo import Echo
from tests.support.clients import b64, client
from tests.support.media import level, noise, shape, silence, solid, speech, tone
from tests.support.models import Answerer, Witness
from tests.support.network import Relay
from tests.support.servers import gateway_for, until
from tests.support.vllm_omni import vllm_omni

duplex = vllm_omni("clients.duplex")
AT_16_KHZ = duplex.SessionConfig(output_audio=duplex.AudioFormat("pcm16", 16_000))


async def first_reply(call):
    async for response in call.responses():
        if response.decision != "listen":
            return response, b"".join([chunk async for chunk in response.audio()])
    raise AssertionError("no reply")


async def test_the_minicpm_preset_streams_pairs_and_gets_every_sample_back():
    model = Witness()
    reference = f"data:audio/wav;base64,{b64(to_wav(tone(1), 16_000))}"
    config = vllm_omni("clients.minicpmo_4_5").create_duplex_session_config(ref_audio=reference)
    bases, tiles = (
        [solid((k * 40, 0, 0)) for k in range(3)],
        [solid((0, k * 40, 0), (134, 102)) for k in range(3)],
    )
    async with gateway_for(model) as server:
        async with duplex.DuplexClient(
            server.url, model="any", config=config, heartbeat_interval_s=0.05
        ) as call:
            await call.wait_for("session.heartbeat_ack", timeout_s=5)
            await call.stream_pcm(
                noise(3),
                realtime=False,
                video_frames=list(map(b64, bases)),
                stacked_video_frames=list(map(b64, tiles)),
            )
            await call.commit()
            response, audio = await first_reply(call)
            acknowledged = asyncio.ensure_future(call.wait_for("playback.acknowledged", timeout_s=5))
            await asyncio.sleep(0)
            await call.ack_playback(1500, response_id=response.response_id)
            assert (await acknowledged).raw["event"]["played_ms"] == 1500
        await until(lambda: not server.registry.calls)
    assert (response.decision, len(audio)) == ("speak", 3 * 48_000) and "unit 2" in response.transcript
    assert [unit.images for unit in model.units] == list(map(list, zip(bases, tiles, strict=True)))


@pytest.mark.parametrize("ending", [silence(1), b""], ids=["detected", "committed"])
async def test_it_reaches_a_turn_based_model_unchanged(ending):
    model = Answerer()
    async with gateway_for(model) as server, duplex.DuplexClient(server.url, model="any") as call:
        await call.stream_pcm(silence(1), realtime=False)
        assert (await anext(call.responses())).decision == "listen"
        await call.stream_pcm(speech("colour") + ending, realtime=False, video_frames=[b64(shape("red"))])
        await call.commit()
        response, audio = await first_reply(call)
    assert (response.transcript, len(audio), len(model.prompts)) == (
        "First sentence. Second sentence.",
        96_000,
        1,
    )


@pytest.mark.parametrize("half_open", [False, True])
async def test_resume_repeats_and_loses_nothing(half_open):
    model, sound = Echo(delay_ms=40), b"".join(level(k + 1) for k in range(12))
    async with gateway_for(model) as server, Relay(server.address) as relay:
        async with duplex.DuplexClient(relay.url, model="any", config=AT_16_KHZ) as call:
            token = call.resume_token

            async def cut_in_the_reply():
                await call.wait_for("input_audio_buffer.committed", timeout_s=10)
                relay.cut(half_open)

            async with in_background(cut_in_the_reply()):
                await asyncio.sleep(0)
                await call.stream_pcm(sound, realtime=False)
                await call.commit()
                _, audio = await first_reply(call)
            assert audio == sound and call.resume_token != token
        await until(lambda: not server.registry.calls)


async def test_a_wrong_token_is_refused_and_a_right_one_replaces_the_old_socket(echo):
    path = "/v1/duplex?resume=1"
    async with client(echo, path, None) as old:
        await old.send("session.update", session={})
        created = await old.next("session.created")
        ids = {"session_id": created["session"]["id"], "resume_token": created["resume_token"]}
        for change, code in (
            ({"resume_token": "é"}, "invalid_resume_token"),
            ({"session_id": "x"}, "session_resume_expired"),
            ({"last_received_server_event_seq": 99}, "invalid_session_resume"),
        ):
            async with client(echo, path, None) as stranger:
                await stranger.send("session.resume", **ids | change)
                await stranger.rest()
                assert stranger.errors() == [code]
        async with client(echo, path, None) as new:
            await new.send("session.resume", **ids, last_received_server_event_seq=0)
            assert (await new.next("session.resumed"))["attachment_generation"] == 1
            assert (await new.next("session.updated"))["server_event_seq"] == 1
            assert (await old.rest())[-1]["type"] == "session.replaced"
            await new.finish()


async def test_a_client_that_never_acknowledges_keeps_nobody_waiting():
    async with gateway_for(Echo(), slots=1) as server:
        async with client(server, "/v1/realtime?duplex=1&model=any") as gone:
            gone.socket.transport.abort()
        async with asyncio.timeout(15), client(server) as call:
            await call.finish()


async def test_formats_bad_frames_and_barge_in():
    model = Witness()
    async with gateway_for(model) as server, client(server, "/v1/duplex", None) as call:
        await call.send("session.update", session={"output_audio_format": "wav"})
        await call.send(
            "input_audio_buffer.append", audio=b64(b"\xff" * 8000), format="g711_ulaw", video_frames=["AAAA"]
        )
        delta = await call.next("response.output_audio.delta")
        await call.send("input_audio_buffer.append", audio="", video_frames=["a", "b", "c"])
        await call.send("barge_in")
        done = await call.next("response.done")
        await call.finish()
    assert (delta["format"], delta["sample_rate_hz"], delta["delta"][:5]) == ("wav", 24_000, "UklGR")
    assert (
        call.errors() == ["invalid_image", "bad_event"]
        and done["response"]["status_details"]["reason"] == "barge_in"
    )
