"""The habits of ordinary model servers, played by stand-ins, on the cascade and the chat link."""

import asyncio
import json
from contextlib import asynccontextmanager

import psutil
import pytest

from duplex.errors import CallError
from gateway.protocols import chat_completions
from tests.support import stand_ins
from tests.support.clients import b64, client, run_tools, said, spoken_turn
from tests.support.media import shape, silence, tone
from tests.support.models import WEATHER
from tests.support.servers import gateway, run

FINE = [{"content": "Fine."}]
on_both_routes = pytest.mark.parametrize("route", ["chat", "cascade"])


@asynccontextmanager
async def calling(answer, route="cascade"):
    async with stand_ins.ScriptedChat(answer).running() as chat, stand_ins.Speech().running() as speech:
        cascade = (
            f"cascade?stt_url={speech.url}&tts_url={speech.url}&llm_url={chat.url.removeprefix('chat+')}"
        )
        async with gateway(chat.url if route == "chat" else cascade) as server, client(server) as call:
            call.chat, call.speech, call.server = chat, speech, server
            yield call


async def ask(call, text="Hello."):
    await call.type(text)
    return said(await call.next("response.done"))


def calls(name, arguments, **more):
    return [
        {"tool_calls": [{"index": 0, "id": "a", "function": {"name": name, "arguments": arguments}, **more}]}
    ]


@on_both_routes
@pytest.mark.parametrize(
    ("sign", "refusal", "warnings"),
    [
        ('"tools"', "qwen2.5vl does not support tools", 1),
        ("image_url", "Invalid content type. image_url is only supported by certain models.", 1),
        ('"max_tokens"', "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", 0),
    ],
)
async def test_what_a_server_refuses_is_sent_only_once(route, sign, refusal, warnings):
    async with calling(lambda body: refusal if sign in json.dumps(body) else FINE, route) as call:
        await call.configure(tools=[WEATHER], max_output_tokens=50, output_modalities=["text"])
        await call.frame(shape("red"))
        assert [await ask(call), await ask(call)] == ["Fine."] * 2
    assert sum(sign in json.dumps(body) for body in call.chat.openings) == 1
    assert len(call.warnings()) == warnings


@on_both_routes
async def test_arguments_may_be_an_object_and_extra_content_goes_back(route):
    def answer(body):
        made = [each for message in body["messages"] for each in message.get("tool_calls", [])]
        if not made:
            return calls(WEATHER["name"], {"day": 1}, extra_content={"signature": "x"})
        return FINE if made[0].get("extra_content") == {"signature": "x"} else "The signature is missing."

    async with calling(answer, route) as call:
        await call.configure(tools=[WEATHER])
        await call.type("Will it rain?")
        (made,), done = await run_tools(call, "sunny")
    assert (json.loads(made["arguments"]), said(done)) == ({"day": 1}, "Fine.")


@on_both_routes
async def test_a_tool_that_the_server_refuses_costs_only_its_own_call_and_only_until_it_is_mended(route):
    def answer(body):
        names = [tool["function"]["name"] for tool in body.get("tools", ())]
        return "Invalid 'tools[0].name'" if "get weather" in names else [{"content": f"I have {names}."}]

    async with calling(answer, route) as careless, client(careless.server) as other:
        await careless.configure(tools=[WEATHER | {"name": "get weather"}], output_modalities=["text"])
        await other.configure(tools=[WEATHER], output_modalities=["text"])
        assert "weather" not in await ask(careless) and "get_weather" in await ask(other)
        await careless.configure(tools=[WEATHER])
        assert "get_weather" in await ask(careless)
    assert (careless.warnings(), other.warnings()) == (["model_warning"], [])


@on_both_routes
@pytest.mark.parametrize(("failures", "has_tools"), [(1, [True, True]), (2, [False, True])])
async def test_a_passing_500_teaches_nothing(route, failures, has_tools):
    answers = []
    async with calling(lambda _: answers.pop() if answers else FINE, route) as call:
        await call.configure(tools=[WEATHER])
        answers += [(500, "Failed to parse the tool call")] * failures
        for expected in has_tools:
            assert await ask(call) == "Fine." and ("tools" in call.chat.openings[-1]) == expected


@on_both_routes
@pytest.mark.parametrize("comes_last", [False, True])
async def test_two_callers_who_get_the_same_tool_call_each_keep_its_extra_content(route, comes_last):
    def answer(body):
        asker = next(message["content"] for message in body["messages"] if message["role"] == "user")
        if made := [each for message in body["messages"] for each in message.get("tool_calls", [])]:
            return [{"content": made[0]["extra_content"]["of"]}]
        extra = {"extra_content": {"of": asker}}
        if comes_last:
            return [*calls(WEATHER["name"], "{}"), {"tool_calls": [{"index": 0, **extra}]}]
        return calls(WEATHER["name"], "{}", **extra)

    async with calling(answer, route) as ann, client(ann.server) as bob:
        for call, name in ((ann, "Ann"), (bob, "Bob")):
            await call.configure(tools=[WEATHER])
            await call.type(name)
            await call.next("response.function_call_arguments.done")
        assert [said((await run_tools(call, "sunny"))[1]) for call in (ann, bob)] == ["Ann", "Bob"]


async def test_a_voice_that_one_call_was_refused_is_still_tried_for_another():
    async with calling(lambda _: FINE) as first, client(first.server) as second:
        for call in (first, second):
            await call.send("session.update", session={"audio": {"output": {"voice": "marin"}}})
            await ask(call)
    assert [body["voice"] for body in first.speech.spoken].count("marin") == 2


