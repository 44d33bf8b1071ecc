"""How the time and memory of `export` and `compare` grow with their input."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from gateway.recording.archive import File
from gateway.recording.records import InputAudio, OutputSpeech
from tests.support.media import noise
from tests.support.servers import COMMAND


def measured(*arguments):
    """The command's seconds and its peak memory in MB."""
    started = time.monotonic()
    process = subprocess.Popen([COMMAND, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.monotonic() - started, usage.ru_maxrss / 1024


async def export():
    """Both sides talk without a break, in 80 ms pieces, and the model says four words a second."""
    heard, said = InputAudio(noise(0.08)), noise(0.08, 24_000)
    for minutes in (12, 120):
        with tempfile.TemporaryDirectory() as folder:
            file = File(Path(folder), "call_0")
            for step in range(minutes * 750):
                speech = OutputSpeech(str(step // 100), said, 24_000, " word" * (step % 3 == 0), step * 1280)
                for record in (heard, speech):
                    file.add(record, step * 80_000_000)
            file.finish()
            seconds, megabytes = measured("export", file.path, "--out", f"{folder}/call.wav")
        print(f"{minutes} minutes to WAV: {60 * minutes / seconds:.0f}x real time, in {megabytes:.0f} MB")


async def compare():
    """Half of the turns are "Yes.", and the second run lacks one turn in fifty."""
    for count in (2000, 20_000, 40_000):
        turns = [
            {"said": "Yes." if at % 2 else f"Turn {at}", "answer": f"This is answer {at}."}
            for at in range(count)
        ]
        with tempfile.TemporaryDirectory() as folder:
            for name, kept in (("a", turns), ("b", [turn for at, turn in enumerate(turns) if at % 50])):
                Path(folder, name).write_text(
                    json.dumps({"calls": [{"source": "a", "input": "0", "turns": kept}]})
                )
            seconds, _ = measured("compare", f"{folder}/a", f"{folder}/b", "--html", f"{folder}/page")
        print(f"{count} turns: {seconds:.1f} s")
