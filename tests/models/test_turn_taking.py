"""The how-to for researchers, with real speech and models whose habits are known."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.servers import ROOT, command, run

STEPS = [
    shlex.split(line)
    for block in re.findall(
        r"```sh\n(.*?)```", (ROOT / "docs/how-to/compare-checkpoints.md").read_text(), re.S
    )
    for line in block.splitlines()
]
# What moshi-finetune's loader does with a data set.
LOAD = """
import json, sphn, sys
data = sphn.dataset_jsonl(sys.argv[1], duration_sec=100, sample_rate=24000, pad_last_segment=True)
for sample in data.seq():
    print(json.dumps([sample["path"], len(sample["data"]), sample["unpadded_len"]]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("how-to")
    shutil.copy(ROOT / "examples/turn_taking.py", folder)
    make_clips, serve, *replays, compare, export = (step[1:] for step in STEPS)
    subprocess.run([sys.executable, *make_clips], cwd=folder, check=True)
    small = "--word-model", "openai/whisper-base"
    with command(folder, *serve, cwd=folder) as server:
        results = [run(*step, "--url", server.url, *small, cwd=folder) for step in replays]
    results += run(*compare, cwd=folder), run(*export, *small, cwd=folder)
    assert [each.returncode for each in results] == [0, 0, 1, 0], [
        each.stdout + each.stderr for each in results
    ]
    assert "worse in 2, and better in 0" in results[2].stdout
    return folder


def clips(folder, name):
    return {clip["task"]: clip for clip in json.loads((folder / f"{name}.json").read_text())["clips"]}


def test_the_scores_are_the_models_habits(folder):
    patient, eager = clips(folder, "old"), clips(folder, "new")
    assert (patient["pause"]["took_turn"], patient["pause"]["backchannels"], eager["pause"]["took_turn"]) == (
        False,
        1,
        True,
    )
    # They answer after 5 steps of silence, and stop after 4 of speech. A slow machine can only add to that.
    assert 0.25 < eager["turn_taking"]["latency_s"] < 1 and not eager["turn_taking"]["cut_in"]
    assert patient["turn_taking"]["model_speech"][-1][1] > patient["turn_taking"]["labels"][0][0] + 2
    assert (patient["interrupt"]["stopped"], eager["interrupt"]["stopped"]) == (True, False)
    assert 0.25 < patient["interrupt"]["stop_s"] < eager["interrupt"]["stop_s"]


def test_the_output_has_the_layout_and_the_clock_of_its_input(folder):
    sample = folder / "new/pause/1"
    assert sorted(file.name for file in sample.iterdir()) == [
        "input.wav",
        "output.json",
        "output.wav",
        "pause.json",
    ]
    lengths = [
        ((sample / name).stat().st_size - 44) / 2 / rate
        for name, rate in (("input.wav", 22_050), ("output.wav", 24_000))
    ]
    assert lengths[0] == pytest.approx(lengths[1], abs=0.01)
    (pause,), written = (json.loads((sample / name).read_text()) for name in ("pause.json", "output.json"))
    assert written["text"].startswith("That is a good question")
    assert pause["timestamp"][0] + 0.25 < written["chunks"][0]["timestamp"][0] < pause["timestamp"][1]
    page = (folder / "comparison.html").read_text()
    assert page.count("<audio") == page.count("<svg") == 6


def test_the_training_set_loads_and_its_words_are_where_they_were_said(folder):
    (packages,) = ROOT.glob(".venvs/moshi/lib/*/site-packages")
    program = [sys.executable, "-c", LOAD, folder / "training/calls.jsonl"]
    loaded = list(
        map(json.loads, subprocess.check_output(program, env={"PYTHONPATH": packages}).splitlines())
    )
    assert len(loaded) == 6 and all(channels == 2 and samples > 72_000 for _, channels, samples in loaded)
    calls = [json.loads(open(path.replace(".wav", ".json")).read()) for path, _, _ in loaded]  # noqa: PTH123, SIM115
    (call,) = (each for each in calls if each["call"]["model_group"] == "old" and "Friday" in str(each))
    starts = {
        (word.strip(".,").lower(), speaker): start for word, (start, _), speaker in call["alignments"][::-1]
    }
    (pause,) = json.loads((folder / "clips/pause/1/pause.json").read_text())
    assert call["alignments"] == sorted(call["alignments"], key=lambda each: each[1])
    okay, after_pause = starts["okay", "SPEAKER_MAIN"], starts["people", "SPEAKER_USER"]
    assert (
        starts["table", "SPEAKER_USER"] < pause["timestamp"][0] < okay < pause["timestamp"][1] < after_pause
    )
