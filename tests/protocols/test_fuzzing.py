"""Whatever arrives, only typed errors come of it."""

import json
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Done, Failure, Open, Output, Prompt, Transcript, Unit
from duplex.errors import CallError
from gateway.dialects.choice import DIALECTS
from gateway.links.minicpm import MiniCpmLink
from gateway.links.moshi import MoshiLink
from gateway.links.realtime.endpoint import RealtimeLink
from gateway.links.vllm_omni.frames import NemotronLink
from gateway.links.vllm_omni.minicpm import MiniCpmPluginLink
from gateway.links.vllm_omni.turn_based import WatcherLink
from gateway.protocols import native as wire
from gateway.protocols.inline import AudioChunk, decode_chunks
from tests.support.clients import b64
from tests.support.media import level, solid
from tests.support.stepped import DUPLEX, TURN_BASED, Stepped

AUDIO, IMAGE = b64(level(9000, 0.6)), b64(solid("red"))
FORMAT = {"type": "audio/pcm", "rate": 16_000}
DETECTION = {"type": "server_vad", "threshold": 0.5, "silence_duration_ms": 100}
SESSION = {
    "instructions": "x",
    "voice": "v",
    "modalities": ["text"],
    "temperature": 1,
    "ref_audio": None,
    "input_audio_format": "pcm16",
    "output_audio_format": "g711_ulaw",
    "turn_detection": DETECTION,
    "audio": {"input": {"format": FORMAT, "turn_detection": DETECTION}, "output": {"format": FORMAT}},
    "gateway": {"unit_reports": "timings", "sampling": {"top_k": 1}, "reference_audio": None},
    "extra_body": {"auto_response": True},
}
PARTS = [{"type": "input_text", "text": "x"}, {"type": "input_image", "image_url": IMAGE}]
TOOL = {"name": "t", "parameters": {"type": "OBJECT", "properties": {"a": {"items": {"type": "STRING"}}}}}
DELEGATION = {"type": "responses", "responses": {"instructions": "x", "tools": [TOOL], "tool_choice": TOOL}}
CLIENT_EVENTS = [
    {"type": "session.update", "session": SESSION},
    {"type": "session.init", "payload": {"config": {"temperature": 1}, "voice": {"ref_audio_base64": AUDIO}}},
    {"type": "input.append", "input": {"audio": AUDIO, "video_frames": [IMAGE] * 3, "max_slice_nums": 1}},
    {"type": "input_audio_buffer.append", "audio": AUDIO, "video_frames": [IMAGE], "format": "pcm16"},
    {"type": "input_video_frame.append", "image": IMAGE, "composite": IMAGE, "timestamp_ms": 5},
    {"type": "input_audio_buffer.commit", "event_id": "e"},
    {"type": "conversation.item.create", "item": {"id": "i", "content": PARTS}, "previous_item_id": "root"},
    {"type": "conversation.item.truncate", "item_id": "i", "audio_end_ms": 1},
    {"type": "response.create", "response": {"instructions": "x", "metadata": {"a": "b"}}},
    {"type": "response.cancel", "response_id": "r"},
    {"type": "playback.ack", "played_ms": 1},
    {"type": "turn.signal", "event": "barge_in"},
    {"type": "session.update", "session": {"tools": [TOOL], "tool_choice": TOOL}},
    {
        "type": "conversation.item.create",
        "item": {"type": "function_call_output", "call_id": "c", "output": "x"},
    },
    {"setup": {"tools": [{"functionDeclarations": [TOOL]}], "sessionResumption": {"handle": "kw=="}}},
    {
        "setup": {
            "generationConfig": {"topK": 1, "temperature": 1},
            "systemInstruction": {"parts": [{"text": "x"}]},
        }
    },
    {
        "realtimeInput": {
            "audio": {"data": AUDIO, "mimeType": "audio/pcm;rate=8000"},
            "video": {"data": IMAGE},
        }
    },
    {"realtimeInput": {"text": "x", "activityStart": {}, "activityEnd": {}}},
    {
        "clientContent": {
            "turns": [{"parts": [{"text": "x", "functionCall": {"args": {}}}]}],
            "turnComplete": True,
        }
    },
    {
        "type": "session.start",
        "session": {"model": "m", "audio": {"format": FORMAT}, "delegation": DELEGATION},
    },
    {"type": "session.start", "session": {"model": "m", "input": [{"role": "user", "content": PARTS[:1]}]}},
    {"type": "session.update", "session": {"delegation": DELEGATION}},
    {"type": "session.input_audio.append", "audio": AUDIO},
    {"type": "session.commentary.append", "content": "x", "delegation_id": None},
    {"type": "response.item.create", "item": {"content": PARTS}},
    {"toolResponse": {"functionResponses": [{"id": "c", "response": {"a": 1}}]}},
]
SERVER_EVENTS = [
    {"type": "response.output_audio.delta", "delta": AUDIO, "sample_rate_hz": 24_000, "server_event_seq": 1},
    {"type": "response.output.delta", "kind": "audio", "audio": AUDIO, "metrics": {"kv_cache_length": 1}},
    {"type": "error", "error": {"code": "x", "message": "y"}},
    {"type": "response.listen", "response_id": "r"},
]
ODD = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(
        [AUDIO[:-3], "/////w==", IMAGE[:200], "\ud800", "file:///x", 10**400, -1, 1e300, "wav"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "rate", "id"]), inner)
    ),
    max_leaves=3,
)


