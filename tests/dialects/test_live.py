"""OpenAI Live, through the SDK's own client and against its own types."""

import base64

import httpx
import openai
import pytest
from openai.types.responses import ResponseFunctionToolCall, ResponseUsage

from duplex_codecs import pcm
from gateway.models.echo import Echo
from gateway.recording.reader import read_recording
from gateway.recording.records import InputAudio
from tests.support.clients import LIVE_EVENT, client, live_client, microphone
from tests.support.media import level, near, opened, rms, samples, silence, speech
from tests.support.models import WEATHER, Agent, Answerer, Witness
from tests.support.network import Relay
from tests.support.peers import accept, stock_peer
from tests.support.servers import gateway, gateway_for, until, worker

TOOLS = {"type": "responses", "responses": {"model": "any", "instructions": "Use tools.", "tools": [WEATHER]}}


def wrapped(call):
    return [each["event"] for each in call.all("response.event")]


def infos(call):
    return [each["message"] for each in call.all("info")]


async def test_a_wait_in_line_a_question_a_tool_and_an_interrupt():
    async with gateway_for(model := Agent(), slots=1) as server, live_client(server) as call:
        async with client(server):
            assert (await call.start("info", instructions="Be kind.", delegation=TOOLS))["code"] == "queued"
        started = await call.next("session.started")
        async with microphone(call) as say:
            say(speech("colour"))
            delegation = (await call.next("session.delegation.created"))["delegation"]
            while wrapped(call)[-1:] == [] or wrapped(call)[-1]["type"] != "response.completed":
                await call.next("response.event")
            asked = ResponseFunctionToolCall.model_validate(wrapped(call)[1]["item"])
            result = {"type": "function_call_output", "call_id": asked.call_id, "output": "sunny"}
            await call.send("response.item.create", item=result)
            await call.send("response.create")
            await call.until("sunny")
            say(speech("see"))
            await call.until("Goodbye.")
        await call.send("session.close")
        closed = await call.next("session.closed")
    assert started["client_event_id"] == "start" and started["session"]["instructions"] == "Be kind."
    assert model.prompts[0].persona.instructions == "Be kind.\n\nUse tools." and not call.errors()
    assert call.text("input") == "Is it raining in Paris? Stop and say goodbye."
    first, second = call.all("session.input_transcript.delta")
    assert first["start_ms"] + 1000 < first["end_ms"] < second["start_ms"]
    assert call.text().startswith("It is sunny.") and call.text().count("So.") < 20
    assert {each["delegation_id"] for each in call.all("response.event")} == {delegation["id"]}
    assert [each["type"].partition(".")[2] for each in wrapped(call)] == [
        *("created", "output_item.done", "completed"),
        *("created", "completed"),
    ]
    assert ResponseUsage.model_validate(wrapped(call)[-1]["response"]["usage"]).output_tokens
    assert not samples(call.audio()[:16_000]).any() and rms(call.audio()) > 1000
    assert closed["reason"] == "close_requested" and closed["usage"]["seconds"] > 3


async def test_history_and_the_three_appends_reach_the_model_and_commentary_is_spoken():
    roles = ("developer", "user", "assistant")
    history = [{"role": role, "content": [{"text": role}]} for role in roles]
    async with gateway_for(model := Answerer()) as server, live_client(server) as call:
        await call.start(input=history)
        for kind in ("instructions", "thinking", "commentary"):
            await call.send(f"session.{kind}.append", event_id=kind, content=kind, delegation_id=None)
            assert (await call.next(f"session.{kind}.appended"))["client_event_id"] == kind
        await call.until("First sentence. Second sentence.")
    (prompt,) = model.prompts
    assert [turn.role for turn in prompt.history] == ["system", "user", "assistant", *["system"] * 3]
    assert prompt.history[-1].text.endswith("commentary") and not infos(call)


async def test_what_a_duplex_model_cannot_do_is_said_once_and_is_no_error():
    history = [{"role": "user", "content": [{"text": "Hello."}]}] * 128
    async with gateway_for(model := Witness(features=frozenset())) as server, live_client(server) as call:
        await call.start(input=history, delegation=TOOLS, speech_eagerness="high")
        for _ in range(2):
            await call.send("session.commentary.append", content="Say hello.", delegation_id=None)
        await call.append(level(5000))
        await call.until("unit 0")
    told = " ".join(infos(call))
    assert [told.count(word) for word in ("tools", "instructions", "set sentences", "transcript")] == [1] * 4
    assert not call.errors() and len(model.openings[0].history) == 128


async def test_a_mute_from_the_sideband_silences_the_model_and_the_recording_but_not_the_sideband(tmp_path):
    async with (
        gateway_for(model := Witness(), record=tmp_path, api_keys=["key"]) as server,
        live_client(server, "key") as call,
    ):
        call_id = (await call.start())["session"]["id"]
        async with live_client(server, "key", sideband_of=call_id) as backend:
            assert (await backend.next("session.started"))["session"]["id"] == call_id
            for number, state in enumerate(("mute", "unmute")):
                await backend.send(f"session.input_audio.{state}", event_id=state)
                assert (await backend.next(f"session.input_audio.{state}d"))["client_event_id"] == state
                await call.append(level(5000))
                await backend.until(f"unit {number}")
            await backend.send("session.input_audio.append", audio="AAAA")
            await backend.sdk.live.sessions.hangup(call_id)
            assert (await backend.next("session.closed"))["reason"] == "close_requested"
    assert [unit.pcm for unit in model.units] == [silence(1), level(5000)]
    recorded = [each for _, each in read_recording(next(tmp_path.iterdir())) if isinstance(each, InputAudio)]
    assert b"".join(each.pcm for each in recorded) == silence(1) + level(5000)
    heard = b"".join(base64.b64decode(each["audio"]) for each in backend.all("session.input_audio.append"))
    assert abs(len(heard) - 96_000) < 400 and abs(rms(heard) - 5000) < 50 and rms(backend.audio()) > 100
    assert all(each["end_ms"] > each["start_ms"] for each in backend.all("session.output_audio.delta"))


