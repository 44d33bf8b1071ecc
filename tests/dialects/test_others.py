import asyncio
import base64

import pytest
from openai import AsyncOpenAI
from openai.types.beta.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from duplex_codecs import pcm
from gateway.models.echo import Echo
from tests.support.clients import b64, client
from tests.support.media import level, opened, silence, solid, speech, tone
from tests.support.models import Answerer, Witness
from tests.support.servers import gateway_for, until

SECOND = b64(pcm.encode(tone(1), "float32"))


async def test_the_beta_sdk_on_a_telephone_line():
    schema, events = TypeAdapter(RealtimeServerEvent), []
    async with (
        gateway_for(Answerer()) as server,
        AsyncOpenAI(websocket_base_url=f"{server.url}/v1", api_key="-") as sdk,
        sdk.beta.realtime.connect(model="gpt-4o-realtime-preview") as connection,
        asyncio.timeout(20),
    ):
        await connection.session.update(
            session={
                "input_audio_format": "g711_ulaw",
                "output_audio_format": "g711_ulaw",
                "turn_detection": None,
            }
        )
        await connection.input_audio_buffer.append(audio=b64(pcm.encode(tone(1, 8000), "ulaw")))
        await connection.input_audio_buffer.commit()
        await connection.response.create(response={"modalities": ["text", "audio"]})
        while not events or events[-1].type != "response.done":
            events.append(schema.validate_json(await connection.recv_bytes()))
    assert events[1].session.output_audio_format == "g711_ulaw"
    assert (
        sum(len(base64.b64decode(event.delta)) for event in events if event.type == "response.audio.delta")
        == 16_000
    )
    assert events[-1].response.output[0].content[0].type == "audio"
    assert {"conversation.item.created", "response.audio_transcript.done"} <= {event.type for event in events}


async def test_the_earlier_minicpm_protocol_gets_one_result_per_append():
    model = Witness(features=frozenset({"instructions", "reference_audio"}))
    async with (
        gateway_for(model) as server,
        client(server, "/v1/realtime?mode=video", "session.queue_done") as call,
    ):
        await call.send(
            "session.update",
            session={"instructions": "Hi", "ref_audio": b64(pcm.encode(level(7), "float32"))},
        )
        assert "session" not in await call.next("session.created")
        for force_listen in (False, True, False):
            await call.send(
                "input_audio_buffer.append",
                audio=SECOND,
                video_frames=[b64(solid("red"))],
                force_listen=force_listen,
            )
            await call.next("response.listen", "response.output_audio.delta")
        results = call.events[2:]
        closed = (await call.finish())[-1]
    assert [event["type"].rpartition(".")[2] for event in results] == ["delta", "listen", "delta"]
    assert results[0].keys() == {"type", "text", "audio", "end_of_turn", "kv_cache_length"}
    assert model.openings[0].persona.reference_audio == level(7) and closed["reason"] == "stopped"


@pytest.mark.parametrize("mode", ["video", "audio"])
async def test_the_current_minicpm_protocol(mode):
    model = Witness(features=frozenset({"instructions", "reference_audio", "sampling", "temperature"}))
    async with (
        gateway_for(model) as server,
        client(server, f"/v1/realtime?mode={mode}", "session.queue_done") as call,
    ):
        await call.send("input.append", input={"audio": SECOND})
        voice = {"ref_audio_base64": b64(pcm.to_wav(level(7), 16_000))}
        await call.send(
            "session.init",
            payload={"system_prompt": "Hi", "voice": voice, "config": {"temperature": 0.5, "top_k": 3}},
        )
        await call.send("input.append", input={"audio": SECOND, "video_frames": [b64(solid("red"))] * 5})
        await call.finish()
    persona = model.openings[0].persona
    assert (persona.instructions, persona.reference_audio, persona.temperature, persona.sampling) == (
        "Hi",
        level(7),
        0.5,
        {"top_k": 3},
    )
    assert [event["kind"] for event in call.all("response.output.delta")] == [
        "text",
        "audio",
        "audio",
        "listen",
    ]
    assert call.errors() == ["not_ready"] and call.warnings() == ["unsupported_feature"] * (mode == "audio")
    assert [opened(image).size for image in model.units[0].images] == [(64, 48), (134, 102)] * (
        mode == "video"
    )


async def test_a_bare_url_can_be_given_another_dialect():
    async with (
        gateway_for(Echo(), default_dialect="minicpm") as server,
        client(server, first="session.queue_done") as call,
    ):
        assert len(call.events) == 1


@pytest.mark.parametrize(
    ("query", "agent", "warnings"),
    [
        ("", "curl/8", ["unsupported_feature"]),
        ("", "Agents/Python 0.28.0", []),
        ("?extensions=1", "Agents/Python 0.28.0", ["unsupported_feature"]),
        ("?extensions=0", "curl/8", []),
    ],
)
async def test_extension_events_are_left_out_for_strict_clients(echo, query, agent, warnings):
    async with client(echo, f"/v1/realtime{query}", user_agent_header=agent) as call:
        await call.configure(tracing="auto")
        await call.finish()
    assert (call.warnings(), call.errors()) == (warnings, [])


async def test_without_its_turn_model_the_gateway_says_so_once_and_still_ends_turns(caplog, tmp_path):
    (tmp_path / "broken.onnx").write_text("no model")
    async with gateway_for(Answerer(), turn_model=str(tmp_path / "broken.onnx")) as server:
        for _ in range(2):
            async with client(server) as call:
                updated = await call.configure(turn_detection={"type": "semantic_vad", "eagerness": "high"})
                await call.append(speech("see") + silence(1.1))
                await call.next("response.done")
        await until(lambda: "cannot load the turn model" in caplog.text)
    assert caplog.text.count("turn model") == 1
    assert updated["session"]["audio"]["input"]["turn_detection"]["eagerness"] == "high"
