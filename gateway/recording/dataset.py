"""Recordings as training data, in the layout that moshi-finetune reads."""

import io
import json
from pathlib import Path
from typing import Any

from PIL import Image

from gateway.models.word_timer import WordTimer
from gateway.recording.timeline import RecordedCall
from gateway.recording.voice import write_wav

INDEX = "calls.jsonl"


def write_call(call: RecordedCall, wav: Path, timer: WordTimer, with_frames: bool) -> str:
    """Writes the audio and a JSON file beside it, and returns the call's line in the index."""
    write_wav(wav, (call.model, call.user), call.duration_s)
    alignments = [
        (word.text, (word.start_s, word.end_s), speaker)
        for speaker, voice in (("SPEAKER_MAIN", call.model), ("SPEAKER_USER", call.user))
        for word in timer.words(voice.samples, timer.speech(voice.samples, voice.end_s))
    ]
    content: dict[str, Any] = {
        "alignments": sorted(alignments, key=lambda each: each[1]),
        "call": call.details,
    }
    if with_frames:
        content["frames"] = _write_frames(call, wav.with_suffix(".frames"))
    # It is plain ASCII, because the loader opens it in the system's encoding.
    wav.with_suffix(".json").write_text(json.dumps(content))
    return json.dumps({"path": wav.name, "duration": call.duration_s})


def _write_frames(call: RecordedCall, folder: Path) -> list[dict[str, Any]]:
    frames = []
    for number, (time_s, image) in enumerate(call.frames()):
        folder.mkdir(exist_ok=True)
        kind = Image.open(io.BytesIO(image)).format or ""
        name = f"{number:06}.{kind.lower().replace('jpeg', 'jpg')}"
        (folder / name).write_bytes(image)
        frames.append({"path": f"{folder.name}/{name}", "time": round(time_s, 3)})
    return frames