@pytest.mark.parametrize("encoding", ["pcmu", "pcma"])
async def test_g711_goes_both_ways(encoding):
    name = {"pcmu": "ulaw", "pcma": "alaw"}[encoding]
    async with gateway_for(Echo()) as server, live_client(server) as call:
        await call.start(audio={"format": {"type": f"audio/{encoding}", "rate": 8000}})
        await call.append(pcm.encode(level(4000), name))
        await call.until("unit 1")
    heard = samples(pcm.decode(call.audio(), name))
    assert abs(heard[:400]).max() < 10 and (abs(heard - 4000) < 150).sum() > 7500


@pytest.mark.parametrize(
    ("session", "named"),
    [
        ({"store": True}, "store"),
        ({"triggers": [{}]}, "triggers"),
        ({"delegation": {"type": "decisions"}}, "decisions"),
        ({"client": {"data_channel": {"allowed_client_events": []}}}, "data_channel"),
        ({"audio": {"format": {"type": "audio/pcm", "rate": 44_100}}}, "rate"),
    ],
)
async def test_a_start_that_we_cannot_honour_is_refused_by_name_with_a_bare_close(session, named):
    async with gateway_for(Echo()) as server, live_client(server) as call:
        await call.start("error", **session)
        (refusal,) = await call.rest()
    assert named in refusal["error"]["message"]


async def test_a_bad_event_gets_an_error_and_an_update_changes_only_the_delegation():
    async with gateway_for(model := Agent()) as server, live_client(server) as call:
        await call.start(instructions="Be kind.", delegation=TOOLS)
        for kind, fields, named in (
            ("session.start", {"session": {"model": "m"}}, "only once"),
            ("decision.create", {}, "decision.create"),
            ("transport.dtmf.send", {}, "dtmf"),
            ("session.output_audio.fixture.play", {}, "fixture"),
            ("session.thinking.append", {"content": 5}, "content"),
            ("session.update", {"session": {"instructions": "x"}}, "instructions"),
            ("session.update", {"session": {"delegation": {"type": "client"}}}, "type"),
        ):
            await call.send(kind, event_id=named, **fields)
            error = (await call.next("error"))["error"]
            assert named in error["message"] and error["client_event_id"] == named
        changes = {
            "instructions": "Guess.",
            "tools": [{"type": "web_search"}],
            "reasoning": {"effort": "low"},
        }
        await call.send("session.update", session={"delegation": {"type": "responses", "responses": changes}})
        assert (await call.next("session.updated"))["session"]["delegation"]["responses"]["model"] == "any"
        await call.send("response.create")
        await call.until("Hello.")
        with pytest.raises(openai.NotFoundError, match="SIP"):
            await call.sdk.live.sessions.reject("call_1", status_code=486)
    assert (model.prompts[0].persona.instructions, model.prompts[0].persona.tools) == (
        "Be kind.\n\nGuess.",
        None,
    )
    assert len(infos(call)) == 2


async def test_a_secret_a_failover_and_the_time_limit():
    async with (
        worker(Echo()) as served,
        Relay(served.url[5:]) as relay,
        gateway(relay.url, api_keys=["key"], max_duration_s=7) as server,
        httpx.AsyncClient(headers={"api-key": "key"}) as http,
    ):
        terms = {"session": {"instructions": "Hidden."}, "gateway": {"locked": True}}
        secret = (await http.post(f"{server.http}/v1/realtime/client_secrets", json=terms)).json()["value"]
        async with live_client(server, secret) as call, microphone(call):
            await call.start(instructions="Mine.")
            await call.until("unit 0")
            relay.cut()
            closed = await call.next("session.closed")
    assert closed["reason"] == "expired" and "Hidden" not in str(call.events) and not call.errors()
    assert {"worker_lost", "worker_back", "max_duration"} <= {each["code"] for each in call.all("info")}


async def test_a_webrtc_call_brings_base_frames_and_composites_and_is_heard():
    events = []
    async with (
        gateway_for(model := Witness()) as server,
        stock_peer("video/H264", on_event=events.append) as peer,
        openai.AsyncOpenAI(base_url=f"{server.http}/v1", api_key="unused") as sdk,
    ):
        transport = {"type": "webrtc", "sdp": peer.localDescription.sdp}
        made = await sdk.live.create(session={"model": "gpt-live-1"}, transport=transport)
        await accept(peer, made.transport.sdp)
        await until(lambda: any(unit.composite for unit in model.units) and max(peer.heard, default=0) > 4000)
        await sdk.live.sessions.hangup(made.session.id)
        await until(lambda: "session.closed" in events[-1])
    kinds = [LIVE_EVENT.validate_json(each, strict=True).type for each in events]
    assert kinds[0] == "session.started" and "session.output_transcript.delta" in kinds
    assert "session.output_audio.delta" not in kinds
    assert near(opened(next(unit.base for unit in model.units if unit.base)).getpixel((9, 9)), (255, 0, 0))
