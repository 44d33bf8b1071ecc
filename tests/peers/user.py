"""The person in a framework's call: asks a question, talks over the answer, and reports what came back.

A peer's `call.py` takes HOST, KEY, the dialect and a folder with the sounds and the picture. The user is
silent until a line arrives on standard input.
"""

import asyncio
import json
import logging
import os
import sys
import time
from pathlib import Path

HOST, KEY, DIALECT, FOLDER = sys.argv[1:]
RATE = 24_000
CHUNK_BYTES = 960
TIMEOUT_S = int(os.environ.get("TIMEOUT_S", 60))
# With any other word, the call ends when the answer has it.
AWAITED = os.environ.get("AWAITED", "sunny")


class User(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        logging.getLogger().addHandler(self)
        self.picture = Path(FOLDER, "picture.jpg").read_bytes()
        self.errors, self.text, self.heard_s, self.interruptions = [], "", 0.0, 0

    def emit(self, record):
        self.errors.append(record.getMessage())

    async def microphone(self):
        """20 ms at a time, in real time, with the number of the chunk."""
        started = time.monotonic()
        go = asyncio.get_running_loop().run_in_executor(None, sys.stdin.readline)
        for number, chunk in enumerate(self._script(go)):
            await asyncio.sleep(started + number / 50 - time.monotonic())
            if number > 50 * TIMEOUT_S:
                return
            yield number, chunk.ljust(CHUNK_BYTES, b"\0")

    def _script(self, go):
        def say(name):
            pcm = Path(FOLDER, f"{name}.pcm").read_bytes()
            return (pcm[at : at + CHUNK_BYTES] for at in range(0, len(pcm), CHUNK_BYTES))

        while not go.done():
            yield b""
        yield from [b""] * 75
        yield from say("question")
        while AWAITED not in self.text.lower():
            yield b""
        if AWAITED != "sunny":
            return
        yield from [b""] * 175  # LiveKit ignores the first 3 s of talking over, for its echo canceller.
        yield from say("interruption")
        while "goodbye" not in self.text.lower():
            yield b""
        yield from [b""] * 25

    def report(self):
        print(
            json.dumps({name: getattr(self, name) for name in ("errors", "text", "heard_s", "interruptions")})
        )
