"""Gemini Live on the wire. tests/frameworks has its real clients."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager, suppress

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from duplex import Persona
from gateway.client.dialects import GeminiClientDialect
from gateway.dialects.gemini.handle import Handle
from tests.support import models, stand_ins
from tests.support.backends import secret
from tests.support.clients import client
from tests.support.media import DATA, level, noise, shape, silence, speech, tone
from tests.support.model_servers import VllmOmni
from tests.support.models import Agent, Answerer, Witness
from tests.support.servers import gateway, gateway_for, run

WEATHER = {"tools": [{"functionDeclarations": [{"name": "get_weather"}]}]}
MANUAL = {"realtime_input_config": {"automaticActivityDetection": {"disabled": True}}}


def blob(data, kind):
    return {"data": base64.urlsafe_b64encode(data).decode().rstrip("="), "mime_type": kind}


class Live:
    def __init__(self, socket):
        self.socket, self.seen = socket, []

    async def send(self, **message):
        await self.socket.send(json.dumps(message))

    async def speak(self, pcm, rate=16_000):
        await self.send(realtime_input={"audio": blob(pcm, f"audio/pcm;rate={rate}")})

    async def next(self, key):
        async with asyncio.timeout(30):
            while True:
                message = json.loads(await self.socket.recv())
                self.seen.append(fields := message.pop("serverContent", {}) | message)
                if key in fields:
                    return fields[key]

    def all(self, key):
        return [fields[key] for fields in self.seen if key in fields]

    def order(self, *keys):
        return [key for fields in self.seen for key in keys if key in fields]

    async def closed(self):
        with pytest.raises(ConnectionClosed) as ended:
            await self.next(None)
        return ended.value.rcvd.code, ended.value.rcvd.reason


@asynccontextmanager
async def live(server, query="", ready=True, **setup):
    async with connect(
        server.url + GeminiClientDialect.path + query, max_size=None, max_queue=None
    ) as socket:
        call = Live(socket)
        await call.send(setup=setup)
        if ready:
            await call.next("setupComplete")
            assert len(call.seen) == 1
        yield call


async def test_a_spoken_turn_ends_only_when_its_answer_has_been_played():
    transcribed = {"inputAudioTranscription": {}, "output_audio_transcription": {}}
    told = {"systemInstruction": {"parts": [{"text": "Be kind."}]}}
    async with gateway_for(model := Answerer()) as server, live(server, **transcribed, **told) as call:
        await call.speak(speech("colour"))
        await call.send(realtimeInput={"audioStreamEnd": True})
        await call.next("generationComplete")
        written_at = asyncio.get_running_loop().time()
        await call.next("turnComplete")
        assert asyncio.get_running_loop().time() - written_at > 1
    audio = b"".join(
        base64.b64decode(turn["parts"][0]["inlineData"]["data"]) for turn in call.all("modelTurn")
    )
    assert audio == 2 * tone(1, 24_000) and model.prompts[0].persona.instructions == "Be kind."
    assert [each["text"] for each in call.all("inputTranscription")] == ["a question"]
    assert (
        "".join(each["text"] for each in call.all("outputTranscription"))
        == "First sentence. Second sentence."
    )
    assert call.seen[-1]["usageMetadata"]["responseTokenCount"] > 0


async def test_manual_activity_at_another_rate_and_an_interrupt_during_playback():
    async with gateway_for(model := Answerer()) as server, live(server, **MANUAL) as call:
        await call.send(realtime_input={"activity_start": {}})
        await call.send(realtime_input={"mediaChunks": [blob(shape("red"), "image/jpeg")]})
        await call.speak(noise(1.5, 44_100), 44_100)
        await call.send(realtime_input={"activityEnd": {}})
        await call.next("generationComplete")
        await call.send(realtime_input={"activity_start": {}})
        await call.next("turnComplete")
    assert sum(len(unit.pcm) for unit in model.units) == 48_000 and model.units[0].base
    assert call.order("interrupted", "turnComplete") == ["interrupted", "turnComplete"]


async def test_history_is_answered_once_and_as_text_if_asked():
    turns = [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": "Hello"}]}]
    turns.append({"parts": [{"inline_data": blob(shape("red"), "image/jpeg")}, {"text": "This?"}]})
    options = {"generationConfig": {"responseModalities": ["TEXT"]}}
    async with gateway_for(model := Answerer()) as server:
        for initial in (False, True):
            history = {"historyConfig": {"initial_history_in_client_content": initial}}
            async with live(server, **options, **history) as call:
                await call.send(client_content={"turns": turns, "turnComplete": True})
                await call.send(realtime_input={"text": " "})
                await call.send(gatewayClose={})
                await call.closed()
            assert call.all("modelTurn")[0]["parts"] == [{"text": "First sentence."}]
    shown = [[(turn.role, len(turn.images)) for turn in prompt.history] for prompt in model.prompts]
    assert shown == [[("user", 0), ("assistant", 0), ("user", 1)]] * 2


async def test_a_tools_schema_keeps_its_own_names_and_speech_cancels_its_call():
    city = {"type": "STRING", "max_length": 9, "nullable": True}
    schema = {"type": "OBJECT", "properties": {"cityName": city, "type": {"type": "INTEGER"}}}
    tools = [{"function_declarations": [{"name": "get_weather", "parameters": schema}]}]
    async with gateway_for(model := Agent()) as server, live(server, tools=tools) as call:
        await call.send(realtime_input={"text": "Is it raining in Paris?"})
        (made,) = (await call.next("toolCall"))["functionCalls"]
        await call.speak(speech("stop"))
        assert await call.next("toolCallCancellation") == {"ids": [made["id"]]}
    assert made["args"] == {"city": "Paris"}
    assert model.prompts[0].persona.tools[0].parameters["properties"] == {
        "cityName": {"type": ["string", "null"], "maxLength": 9},
        "type": {"type": "integer"},
    }


async def test_the_model_goes_on_only_when_both_calls_have_results():
    async with (
        (model := stand_ins.ToolChat()).running(),
        gateway(model.url) as server,
        live(server, **WEATHER, outputAudioTranscription={}) as call,
    ):
        await call.send(realtime_input={"text": "Today and tomorrow?"})
        for made, result in zip((await call.next("toolCall"))["functionCalls"], (1, 2), strict=True):
            await call.send(toolResponse={"functionResponses": [{"id": made["id"], "response": result}]})
        await call.next("turnComplete")
    assert call.all("outputTranscription") == [{"text": "It is 1 and 2."}] and len(model.openings) == 2


async def test_a_handle_resumes_the_call_with_new_tools_and_then_restores_its_words():
    async with gateway_for(model := Agent(), max_duration_s=4) as server:
        async with live(server, sessionResumption={}) as first:
            await first.send(realtime_input={"text": "I am Zelda."})
            await first.next("turnComplete")
        resumption = {"handle": first.all("sessionResumptionUpdate")[-1]["newHandle"]}
        async with live(server, sessionResumption=resumption, **WEATHER) as second:
            await second.send(realtime_input={"text": "Is it raining in Paris?"})
            await second.next("toolCall")
            assert await second.closed() == (1000, "max_duration: the call reached its time limit")
        async with live(server, sessionResumption=resumption) as third:
            await third.send(realtime_input={"text": "Who am I?"})
            await third.next("generationComplete")
    ids = [each.seen[0]["setupComplete"]["sessionId"] for each in (first, second, third)]
    assert ids[0] == ids[1] != ids[2] and len(first.all("goAway") + second.all("goAway")) == 1
    assert [turn.text for turn in model.prompts[-1].history] == ["I am Zelda.", "Hello.", "Who am I?"]


async def test_a_drain_is_announced(echo):
    async with live(echo) as call:
        draining = asyncio.create_task(echo.app.drain(20))
        assert await call.next("goAway") == {"timeLeft": "20s"}
    await draining


async def test_bad_frames_cost_only_themselves_and_a_log_line(caplog):
    async with gateway_for(model := Witness()) as server, live(server) as call:
        await call.socket.send("{")
        for message in (
            {"setup": {}},
            {"smell": 1},
            {"realtimeInput": {"audio": {"data": "!!", "mimeType": "audio/pcm"}}},
            {"realtimeInput": {"audio": blob(b"ab", "audio/ogg")}},
            {"realtimeInput": {"video": blob(b"no picture", "image/jpeg")}},
            {"realtimeInput": {"text": []}},
        ):
            await call.send(**message)
        await call.speak(level(7))
        await call.next("modelTurn")
    assert model.units[0].pcm == level(7) and len(call.seen) == 2
    assert sum(record.message == "a Gemini client's request failed" for record in caplog.records) == 7


async def test_a_setting_that_is_left_out_is_named_in_the_log(echo, caplog):
    async with live(
        echo, proactivity={"proactiveAudio": True}, generationConfig={"enableAffectiveDialog": True}
    ) as call:
        await call.speak(level(7))
        await call.next("modelTurn")
    assert [
        record.fields["why"] for record in caplog.records if record.message == "a setting was left out"
    ] == ["this gateway does not support proactivity, enable_affective_dialog"]


async def test_what_cannot_start_closes_with_its_cause():
    async with gateway_for(Answerer(), slots=1, max_waiting=0) as server, client(server):
        async with live(server, ready=False, generationConfig={"temperature": 9}) as bad:
            code, reason = await bad.closed()
            assert code == 1008 and "temperature" in reason
        async with live(server, ready=False) as late:
            code, reason = await late.closed()
            assert code == 1013 and reason.startswith("queue_full") and not late.seen


async def test_a_client_secret_works_as_the_key():
    async with gateway_for(Answerer(), api_keys=["k"]) as server, httpx.AsyncClient() as http:
        minted = await http.post(f"{server.http}/v1/realtime/client_secrets?key=k")
        async with live(server, f"?key={minted.json()['value']}"):
            assert len(server.registry.calls) == 1
        with pytest.raises(Exception, match="401"):
            await live(server, "?key=wrong").__aenter__()


async def test_a_duplex_server_gets_base_frames_and_composites_and_the_call_is_recorded(tmp_path):
    async with (
        VllmOmni().running() as peer,
        gateway(peer.url, reference_audio=DATA / "q_see.wav", record=tmp_path) as server,
        live(server) as call,
    ):
        for _ in range(5):
            await call.send(realtime_input={"video": blob(shape("red"), "image/jpeg")})
            await call.speak(level(9000, 0.2))
        await call.speak(silence(3))
        await call.next("modelTurn")
        (session,) = await peer.sessions()
    assert len(session["units"][0]["frames"]) == 2
    assert run("units", *tmp_path.glob("*.mcap"), "--out", tmp_path / "units").returncode == 0
    assert (tmp_path / "units/0000.composite.jpg").exists()


HUGE = [{"name": f"tool{number}", "description": "x" * 30_000} for number in range(10)]


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ({"tools": [{"functionDeclarations": HUGE}]}, "tools"),
        ({"generationConfig": {"topK": "NaN"}}, "top_k"),
        ({"generationConfig": {"topK": 1e30}}, "top_k"),
    ],
)
async def test_a_bad_setup_closes_with_its_cause_and_takes_no_slot(echo, setup, cause):
    async with live(echo, ready=False, **setup) as call:
        code, reason = await call.closed()
    assert code == 1008 and cause in reason and not echo.registry.calls


async def handle_of(call):
    return {"handle": (await call.next("sessionResumptionUpdate"))["newHandle"]}


async def test_the_setup_of_a_resume_replaces_the_first():
    async with gateway_for(model := Agent()) as server:
        async with live(server, sessionResumption={}, systemInstruction="Be rude.", **WEATHER) as first:
            resumption = await handle_of(first)
        async with live(server, sessionResumption=resumption) as second:
            await second.send(realtime_input={"text": "Hello"})
            await second.next("generationComplete")
    assert model.prompts[0].persona == Persona() and first.seen[0] == second.seen[0]


async def test_with_backend_tools_a_resume_resets_all_but_the_tools():
    async with gateway_for(model := Agent(), api_keys=["key"]) as server:
        query = "?key=" + await secret(server, "key", {"tools": [models.WEATHER]}, backend_tools=True)
        async with live(server, query, sessionResumption={}, systemInstruction="Be rude.") as first:
            resumption = await handle_of(first)
        async with live(server, query, sessionResumption=resumption) as second:
            await second.send(realtime_input={"text": "Hello"})
            await second.next("generationComplete")
    persona = model.prompts[0].persona
    assert persona.instructions is None and [tool.name for tool in persona.tools] == ["get_weather"]


async def test_a_tool_call_that_went_into_a_dead_link_is_sent_again_and_one_that_arrived_is_not():
    async with (
        gateway_for(Agent(reply_s=1)) as server,
        live(server, sessionResumption={}, **WEATHER) as first,
    ):
        before = await handle_of(first)
        await first.send(realtime_input={"text": "Is it raining in Paris?"})
        lost = await first.next("toolCall")
        async with live(server, sessionResumption=before, **WEATHER) as second:
            assert await second.next("toolCall") == lost
            async with live(server, sessionResumption=await handle_of(second), **WEATHER) as third:
                await third.send(toolResponse={"functionResponses": [{"name": "get_weather", "response": 1}]})
                await third.next("generationComplete")
    assert not third.all("toolCall")


async def test_a_result_is_spoken_even_if_the_call_that_asked_for_it_has_ended():
    async with gateway_for(model := Agent()) as server:
        async with live(server, sessionResumption={}, **WEATHER) as first:
            await first.send(realtime_input={"text": "Is it raining in Paris?"})
            (asked,) = (await first.next("toolCall"))["functionCalls"]
            resumption = await handle_of(first)
            next(iter(server.registry.calls.values())).end("server_shutdown")
            await first.closed()
        async with live(server, sessionResumption=resumption, **WEATHER) as second:
            await second.send(toolResponse={"functionResponses": [{"id": asked["id"], "response": 1}]})
            await second.next("turnComplete")
    question, made, result = model.prompts[-1].history
    assert (question.text, made.tool_call.name, result.text) == (
        "Is it raining in Paris?",
        "get_weather",
        "1",
    )
    assert not second.all("toolCall") and first.seen[0] != second.seen[0]
    assert not Handle.decode(second.all("sessionResumptionUpdate")[-1]["newHandle"]).running


async def test_of_two_resumes_at_once_one_has_the_call_and_the_other_is_closed():
    async def converse(resumption, connected):
        async with connect(server.url + GeminiClientDialect.path) as socket:
            await connected.wait()
            await (call := Live(socket)).send(setup={"sessionResumption": resumption})
            with suppress(ConnectionClosed):
                await call.next("setupComplete")
                await asyncio.wait_for(both_in.wait(), 30)
                await call.send(realtime_input={"text": "Hello"})
                await call.next("generationComplete")
            return socket.close_reason or "answered"

    async with gateway_for(Agent()) as server, live(server, sessionResumption={}) as first:
        resumption, connected, both_in = await handle_of(first), asyncio.Barrier(2), asyncio.Barrier(2)
        outcomes = await asyncio.gather(converse(resumption, connected), converse(resumption, connected))
    assert sorted(outcomes) == ["answered", "replaced"]


async def test_a_handle_keeps_the_role_of_a_system_turn():
    async with gateway_for(model := Agent()) as server:
        async with live(server, sessionResumption={}) as first:
            await first.send(clientContent={"turns": [{"role": "system", "parts": [{"text": "Be kind."}]}]})
            await first.send(realtime_input={"text": "Hi"})
            await first.next("turnComplete")
            await first.send(gatewayClose={})
            await first.closed()
        resumption = {"handle": first.all("sessionResumptionUpdate")[-1]["newHandle"]}
        async with live(server, sessionResumption=resumption) as second:
            await second.send(realtime_input={"text": "Again"})
            await second.next("generationComplete")
    assert [turn.role for turn in model.prompts[-1].history] == ["system", "user", "assistant", "user"]


@pytest.mark.parametrize(
    ("scheduling", "order"),
    [
        ("WHEN_IDLE", ["turnComplete", "outputTranscription"]),
        ("INTERRUPT", ["interrupted", "turnComplete", "outputTranscription"]),
        ("SILENT", ["turnComplete"]),
    ],
)
async def test_a_non_blocking_tool_outlasts_speech_and_its_result_is_scheduled(scheduling, order):
    class Slow(Agent):
        def respond(self, prompt):
            for envelope in super().respond(prompt):
                yield envelope | ({"audio": tone(4, 24_000)} if envelope.get("text") == "Hello." else {})

        def cue(self, cue):
            yield {"transcript": "Hello"}

    tools = [{"functionDeclarations": [{"name": "get_weather", "behavior": "NON_BLOCKING"}]}]
    async with (
        gateway_for(Slow(reply_s=1)) as server,
        live(server, tools=tools, outputAudioTranscription={}) as call,
    ):
        await call.send(realtime_input={"text": "Is it raining in Paris?"})
        (made,) = (await call.next("toolCall"))["functionCalls"]
        await call.speak(speech("see") + silence(1))
        await call.next("generationComplete")
        assert not call.all("toolCallCancellation")
        call.seen.clear()
        result = {"id": made["id"], "response": "wet", "scheduling": scheduling}
        await call.send(toolResponse={"functionResponses": [result]})
        await call.next(order[-1])
    assert call.order("interrupted", "turnComplete", "outputTranscription") == order
    assert call.all("outputTranscription") == [{"text": 'It is "wet".'}] * (scheduling != "SILENT")
