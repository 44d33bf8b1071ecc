"""What the built-in model answers to first-time users. TUNING=1 uses the other half of the turns.

BASELINE=FOLDER names a checkout of another release, which then gets the same questions in the same run.
"""

import os
import re
import statistics
import sys
import tempfile
from contextlib import ExitStack, contextmanager

from bench import small_talk
from bench.turns import SERVER_VAD, TUNING, first_audio_s, serving
from bench.utterances import VOICES, say
from bench.watching import panned, photograph
from tests.support.clients import client, said
from tests.support.media import encoded
from tests.support.servers import command

HALF = slice(not TUNING, None, 2)
TURNS = small_talk.TUNING_TURNS if TUNING else small_talk.REPORTED_TURNS
CONVERSATIONS = small_talk.TUNING_CONVERSATIONS if TUNING else small_talk.REPORTED_CONVERSATIONS


@contextmanager
def releases():
    with ExitStack() as stack:
        servers = {"this": stack.enter_context(serving())}
        if folder := os.environ.get("BASELINE"):
            own = {"program": sys.executable, "cwd": folder, "timeout_s": 600}
            variables = os.environ | {"PYTHONPATH": f"{folder}:{folder}/codecs"}
            logs = stack.enter_context(tempfile.TemporaryDirectory())
            servers["baseline"] = stack.enter_context(
                command(logs, "-m", "gateway", "serve", env=variables, **own)
            )
        yield servers


async def answers(server, turns, frame=None, **settings):
    async with client(server) as call:
        await call.configure(output_modalities=["text"], **settings)
        for turn in turns:
            if frame:
                await call.frame(frame)
            await call.type(turn)
            await call.next("response.done", timeout_s=120)
        return list(map(said, call.all("response.done")))


async def chat():
    """Whether an answer is sensible is left to whoever reads them."""
    frame = encoded(panned("coffee.png", 0))
    with serving() as server:
        for turns in [*([turn] for turn in TURNS), *CONVERSATIONS]:
            off, on = await answers(server, turns), await answers(server, turns, frame)
            for turn, without, with_camera in zip(turns, off, on, strict=True):
                print(
                    f"{turn} -> {without!r}"
                    + f", and with the camera {with_camera!r}" * (without != with_camera)
                )
        blind = {turn: (await answers(server, [turn]))[0] for turn in small_talk.ABOUT_THE_VIEW[HALF]}
    others = {turn: answer for turn, answer in blind.items() if "camera is off" not in answer}
    print(f"Without a camera, {len(blind) - len(others)} of {len(blind)} say so; the others: {others}")


async def views():
    with releases() as servers:
        for name, server in servers.items():
            wrong = []
            for photo, *asked in small_talk.VIEWS[HALF]:
                turns, patterns = zip(*(each.split("=") for each in asked), strict=True)
                given = await answers(server, turns, encoded(photograph(photo)), max_output_tokens=30)
                wrong += [
                    each
                    for each in zip(patterns, given, turns, strict=True)
                    if not re.search(*each[:2], re.I)
                ]
            print(f"{name}: {len(wrong)} of {2 * len(small_talk.VIEWS[HALF])} are wrong: {wrong}")


async def first_answers():
    kinds = {
        "about the view": small_talk.ABOUT_THE_VIEW[HALF][:16:2],
        "other talk": TURNS[::5],
    }
    with releases() as servers:
        for kind, turns in kinds.items():
            delays = [
                [await first_audio_s(server, SERVER_VAD, say(turn, VOICES[1])) for server in servers.values()]
                for turn in turns
            ]
            ours, *theirs = map(statistics.median, zip(*delays, strict=True))
            print(
                f"first audio, {kind}: {ours:.2f} s", *(f"against {s:.2f} s: {ours / s:.2f}" for s in theirs)
            )