async def test_openais_way_of_asking_for_a_voice_and_of_streaming_it():
    def answer(body):
        if "voice" not in body["audio"]:
            return "Missing required parameter: 'audio.voice'."
        return [{"audio": {"data": b64(tone(0.5, 24_000)), "transcript": "Fine."}}]

    async with calling(answer, "chat") as call:
        assert await ask(call) == "Fine." and call.audio() == tone(0.5, 24_000)


@pytest.mark.parametrize("text", ["Let me know if there is a cheaper flight", "Do you see any free tables?"])
async def test_with_no_camera_the_model_is_asked_and_is_told_so(text):
    async with calling(lambda _: FINE) as call:
        assert await ask(call, text) == "Fine."
    told, asked = (message["content"] for message in call.chat.openings[-1]["messages"])
    assert "no picture" in told and asked == text


async def test_a_model_that_thinks_watches_by_a_tool_that_the_client_never_sees():
    def answer(body):
        last = body["messages"][-1]
        if body.get("temperature") == 0:
            return [{"content": word} for word in ("<think>", "No, ", "wait. ", "It is. ", "</think>", "Yes")]
        if last["role"] == "tool":
            return [{"content": "Gut."}]
        return (
            [{"content": "Da!"}] if "appeared" in str(last) else calls("watch_camera", '{"thing": "a cat"}')
        )

    async with calling(answer) as call:
        await call.configure(output_modalities=["text"])
        await call.frame(shape("red"))
        assert await ask(call, "Sag Bescheid, wenn die Katze kommt.") == "Gut."
        await call.frame(shape("blue"))
        await call.append(silence(2), real_time=True)
        await call.finish()
    assert [said(done) for done in call.all("response.done")] == ["Gut.", "Da!"]
    assert "watch_camera" not in json.dumps(call.events)
    assert any(body.get("reasoning_effort") == "none" for body in call.chat.openings)


@pytest.mark.parametrize("change", ["failover", "reopening"])
async def test_a_watch_by_the_tool_goes_on_at_the_next_worker(change):
    def answer(body):
        last = body["messages"][-1]
        if body.get("temperature") == 0:
            return [{"content": "Yes." if appears else "No."}]
        if last["role"] == "tool" or "appeared" in str(last):
            return [{"content": "Da!" if "appeared" in str(last) else "Gut."}]
        return calls("watch_camera", '{"thing": "a cat"}')

    appears = False
    async with calling(answer) as call:
        await call.configure(output_modalities=["text"])
        await call.frame(shape("red"))
        assert await ask(call, "Sag Bescheid, wenn die Katze kommt.") == "Gut."
        if change == "failover":
            next(each for each in psutil.Process().children() if "cascade" in each.cmdline()).kill()
            await call.next("gateway.worker_back")
        else:
            await call.send(
                "session.update", session={"audio": {"input": {"transcription": {"language": "de"}}}}
            )
        await call.append(silence(2))
        appears = True
        await call.frame(shape("blue"))
        await call.append(silence(2), real_time=True)
        assert said(await call.next("response.done")) == "Da!"


@on_both_routes
async def test_a_message_that_is_too_long_fails_only_its_own_reply(route):
    async with calling(
        lambda body: "maximum context length" if "x" * 5000 in str(body) else FINE, route
    ) as call:
        await call.type("x" * 20_000)
        assert (await call.next("response.done"))["response"]["status"] == "failed"
        assert await ask(call) == "Fine."


async def test_a_frameworks_voice_is_refused_once_and_the_servers_own_names_pass():
    async with calling(lambda _: FINE) as call:
        call.speech.spoken.clear()
        for voice in ("marin", "marin", "af_bella+af_sky"):
            await call.send("session.update", session={"audio": {"output": {"voice": voice}}})
            assert await ask(call) == "Fine."
    assert [body["voice"] for body in call.speech.spoken] == [
        "marin",
        "af_bella",
        "af_bella",
        "af_bella+af_sky",
    ]
    assert len(call.warnings()) == 1 and not call.errors()


async def test_a_turn_that_the_server_will_not_transcribe_is_reported_as_failed():
    async with calling(lambda _: FINE) as call:
        call.speech.hears = False
        await call.configure(turn_detection=None)
        await spoken_turn(call)
        failed = await call.next("conversation.item.input_audio_transcription.failed")
    assert "500" in failed["error"]["message"]


def test_a_stream_of_empty_deltas_times_out(monkeypatch):
    monkeypatch.setattr(chat_completions.time, "monotonic", lambda: now)
    now, empty = 0, b'data: {"choices": [{"delta": {"content": ""}}]}\n\n'
    reader = chat_completions.StreamReader()
    list(reader.feed(empty))
    now = 85
    with pytest.raises(CallError) as refusal, chat_completions.named_failures():
        list(reader.feed(empty))
    assert refusal.value.code == "upstream_timeout"


async def test_check_names_the_flag_to_change():
    async with (
        stand_ins.ScriptedChat(lambda _: FINE).running() as chat,
        stand_ins.Speech().running() as speech,
    ):
        urls = ["--stt-url", speech.url, "--tts-url", speech.url, "--llm-url", chat.url.removeprefix("chat+")]
        result = await asyncio.to_thread(run, "check", "cascade", *urls, "--tts-model", "whisper")
    assert result.returncode and "--tts-model, one of whisper, kokoro" in result.stdout + result.stderr