@st.composite
def damaged(draw, value):
    """`value` with one of its parts, at any depth, replaced."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if not keys or draw(st.integers(0, 9)) == 5:
        return draw(ODD)
    key, copy = draw(st.sampled_from(keys)), value.copy()
    copy[key] = draw(damaged(value[key]))
    return copy


def texts(events):
    whole = st.sampled_from(events)
    return (whole.flatmap(damaged) | whole).map(json.dumps) | st.binary(max_size=20) | st.just("[" * 100_000)


@pytest.mark.parametrize("name", DIALECTS)
@settings(max_examples=200)
@given(st.sampled_from([DUPLEX, TURN_BASED]), st.lists(texts(CLIENT_EVENTS), min_size=3, max_size=10))
def test_a_dialect_and_its_session_survive_anything(name, capabilities, messages):
    dialect, call = DIALECTS[name].for_request("call_test", {}), Stepped(capabilities)
    for text in ['{"type":"session.init"}', *messages]:
        for event, _ in dialect.decode(text):
            with suppress(CallError):
                event = ev.Audio(decode_chunks([event])) if isinstance(event, AudioChunk) else event
                event = ev.AudioItem(decode_chunks(event.pcm)) if isinstance(event, ev.AudioItem) else event
            assert isinstance(event, ev.ClientEvent | fx.ClientUpdate | AudioChunk)
            call.effects.append(event) if isinstance(event, fx.ClientUpdate) else call(event)
        call.acknowledge()
    told = [message for news in call.all(fx.ClientUpdate) for message in dialect.encode(news)]
    errors = [
        event["error"] for event in json.loads(msgspec.json.encode(told)) if event.get("type") == "error"
    ]
    assert all(error["code"] and error["type"] == "invalid_request_error" for error in errors)
    assert not call.all(fx.Ended) and all(map(wire.encode, call.all(Open | Prompt)))


NATIVE = [
    Open(),
    Unit(1, 2, b"ab", b"c"),
    Output(0, b"ab", metadata={"usage": {"output_tokens": 1}}),
    Done(0, 0.1, 5),
    Transcript("a", "b"),
    Failure("a", "b", 0),
]


@settings(max_examples=600)
@given(
    st.sampled_from(NATIVE).map(wire.encode).map(msgspec.msgpack.decode).flatmap(damaged),
    st.integers(0, 60),
    st.binary(max_size=3),
)
def test_the_native_link_gives_typed_errors_or_messages_that_a_session_can_take(message, place, junk):
    try:
        whole = msgspec.msgpack.encode(message)
    except (OverflowError, UnicodeError):
        whole = junk
    for data in (whole, whole[:place] + junk + whole[place + 1 :], junk.decode("latin-1")):
        for decode in (wire.decode_hello, wire.decode_request):
            with suppress(wire.WireError):
                decode(data)
        with suppress(wire.WireError):
            call, dialect = Stepped(), DIALECTS["openai"]("call_test", {})
            call(ev.Audio(level(1)))
            call(wire.decode_answer(data) or ev.Tick())
            assert msgspec.json.encode(
                [message for news in call.all(fx.ClientUpdate) for message in dialect.encode(news)]
            )


@pytest.mark.parametrize(
    "kind", [MiniCpmPluginLink, MiniCpmLink, NemotronLink, WatcherLink, RealtimeLink, MoshiLink]
)
@settings(max_examples=200)
@given(texts(SERVER_EVENTS))
def test_a_model_servers_messages_raise_only_what_its_link_names(kind, text):
    link = kind(SimpleNamespace(name="server", capabilities=DUPLEX))
    with suppress(ValueError, RecursionError):  # `receive` turns these into upstream_malformed.
        link.on_message(text, 0)
    assert all(isinstance(answer, Output | Failure | Done) for answer in link._answers)


@pytest.mark.parametrize("fields", [{"rate": 0}, {"rate": 2**40}, {"pcm": b"odd"}])
def test_audio_that_cannot_be_played_is_a_malformed_message(fields):
    with pytest.raises(wire.WireError):
        wire.decode_answer(msgspec.msgpack.encode({"type": "Output", "epoch": 0, **fields}))
