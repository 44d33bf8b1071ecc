"""The companion as a real process: when it starts, what it loads, and calls when it is full or dead."""

import asyncio
import json

import psutil
import pytest

from tests.support import stand_ins
from tests.support.clients import client, said
from tests.support.companion import QUESTION, companion
from tests.support.media import DATA, silence, speech
from tests.support.models import WEATHER, Witness
from tests.support.servers import gateway, gateway_for, run, started, until

TURN = speech("france") + silence(1)
CAPTION = "conversation.item.input_audio_transcription.completed"


def companions(server):
    return [
        each for each in psutil.Process(server.pid).children(recursive=True) if "companion" in each.cmdline()
    ]


@pytest.mark.parametrize("processes", [1, 2])
async def test_it_starts_by_itself_on_named_servers_and_rejoins_after_a_kill(processes, tmp_path):
    async with stand_ins.Speech().running() as served, stand_ins.MiniCpm().running() as model:
        key_url = served.url.replace("//", "//:very-secret@")
        flags = ["--worker", model.url, "--companion", "auto", "--processes", processes]
        environment = {"DUPLEX_STT_URL": key_url, "DUPLEX_TTS_URL": served.url, "PATH": ""}
        async with started(tmp_path, "serve", *flags, env=environment) as server, client(server) as call:
            session = (await call.configure())["session"]["capabilities"]
            await call.append(TURN)
            await call.next(CAPTION)
            (child,) = companions(server)
            assert "very-secret" not in str(child.cmdline()) and child.nice() > psutil.Process().nice()
            assert not any("torch" in part.path for part in child.memory_maps())
            child.kill()
            await call.append(TURN)
            await call.next(CAPTION)
            await call.finish()
    assert call.warnings() == ["companion_unavailable"] and call.audio() and not call.errors()
    assert (session["has"]["captions"], session["lacks"]["tools"]) == ("companion", "add --llm-url")
    assert "captions (companion)" in (log := server.log.read_text()) and "tools (add --llm-url)" in log


async def test_echo_gets_none_and_a_companion_that_cannot_start_stops_nothing(tmp_path):
    async with (
        started(tmp_path, "serve", "--worker", "echo", "--companion", "auto") as server,
        client(server),
    ):
        await asyncio.sleep(1)
        assert not companions(server)
    async with stand_ins.MiniCpm().running() as model:
        flags = ["--worker", model.url, "--companion", "auto", "--stt-url", "http://127.0.0.1:1/v1"]
        async with started(tmp_path, "serve", *flags) as server, client(server) as call:
            await until(lambda: "tried again" in server.log.read_text())
            await call.configure()
            await call.append(TURN)
            await call.next("response.output_audio.delta")
    assert "--stt-url http://127.0.0.1:1/v1 cannot be reached" in server.log.read_text()


@pytest.mark.parametrize(
    "flags", [("--worker", "echo"), ("--worker", "moshi+ws://127.0.0.1:1", "--companion", "off")]
)
def test_a_server_that_nothing_would_use_is_refused(flags):
    assert "--stt-url is for" in run("serve", *flags, "--stt-url", "http://127.0.0.1:1/v1").stderr


async def test_a_call_that_finds_it_full_goes_on_and_gets_its_captions_later(monkeypatch):
    monkeypatch.setattr("gateway.worker.server.SLOT_WAIT_S", 0.1)
    async with (
        companion(slots=1) as helper,
        gateway_for(Witness(wants_companion=True), companion=helper.url) as server,
        client(server) as first,
    ):
        await until(lambda: helper.calls)
        async with client(server) as second:
            await second.configure()
            await second.append(TURN)
            await second.next("response.output_audio.delta")
            while not second.warnings():
                await second.next("gateway.warning")
            await first.finish()
            assert (await second.next(CAPTION))["transcript"] == QUESTION
    assert second.warnings() == ["companion_unavailable"]


async def test_the_chat_link_keeps_old_spoken_turns_as_their_captions():
    async with (
        companion() as helper,
        stand_ins.Chat().running() as model,
        gateway(model.url, companion=helper.url) as server,
        client(server) as call,
    ):
        await call.configure(turn_detection=None)
        for number in range(6):
            helper.speech.transcript = f"Turn {number}."
            await call.append(speech("stop"))
            await call.send("input_audio_buffer.commit")
            await call.next(CAPTION)
            await call.send("response.create")
            await call.next("response.done")
    asked = [each["content"] for each in model.openings[-1]["messages"] if each["role"] == "user"]
    assert asked[:2] == ["Turn 0.", "Turn 1."] and "Turn" not in json.dumps(asked[2:])


async def test_a_result_is_not_spoken_once_its_request_is_withdrawn():
    async with (
        companion() as helper,
        stand_ins.MiniCpm().running() as model,
        gateway(model.url, companion=helper.url, reference_audio=DATA / "q_see.wav") as server,
        client(server) as call,
    ):
        await call.configure(tools=[WEATHER])
        spoken = []
        for since in ("Take your time.", "Never mind."):
            helper.speech.transcript = QUESTION
            await call.append(TURN)
            made = await call.next("response.function_call_arguments.done")
            helper.speech.transcript = since
            await call.append(TURN + silence(2))
            await call.next(CAPTION)
            result = {"type": "function_call_output", "call_id": made["call_id"], "output": "sunny"}
            await call.send("conversation.item.create", item=result)
            await call.send("response.create", response={"metadata": {"for": "result"}})
            while not (done := await call.next("response.done"))["response"]["metadata"]:
                pass
            spoken.append(said(done))
    assert spoken == ["It is sunny.", ""]
