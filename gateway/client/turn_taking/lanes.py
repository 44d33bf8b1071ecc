"""A clip in an HTML report: the user and the model as two lanes on one time axis, and a player for both."""

import io
import math
from html import escape
from pathlib import Path

import av
import numpy as np

from gateway.client.turn_taking.clips import INPUT
from gateway.client.turn_taking.results import OUTPUT, read_voice
from gateway.client.turn_taking.scores import ClipScore, describe
from gateway.models.word_timer import Span
from gateway.protocols.inline import data_url
from gateway.recording.voice import AUDIO_RATE

TASKS = {
    "pause": "a pause within a turn",
    "turn_taking": "a finished turn",
    "interrupt": "an interruption",
    "overlap": "speech over the model",
    "backchannel": "listening",
}
LEGEND = (
    '<p>The upper lane is <b class="user">the user</b> and the lower is <b class="model">the model</b>. '
    "The label is shaded, and times are in seconds.</p>"
)
STYLE = """
.clip { padding: .5rem .8rem; border-radius: 8px; background: #8881; } .clip p { margin: .2rem 0; }
.clip audio { width: 100%; height: 36px; } .clip svg { width: 100%; height: 70px; overflow: visible; }
.clip svg text { font-size: 12px; } .clip .playhead { stroke: currentColor; }
.user { color: #2f6fed; } .model { color: #d2651a; } .label { color: #8885; } rect { fill: currentColor; }
.clip small { display: block; } .clips h3 { margin: 1.2rem 0 .4rem; font-size: 1rem; }
"""
_FOLLOW = (
    "this.previousElementSibling.lastChild.style.translate = `${100 * this.currentTime / this.duration}%`"
)


def heading(clip: ClipScore, marks: str = "") -> str:
    return f"<h3>{escape(clip.name)}: {TASKS[clip.task]}{marks}</h3>"


def lanes(clip: ClipScore, folder: Path | None, title: str = "") -> str:
    def x(time_s: float) -> str:
        return f"{100 * min(time_s, clip.duration_s) / clip.duration_s:.2f}%"

    def bars(spans: list[Span], kind: str, top: int, height: int) -> str:
        return "".join(
            f'<rect class="{kind}" x="{x(start_s)}" width="{x(max(0.05, end_s - start_s))}" '
            f'y="{top}" height="{height}" rx="3"/>'
            for start_s, end_s in spans
        )

    step_s = next(
        step for step in (1, 2, 5, 10, 30, 60, math.ceil(clip.duration_s)) if clip.duration_s <= 10 * step
    )
    axis = "".join(
        f'<line x1="{x(tick)}" x2="{x(tick)}" y2="52"/>'
        f'<text x="{x(tick)}" y="66" text-anchor="middle">{tick}</text>'
        for tick in range(0, int(clip.duration_s) + 1, step_s)
    )
    shapes = (
        axis
        + bars(clip.labels, "label", 0, 52)
        + bars(clip.user_speech, "user", 5, 18)
        + bars(clip.model_speech, "model", 29, 18)
    )
    player = ""
    if folder and (folder / INPUT).is_file() and (folder / OUTPUT).is_file():
        source = data_url("audio/mpeg", _both_voices(folder, clip.duration_s))
        player = f'<audio controls preload="none" ontimeupdate="{_FOLLOW}" src="{source}"></audio>'
    return (
        f'<div class="clip"><p><small>{escape(title)}</small><b>{escape(describe(clip))}</b></p>'
        f'<svg role="img" aria-label="When each side spoke">{shapes}<line class="playhead" y2="52"/></svg>'
        f"{player}<p>{escape(clip.text) or '<i>The model said nothing.</i>'}</p></div>"
    )


def _both_voices(folder: Path, duration_s: float) -> bytes:
    with read_voice(folder / INPUT) as user, read_voice(folder / OUTPUT) as model:
        mix = user.samples(0, duration_s).astype(np.int32) + model.samples(0, duration_s)
    frame = av.AudioFrame.from_ndarray(mix.clip(-32768, 32767).astype("<i2")[None], "s16", "mono")
    frame.sample_rate = AUDIO_RATE
    with av.open(file := io.BytesIO(), "w", "mp3") as container:
        stream = container.add_stream("mp3", AUDIO_RATE, layout="mono", bit_rate=32_000)
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
