"""Both voices on the call's own clock, as they were played."""

import asyncio
import json
import re
import sys
import wave
from types import SimpleNamespace

import numpy as np
import pytest
import typer

from duplex import Capabilities, Model
from duplex_codecs.pcm import to_wav
from gateway import read_call
from gateway.cli.export import export
from gateway.recording import timeline
from gateway.recording.records import Control, Event, InputAudio, OutputSpeech
from tests.support.media import DATA, level, near, opened, silence, speech, tone
from tests.support.models import Answerer
from tests.support.servers import ROOT, gateway_for, run

VERSION_1 = DATA / "version-1.mcap"


class Punctual(Model):
    """It speaks for a second once it has heard five."""

    def __init__(self, step_ms):
        self.capabilities = Capabilities(name="punctual", step_ms=step_ms)

    def listen(self, unit):
        if unit.start + len(unit.audio) == 5 * 16_000:
            yield {"audio": tone(1, 24_000), "text": "Five.", "end_of_turn": True}


def sounding(samples):
    """From when to when, in seconds."""
    return tuple(np.flatnonzero(abs(samples) > 500)[[0, -1]] / 24_000)


async def exported(tmp_path, model, pcm):
    (tmp_path / "in.wav").write_bytes(to_wav(pcm, 16_000))
    async with gateway_for(model, record=tmp_path / "calls") as server:
        called = await asyncio.to_thread(run, "call", tmp_path / "in.wav", "--fast", "--url", server.url)
    assert run("export", *(tmp_path / "calls").iterdir(), "--out", tmp_path / "call.WAV").returncode == 0
    with wave.open(str(tmp_path / "call.WAV")) as wav:
        left, right = np.frombuffer(wav.readframes(wav.getnframes()), "<i2").reshape(-1, 2).T
    return called, left, right


@pytest.mark.parametrize("step_ms", [1000, 100])
async def test_a_fast_call_to_a_duplex_model_has_its_answer_where_it_was_given(tmp_path, step_ms):
    called, left, right = await exported(tmp_path, Punctual(step_ms), silence(1) + tone(2) + silence(17))
    start_s, end_s = sounding(left)
    assert sounding(right) == pytest.approx((1, 3), abs=0.01) and len(right) == pytest.approx(
        480_000, abs=100
    )
    # The model's own time is added, which a busy machine stretches.
    assert 5 <= start_s < 6 and end_s - start_s == pytest.approx(1, abs=0.01)
    assert called.stdout == "model: Five.\n" and called.stderr == "note: This call is recorded.\n"


async def test_so_has_one_to_a_turn_based_model(tmp_path):
    _, left, right = await exported(tmp_path, Answerer(), silence(1) + speech("france") + silence(20))
    assert 0.4 < sounding(left)[0] - sounding(right)[1] < 2


@pytest.mark.parametrize(
    ("ending", "heard_s"),
    [
        (Event("ended", {"reason": "client_closed"}), 2),
        (Event("ended", {"reason": "moved"}), 26),
        (Event("silenced"), 2),
        (Control("played", {"item": "item_a", "ms": 1500, "truncate": True}), 1.5),
    ],
)
def test_a_reply_ends_where_its_playback_did(monkeypatch, ending, heard_s):
    heard = [(second, InputAudio(level(1))) for second in (1, 2, 3, 4, 5)]
    recorded = [
        *heard[:3],
        (3, OutputSpeech("a", tone(26, 24_000), 24_000, "Long.", 48_000)),
        *heard[3:],
        (5, ending),
    ]
    monkeypatch.setattr(timeline, "read_recording", lambda _: recorded)
    with read_call("") as call:
        assert sounding(call.model.samples()) == pytest.approx((3, 3 + heard_s), abs=0.01)
        assert [each.end_s for each in call.model.captions] == [pytest.approx(3 + heard_s, abs=0.01)]


def test_the_manuals_program_reads_the_first_format(capsys):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recording.md").read_text(), re.S)
    exec(program.replace("calls/FILE.mcap", str(VERSION_1)), names := {})
    assert "see" in capsys.readouterr().out and near(opened(names["image"]).getpixel((80, 60)), (255, 0, 0))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["call.flac"], "name an .mp4 or .wav"),
        (["call.wav", "--frames"], "for a data set"),
        (["."], "other files"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, flags, words):
    (tmp_path / "mine.txt").touch()
    assert words in run("export", VERSION_1, "--out", *flags, cwd=tmp_path).stderr
    assert [file.name for file in tmp_path.iterdir()] == ["mine.txt"]


def test_a_damaged_recording_costs_a_data_set_only_itself(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        sys.modules[export.__module__],
        "WordTimer",
        lambda *_: SimpleNamespace(speech=lambda *_: [], words=lambda *_: []),
    )
    (calls := tmp_path / "calls").mkdir()
    (calls / "a.mcap").write_bytes(b"damaged")
    (calls / "b.mcap").write_bytes(VERSION_1.read_bytes())
    with pytest.raises(typer.Exit) as raised:
        export(calls, out := tmp_path / "set", frames=True)
    assert raised.value.exit_code == 1 and "a.mcap is not a recording" in capsys.readouterr().err
    assert json.loads((out / "calls.jsonl").read_text())["path"] == "b.wav"
    first, *_ = json.loads((out / "b.json").read_text())["frames"]
    assert (
        near(opened((out / first["path"]).read_bytes()).getpixel((80, 60)), (255, 0, 0)) and first["time"] < 1
    )
