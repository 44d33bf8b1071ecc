"""The chat link, against a stand-in."""

import asyncio

import httpx
import pytest

from gateway.protocols import chat_completions
from tests.support import stand_ins
from tests.support.clients import client, run_tools, said, spoken_turn
from tests.support.media import level, near, opened, solid
from tests.support.models import WEATHER
from tests.support.servers import calling, gateway


@pytest.mark.parametrize("wav", [False, True])
async def test_chat_keeps_a_bounded_history_and_takes_pcm_or_wav(wav):
    async with calling(model := stand_ins.Chat(wav)) as call:
        await call.send(
            "session.update",
            session={"audio": {"output": {"voice": "ethan"}}, "gateway": {"sampling": {"top_p": 0.5}}},
        )
        await call.configure(turn_detection=None, instructions="Be kind.")
        for seconds in (1, 1, 1, 1, 1, 10):
            await spoken_turn(call, seconds)
            done = await call.next("response.done")
    body = model.openings[-1]
    assert (said(done), len(call.audio(done["response"]["id"]))) == ("word ", 320_000)
    assert [message["role"] for message in body["messages"]] == ["system", *["user", "assistant"] * 5, "user"]
    assert (body["voice"], body["top_p"], body["modalities"]) == ("ethan", 0.5, ["text", "audio"])
    assert model.units[-1][1] == [solid((second * 20, 0, 0)) for second in (0, 2, 6, 8)]


@pytest.mark.parametrize(
    ("owner", "left_out"), [("vllm", {"min_p", "repetition_penalty"}), ("llamacpp", set())]
)
async def test_sampling_settings_that_the_server_would_ignore_get_a_warning(owner, left_out):
    model, sampling = stand_ins.Chat(), {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1}
    model.owned_by = owner
    async with calling(model) as call:
        await call.configure(turn_detection=None, gateway={"sampling": sampling})
        await spoken_turn(call)
        await call.next("response.done")
    assert sampling.keys() - model.openings[0].keys() == left_out
    assert {warning["param"] for warning in call.all("gateway.warning")} == left_out


async def test_an_interrupt_aborts_the_chat_request():
    model = stand_ins.Chat()
    model.quiet = True
    async with calling(model) as call:
        await call.configure(turn_detection=None)
        await spoken_turn(call)
        await call.next("response.output_audio.delta")
        await call.send("response.cancel")
        await asyncio.wait_for(model.aborted.wait(), 10)


@pytest.mark.parametrize(
    ("trouble", "code"),
    [
        ({"status": 429}, "worker_busy"),
        ({"status": 400}, "upstream_refused"),
        ({"fault": "data: {oops\n\n"}, "upstream_malformed"),
        ({"fault": "\n"}, "upstream_malformed"),
        ({"fault": 'data: {"error": "out of memory"}\n\n'}, "upstream_refused"),
        ({"quiet": True}, "upstream_timeout"),
    ],
)
async def test_a_failed_chat_request_costs_one_reply(trouble, code, monkeypatch):
    async with calling(model := stand_ins.Chat()) as call:
        for state in (trouble, {"status": 200, "fault": None, "quiet": False}):
            vars(model).update(state)
            monkeypatch.setattr(chat_completions, "TIMEOUT", httpx.Timeout(1 if model.quiet else 60))
            await call.type("Hello")
            await call.next("response.done")
    assert call.errors() == [code]
    assert [event["response"]["status"] for event in call.all("response.done")] == ["failed", "completed"]


async def test_a_server_gets_its_own_key_and_never_the_workers_secret(caplog):
    caplog.set_level("INFO", "gateway")
    async with stand_ins.Chat().running() as model:
        for url, expected in ((model.url.replace("//", "//:KEY@"), "Bearer KEY"), (model.url, None)):
            async with gateway(url, worker_secret="ours") as server, client(server) as call:
                await call.type("Hello")
                await call.next("response.done")
            assert model.authorization == expected
    assert "is ready" in caplog.text and "KEY" not in caplog.text


async def test_a_voice_that_a_known_model_lacks_is_never_passed_on():
    async with calling(model := stand_ins.Chat()) as call:
        await call.send("session.update", session={"audio": {"output": {"voice": "alloy"}}})
        await call.type("Hello")
        done = await call.next("response.done")
    assert done["response"]["status"] == "completed" and [body.get("voice") for body in model.openings] == [
        None
    ]
    assert "aiden, chelsie, ethan" in str(call.events)


async def test_another_models_voices_are_learnt_from_its_first_refusal():
    async with calling(model := stand_ins.Chat(model="acme/omni", voices=("ada",))) as call:
        await call.send("session.update", session={"audio": {"output": {"voice": "alloy"}}})
        for _ in range(2):
            await call.type("Hello")
            assert (await call.next("response.done"))["response"]["status"] == "completed"
    assert [body.get("voice") for body in model.openings] == ["alloy", None, None]


async def test_the_history_is_cut_to_the_servers_context():
    async with calling(model := stand_ins.Chat(max_model_len=1024)) as call:
        for letter in "abcd":
            await call.type(letter * 900)
            await call.next("response.done")
    asked = [message["content"][0] for message in model.openings[-1]["messages"] if message["role"] == "user"]
    assert asked == ["c", "d"]


async def test_two_streamed_tool_calls_go_back_with_their_results():
    async with calling(model := stand_ins.ToolChat()) as call:
        await call.configure(tools=[WEATHER], tool_choice={"type": "function", "name": "get_weather"})
        await call.type("Today and tomorrow?")
        asked, done = await run_tools(call, "sunny", "wet")
    assert [item["arguments"] for item in asked] == ['{"day": 0}', '{"day": 1}']
    assert (said(done), done["response"]["usage"]["total_tokens"]) == ("It is sunny and wet.", 77)
    _, calls, *results = model.openings[-1]["messages"]
    assert [each["id"] for each in calls["tool_calls"]] == [result["tool_call_id"] for result in results]
    assert model.openings[0]["tool_choice"] == {"type": "function", "function": {"name": "get_weather"}}


async def test_a_glimpse_between_base_frames_reaches_the_model_with_a_note():
    async with calling(model := stand_ins.Chat()) as call:
        await call.configure(turn_detection=None)
        for step in range(15):
            await call.frame(solid("blue" if step == 7 else "red", (640, 480)))
            await call.append(level(1000, 0.2))
        await call.send("input_audio_buffer.commit")
        await call.send("response.create")
        await call.next("response.done")
    base, composite = model.units[0][1]
    assert near(opened(base).getpixel((0, 0)), (255, 0, 0))
    assert near(opened(composite).getpixel((500, 20)), (0, 0, 255))
    assert "left to right" in model.openings[0]["messages"][-1]["content"][-1]["text"]
