"""A run passes only if all that was asked for was played and judged."""

import asyncio
import json
import signal
import subprocess

import pytest

from duplex_codecs.pcm import to_wav
from gateway.client.loadtest.transcript import Dialogue
from gateway.models.echo import Echo
from tests.client.test_compare import Forecaster
from tests.client.test_loadtest import replay
from tests.support.clients import client, run_tools
from tests.support.media import DATA, silence, speech
from tests.support.models import WEATHER, Answerer, Witness
from tests.support.servers import COMMAND, command, gateway, gateway_for, run, until


async def test_every_file_is_played_and_clips_that_differ_in_a_pause_stay_apart(tmp_path):
    files = [tmp_path / name / "clip.wav" for name in "abc"]
    for pause_s, file in enumerate(files, 1):
        file.parent.mkdir()
        file.write_bytes(to_wav(speech("see") + silence(pause_s / 10) + speech("stop"), 16_000))
    async with gateway_for(Answerer()) as server:
        report = await replay(server, *files[1:], "--speed", 8, file=files[0])
    assert [call["source"] for call in report["calls"]] == ["a/clip.wav", "b/clip.wav", "c/clip.wav"]
    assert report["verdict"].startswith("Passed") and report["sessions_completed"] == 3
    assert report["latency_ms"]["first_audio"] is None  # It cannot be known at that speed.
    (saved := tmp_path / "report.json").write_text(json.dumps(report))
    assert "Turns compared: 3" in run("compare", saved, saved).stdout


async def test_it_waits_for_the_answer_to_a_recordings_last_tool_result(tmp_path):
    class Slow(Forecaster):
        async def cue(self, cue):
            await asyncio.sleep(0.5)
            yield {"transcript": "a question"}

    async with gateway_for(Forecaster(), record=tmp_path) as server, client(server) as call:
        await call.configure(tools=[WEATHER], instructions="So.")
        await call.type("Is it raining?")
        await run_tools(call, "sunny")
    async with gateway_for(Slow()) as server:
        report = await replay(server, file=next(tmp_path.iterdir()))
        other = await replay(server, "--dialect", "gemini", file=next(tmp_path.iterdir()))
    assert [turn["answer"] for turn in report["calls"][0]["turns"]] == ["So. <b>sunny</b>"]
    assert (report["status"], other["status"]) == (0, 1) and "configure" in other["first_warnings"][
        "event_not_sent"
    ]


async def test_a_warning_fails_the_run_unless_it_is_allowed_and_compare_tells_of_it(tmp_path):
    flags = "--instructions", "Be brief.", "--speed", 8
    async with gateway_for(Witness(features=frozenset())) as server:
        warned = await replay(server, *flags, file=DATA / "q_see.wav")
        allowed = await replay(
            server, *flags, "--threshold", "warnings.unsupported_feature=1", file=DATA / "q_see.wav"
        )
    assert (warned["status"], allowed["status"]) == (1, 0) and "unsupported_feature" in warned["verdict"]
    for report, status in ((warned, 1), (allowed, 0)):
        (saved := tmp_path / "report.json").write_text(json.dumps(report))
        result = run("compare", saved, saved)
        assert result.returncode == status and "had the warning unsupported_feature" in result.stdout


@pytest.mark.parametrize("comes_back", [True, False])
async def test_a_lost_worker_is_shown_and_the_table_agrees_with_the_verdict(tmp_path, comes_back):
    with (
        command(tmp_path, "worker", "--model", "echo") as first,
        command(tmp_path, "worker", "--model", "echo") as spare,
    ):
        async with gateway(first.url, *[spare.url + "?overflow=1"] * comes_back) as server:
            running = asyncio.create_task(replay(server, "--sessions", 3, "--duration", 4))
            await until(
                lambda: (
                    len(server.registry.calls) == 3
                    and all(
                        call.admitted and call.session.state.user.position > 16_000
                        for call in server.registry.calls.values()
                    )
                )
            )
            first.kill()
            report = await running
    (loss,) = report["workers_lost"]
    assert (loss["sessions"], loss["came_back"], report["status"]) == (3, comes_back, 1) and loss[
        "at_s"
    ] > 0.9
    assert report["verdict"].startswith(f"Failed: a worker was lost {loss['at_s']} s into the run")
    assert (report["sessions_completed"], report["units"] + report["unanswered_units"]) == (
        3 * comes_back,
        12,
    )


async def test_a_run_that_is_stopped_says_how_long_its_callers_had_waited():
    async with gateway_for(Echo(), slots=1) as server, client(server):
        flags = "--url", server.url, "--sessions", "2", "--ramp", "0", "--json", "-"
        with subprocess.Popen(
            [COMMAND, "replay", DATA / "q_see.wav", *flags], stdout=subprocess.PIPE
        ) as process:
            await until(lambda: len(server.registry.calls) == 3, 60)
            await asyncio.sleep(1.5)
            process.send_signal(signal.SIGINT)
            report = json.loads((await asyncio.to_thread(process.communicate))[0])
    waiting = report["latency_ms"]["waiting"]
    assert (report["sessions_queued"], waiting["count"], process.returncode) == (2, 2, 130) and waiting[
        "p50"
    ] > 500


def test_an_answer_that_overtakes_its_caption_belongs_to_that_turn():
    dialogue, previous = Dialogue(), None
    for turn in "12":
        for event in (
            {"type": "response.created", "response": {"id": f"reply{turn}"}},
            {"type": "conversation.item.added", "item": {"id": f"said{turn}", "role": "assistant"}},
            {
                "type": "response.output_audio_transcript.delta",
                "response_id": f"reply{turn}",
                "delta": f"A{turn}",
            },
            {"type": "input_audio_buffer.committed", "item_id": turn, "previous_item_id": previous},
            {
                "type": "conversation.item.input_audio_transcription.completed",
                "item_id": turn,
                "transcript": f"Q{turn}",
            },
        ):
            dialogue.follow(event)
        previous = f"said{turn}"
    assert [(turn.said, turn.answer) for turn in dialogue.turns] == [("Q1", "A1"), ("Q2", "A2")]
