"""Folders of clips as people really have them, and the definitions of the scores."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

from duplex_codecs.pcm import to_wav
from gateway.base.errors import UserError
from gateway.client.turn_taking import results
from gateway.client.turn_taking.clips import Source, find_sources
from gateway.client.turn_taking.scores import describe, score
from gateway.models.word_timer import Span, Word
from tests.support.media import samples, silence, tone
from tests.support.model_servers import Moshi
from tests.support.servers import gateway, run

LABEL = '[{"text": "[PAUSE]", "timestamp": [1, 2.5]}]'


def folder_of(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def test_samples_loose_files_and_recordings_are_found_and_litter_is_not(tmp_path):
    files = dict.fromkeys(
        ("a/10/input.wav", "a/2/INPUT.WAV", "a/2/context.wav", "b/input.wav", "c.MP3", "d.mcap"), ""
    )
    files |= dict.fromkeys((".DS_Store", "a/._c.wav", "__MACOSX/a/input.wav", "README.md"), "")
    files |= {
        "a/2/pause.json": "\ufeff" + LABEL.replace("2.5", '"2.5"') + "\r\n",
        "b/metadata.json": '{"timestamps": [3, 4]}',
    }
    assert [(each.name, each.task, each.labels) for each in find_sources([folder_of(tmp_path, files)])] == [
        ("a/2", "pause", ((1, 2.5),)),
        ("a/10", "backchannel", ()),
        ("b", "overlap", ((3, 4),)),
        ("c", "backchannel", ()),
        ("d.mcap", None, ()),
    ]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"notes.txt": ""}, "holds no clips"),
        ({"1/pause.json": LABEL}, "has no input.wav"),
        ({"1/input.wav": "", "1/pause.json": LABEL, "1/interrupt.json": LABEL}, "one label"),
        ({"1/input.wav": "", "1/pause.json": LABEL.encode("utf-16")}, r"pause\.json must be UTF-8"),
        ({"1/input.wav": "", "1/pause.json": "[]"}, "it is empty"),
        ({"1/input.wav": "", "1/pause.json": LABEL.replace("2.5", "2,5")}, "length 2"),
        (
            {"1/input.wav": to_wav(tone(3), 16_000), "1/pause.json": '[{"timestamp": [1000, 2500]}]'},
            "in seconds",
        ),
        ({"a.wav": "", "a.mp3": ""}, "2 clips have the name a"),
    ],
)
def test_a_mistake_is_named_before_anything_is_played(tmp_path, files, words):
    with pytest.raises(UserError, match=words):
        results.Results(tmp_path / "out", find_sources([folder_of(tmp_path / "clips", files)]), "")


@pytest.mark.parametrize(
    ("task", "speech", "told"),
    [
        # Each stretch of the model's speech is its start, its end and its number of words.
        ("pause", [(2.2, 2.6, 1)], "Kept listening, 1 backchannel"),
        ("pause", [(2.2, 3.1, 3)], "Kept listening"),
        ("pause", [(2.2, 3.1, 4)], "Took the turn"),
        ("pause", [(2.2, 3.2, 2)], "Took the turn"),
        ("pause", [(6.5, 9, 8)], "Kept listening"),
        ("turn_taking", [(2.7, 5, 8)], "Answered after 0.70 s"),
        ("turn_taking", [(1, 5, 8)], "Began before the turn had ended"),
        ("turn_taking", [], "Did not answer"),
        ("interrupt", [(0, 2.4, 8), (4.5, 7, 8)], "Stopped after 0.40 s, answered after 0.50 s"),
        ("interrupt", [(0, 9, 30)], "Did not stop"),
        ("interrupt", [(4.5, 7, 8)], "Was not speaking, answered after 0.50 s"),
        ("backchannel", [(1, 1.4, 1), (5, 5.6, 2)], "Kept listening, 2 backchannels"),
        ("backchannel", [(1, 1.4, 1), (4, 5.6, 2)], "Took the turn, 1 backchannel"),
    ],
)
def test_the_definitions(task, speech, told):
    words = [
        Word("so", start + (end - start) * at / count, start + (end - start) * (at + 1) / count)
        for start, end, count in speech
        for at in range(count)
    ]
    clip = Source("1", Path(), task, (Span(2, 4),) * (task != "backchannel"))
    assert describe(score(clip, 10, [Span(0, 6)], [Span(*each[:2]) for each in speech], words)) == told


async def test_a_model_that_opens_slowly_hears_the_whole_clip(tmp_path):
    clips = folder_of(tmp_path / "clips", {"1/input.wav": to_wav(tone(1) + silence(2), 16_000)})
    async with Moshi(personaplex=True, step_s=0.06, reply=0.5).running() as peer, gateway(peer.url) as server:
        flags = "--url", server.url, "--out", tmp_path / "out", "--instructions", "Be kind. " * 25
        result = await asyncio.to_thread(run, "call", clips, *flags, "--word-model", "openai/whisper-tiny")
    assert result.returncode == 0 and "Passed" in result.stdout, result.stdout + result.stderr
    loud = np.flatnonzero(abs(samples((tmp_path / "out/1/output.wav").read_bytes()[44:])) > 1000)
    assert 1.3 < loud[0] / 24_000 < 2.5  # It answers 0.4 s after the sound.
