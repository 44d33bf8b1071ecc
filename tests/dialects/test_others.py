import asyncio
import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import AsyncOpenAI
from openai.types.beta.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Output, Prompt, Turn, Unit
from duplex_codecs import pcm
from gateway.dialects.choice import DIALECTS
from gateway.links import wire
from gateway.models.echo import Echo
from tests.support.clients import b64, client
from tests.support.media import level, opened, shape, solid, tone
from tests.support.models import Answerer, Witness
from tests.support.servers import gateway_for
from tests.support.stepped import TURN_BASED, Stepped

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


TYPES = [
    *(
        "session.update",
        "session.init",
        "session.event_ack",
        "input.append",
        "input_audio_buffer.append",
        "playback.ack",
    ),
    *("input_audio_buffer.commit", "input_video_frame.append", "conversation.item.create", "response.create"),
    *("conversation.item.truncate", "conversation.item.delete", "response.cancel", "turn.signal", "barge_in"),
]
KEYS = [
    "session",
    "payload",
    "input",
    "audio",
    "output",
    "format",
    "rate",
    "type",
    "item",
    "content",
    "role",
    "text",
    "image",
    "image_url",
    "timestamp_ms",
    "id",
    "item_id",
    "video_frames",
    "response",
    "turn_detection",
    "threshold",
    "gateway",
    "reference_audio",
    "ref_audio",
    "voice",
    "config",
    "temperature",
    "input_audio_format",
    "sample_rate_hz",
    "modalities",
    "audio_end_ms",
    "played_ms",
    "max_slice_nums",
    "hints",
    "extra_body",
    "instructions",
]
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from([0, 1, -1, 8000, 0.5, 1e300, 2**70]),
    st.sampled_from(
        [
            "",
            "é",
            "pcm16",
            "pcm_f32le",
            "audio/float32",
            "server_vad",
            "input_text",
            "input_image",
            "user",
            "data:,",
        ]
    ),
    st.sampled_from([b64(shape("red")[:900]), b64(solid("red")), b64(b"RIFFxxxx"), b64(b"\xff" * 7)]),
)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=5),
    max_leaves=12,
)
shaped = st.builds(
    lambda kind, fields: json.dumps(fields | {"type": kind}),
    st.sampled_from(TYPES),
    st.dictionaries(st.sampled_from(KEYS), values, max_size=5),
)


@pytest.mark.parametrize("name", DIALECTS)
@settings(max_examples=200)
@given(st.lists(shaped | st.binary(max_size=30) | st.text(max_size=30), min_size=1, max_size=5))
def test_fuzzed_messages_give_only_events_and_typed_errors(name, messages):
    dialect, call = DIALECTS[name]("call", {}), Stepped(TURN_BASED)
    for text in ['{"type":"session.update","session":{}}', *messages]:
        for event, _ in dialect.decode(text):
            assert isinstance(event, ev.ClientEvent | fx.News)
            call.effects.append(event) if isinstance(event, fx.News) else call(event)
    errors = [
        message
        for news in call.all(fx.News)
        for message in dialect.encode(news)
        if message["type"] == "error"
    ]
    assert all(
        error["error"]["code"] and error["error"]["type"] == "invalid_request_error" for error in errors
    )
    assert not call.session.ended


@settings(max_examples=500)
@given(st.sampled_from([wire.decode_request, wire.decode_answer, wire.decode_hello]), st.data())
def test_a_fuzzed_native_link_gives_only_typed_errors(decode, data):
    valid = [
        Unit(1, 0, b"ab"),
        Prompt((Turn("a", "user", "é"),)),
        Output(0, b"ab", metadata={"a": [1]}),
        wire.Hello(1, TURN_BASED),
    ]
    message = bytearray(wire.encode(data.draw(st.sampled_from(valid))))
    for place, value in data.draw(
        st.lists(st.tuples(st.integers(0, len(message) - 1), st.integers(0, 255)), max_size=3)
    ):
        message[place] = value
    try:
        decoded = decode(bytes(message))
    except wire.WireError:
        return
    if isinstance(decoded, Output):  # What decodes must be safe for the session too.
        assert len(Stepped()(decoded)) <= 4
