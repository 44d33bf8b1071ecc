"""From a recorded call to a comparison of two prompts."""

import asyncio
import json
import random
import re
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from gateway.client.compare.alignment import paired_turns
from gateway.client.compare.comparison import Comparison
from gateway.client.compare.page import render_page
from gateway.client.compare.run import Run, read_runs
from gateway.client.loadtest.transcript import Turn
from tests.support.clients import client, run_tools
from tests.support.media import DATA, silence, speech, tone
from tests.support.models import WEATHER, Answerer
from tests.support.servers import COMMAND, gateway_for, run

HOW_TO = Path(__file__).parents[2] / "docs/how-to/compare-prompts.md"


class Forecaster(Answerer):
    """It asks for the weather in Paris, unless its instructions name Rome, and then repeats them."""

    capabilities = replace(Answerer.capabilities, features=Answerer.capabilities.features | {"tools"})

    def respond(self, prompt):
        told, last = prompt.persona.instructions, prompt.history[-1]
        if last.role == "tool":
            yield {"audio": tone(0.1, 24_000), "text": f"{told} <b>{last.text}</b>"}
        elif prompt.persona.tools:
            arguments = json.dumps({"city": "Rome" if "Rome" in told else "Paris"})
            yield {"tool_call": {"name": prompt.persona.tools[0].name, "arguments": arguments}}


@pytest.fixture
async def recorded(tmp_path):
    async with gateway_for(Forecaster(), record=tmp_path / "calls") as server, client(server) as call:
        await call.configure(tools=[WEATHER], instructions="Be kind.")
        await call.append(speech("france") + silence(1), real_time=True)
        await run_tools(call, "sunny")
        await call.finish()
    async with gateway_for(Forecaster()) as server:
        yield server, next((tmp_path / "calls").iterdir())


async def test_the_how_to_from_a_recording_to_two_prompts(recorded, tmp_path):
    server, recording = recorded
    script = re.findall(r"```sh\n(.*?)```", HOW_TO.read_text(), re.DOTALL)[1]
    script = script.replace("--json", f"--url {server.url} --json").replace("duplex-gateway", COMMAND)
    shell = await asyncio.to_thread(subprocess.run, ["sh", "-ec", script], cwd=tmp_path, capture_output=True)
    assert shell.returncode == 0 and b"the answer changed in 1, and the tool calls in 0" in shell.stdout
    (turn,) = json.loads((tmp_path / "new.json").read_text())["calls"][0]["turns"]
    assert (turn["said"], turn["answer"]) == ("a question", "Answer like a pirate. <b>sunny</b>")
    assert turn["tools"][0]["name"] == "get_weather" and turn["first_audio_ms"] > 0
    assert "&lt;b&gt;sunny" in (page := (tmp_path / "changes.html").read_text()) and "<b>sunny" not in page
    strict = ["--threshold", "changed_answers=0"]
    statuses = [run("compare", recording, tmp_path / f"{n}.json", *strict).returncode for n in ("old", "new")]
    assert statuses == [0, 1]


async def test_a_call_that_the_recording_lacks_gets_an_error_and_is_reported(recorded, tmp_path):
    server, recording = recorded
    flags = ["--url", server.url, "--instructions", "Rome."]
    await asyncio.to_thread(run, "replay", recording, *flags, "--json", report := tmp_path / "rome.json")
    assert json.loads(report.read_text())["unrecorded_tool_calls"] == 1
    comparison = Comparison(Run(recording), Run(report), {"changed_tools": 0})
    assert comparison.broken and "not in the recording" in render_page(comparison)
    called = await asyncio.to_thread(run, "call", recording, *flags)
    assert 'model: Rome. <b>{"error"' in called.stdout and "no result for this call" in called.stderr


async def test_files_of_other_calls_and_other_files_get_a_clear_error(recorded, tmp_path):
    server, recording = recorded
    other = tmp_path / "other.json"
    await asyncio.to_thread(run, "replay", DATA / "q_see.wav", "--url", server.url, "--json", other)
    assert "not of the same calls" in run("compare", recording, other).stderr
    assert "neither a recording nor" in run("compare", recording, HOW_TO).stderr


def report(path, turns, **fields):
    path.parent.mkdir(exist_ok=True)
    call = {
        "source": "a.wav",
        "input": "0",
        "turns": [{"said": said, "answer": answer} for said, answer in turns],
    }
    path.write_text(json.dumps({"calls": [call], **fields}))
    return path


@pytest.mark.parametrize(
    ("turns", "fields", "words"),
    [([], {}, "nothing to compare"), ([("Hi", "")], {"sessions_failed": 3}, "3 of its sessions failed")],
)
def test_a_run_with_nothing_in_it_does_not_pass(tmp_path, turns, fields, words):
    result = run(
        "compare",
        report(tmp_path / "a", turns),
        report(tmp_path / "b", turns, **fields),
        "--html",
        tmp_path / "page",
    )
    assert (
        result.returncode == 1
        and words in result.stdout
        and "findings bad" in (tmp_path / "page").read_text()
    )


def test_a_change_late_in_a_long_call_is_found_and_the_word_is_marked(tmp_path):
    turns = [("Yes." if number % 2 else f"Question {number}", "It is a fine day.") for number in range(2100)]
    changed = [*turns[:2050], *((said, "It is a <wet> day.") for said, _ in turns[2050:])]
    runs = read_runs(report(tmp_path / "a/report.json", turns), report(tmp_path / "b/report.json", changed))
    page = render_page(comparison := Comparison(*runs, {}))
    assert comparison.figures["changed_answers"] == page.count("a <mark>&lt;wet&gt;</mark> day") == 50
    assert "a/report.json beside" in page


@pytest.mark.parametrize("seed", range(20))
def test_turns_that_one_run_lacks_shift_no_others(seed):
    chance, turns = random.Random(seed), [Turn(str(number)) for number in range(300)]
    before, after = ([turn for turn in turns if chance.random() > 0.1] for _ in "ab")
    pairs = list(paired_turns(before, after))
    assert [[pair[side] for pair in pairs if pair[side].said] for side in (0, 1)] == [before, after]
    assert sum(one is other for one, other in pairs if one.said) == len(
        {t.said for t in before} & {t.said for t in after}
    )


def test_a_report_of_the_first_release_is_read_whole():
    (pair,) = Comparison(Run(DATA / "report-1.json"), Run(DATA / "version-1.mcap"), {}).pairs
    assert (
        pair.before.answer.startswith("First sentence.")
        and pair.before.first_audio_ms
        and "see" in pair.after.said
    )
