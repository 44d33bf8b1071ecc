"""One call on a worker's link, a second at a time, so that every answer belongs to the second just sent."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from duplex.contract import Answer, Cue, Done, Failure, Open, Output, Persona, Prompt, Stop, Turn, Unit
from duplex.errors import CallError
from duplex.input.loudness import AUDIBLE, loudness
from duplex.replies.speech_finder import SpeechFinder
from duplex.timeline import to_samples
from gateway.base.tasks import in_background
from gateway.links.base import Link, WorkerEndpoint

# The first unit of a freshly loaded model can take many times as long as the rest.
ANSWER_TIMEOUT_S = 30
INSTRUCTIONS = "Streaming Omni Conversation. Answer every question in several sentences."


class Timing(NamedTuple):
    seconds: float
    has_composite: bool
    spoke: bool


class ScriptedCall:
    def __init__(self, link: Link) -> None:
        self.capabilities = link.capabilities
        self.timings: list[Timing] = []
        self.opening_s = 0.0
        # These three are about the time since the last interrupt.
        self.audible_s = 0.0
        self.text = ""
        self.speaking = False
        self.persona = Persona(
            instructions=INSTRUCTIONS if "instructions" in link.capabilities.features else None
        )
        self._link = link
        self._answers: asyncio.Queue[Answer] = asyncio.Queue(1024)
        self._units = self._epoch = 0
        self._force_listen, self._spare = False, b""
        self._finder = SpeechFinder() if link.capabilities.endless_speech else None

    async def play(self, unit: Unit, lasting_s: float = 0) -> None:
        """Send the unit as the next second of the call, and wait until the worker is done with it."""
        started, audible_s, pcm = time.monotonic(), self.audible_s, self._spare + unit.pcm
        size, is_first = 2 * to_samples(self.capabilities.step_ms), not self._units
        for at in range(0, len(pcm) - size + 1, size):
            index, start = self._units, self._units * size // 2
            step = Unit(index, start, pcm[at : at + size], epoch=self._epoch, force_listen=self._force_listen)
            has_images = at + 2 * size > len(pcm) and self.capabilities.pictures
            await self._link.send(
                replace(step, base=unit.base, composite=unit.composite) if has_images else step
            )
            self._units, self._force_listen = index + 1, False
        self._spare = pcm[len(pcm) - len(pcm) % size :]
        async with self._deadline(f"unit {index}"):
            while not (isinstance(answer := await self._next(), Done) and answer.index == index):
                pass
        # A model server leaves some units unanswered, and then their time is not known.
        if not is_first and answer.worker_s is not None:
            timing = Timing(
                time.monotonic() - started, unit.composite is not None, self.audible_s > audible_s
            )
            self.timings.append(timing)
        await self.listen(started + lasting_s - time.monotonic())

    async def ask(self) -> None:
        """End the turn for a turn-based model, and wait for the start of its reply."""
        await self._link.send(
            Cue("committed", "question", 0, self._units * to_samples(self.capabilities.step_ms))
        )
        await self._link.send(Prompt((Turn("question", "user", spoken=True),), self.persona))
        self.speaking = True
        async with self._deadline("the question"):
            while self.speaking and not self.audible_s:
                await self._next()

    async def interrupt(self) -> None:
        self._epoch += 1
        self._force_listen, self.audible_s, self.speaking = True, 0.0, False
        await self._link.send(Stop(self._epoch))

    async def listen(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    await self._next()

    async def read(self) -> None:
        while True:
            answer = await self._link.receive()
            if isinstance(answer, Failure):
                raise CallError(answer.code, answer.message)
            if self._finder and isinstance(answer, Output):
                for found in self._finder.feed(answer):
                    await self._answers.put(replace(found, epoch=self._epoch))
            else:
                await self._answers.put(answer)

    async def _next(self) -> Answer:
        answer = await self._answers.get()
        if isinstance(answer, Output) and answer.epoch == self._epoch:
            if loudness(answer.pcm) > AUDIBLE:
                self.audible_s += len(answer.pcm) / 2 / answer.rate
                self.speaking = True
            self.text = (self.text + answer.text)[:200]
            self.speaking &= not answer.end_of_turn
        return answer

    @asynccontextmanager
    async def _deadline(self, what: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                yield
        except TimeoutError:
            raise CallError("upstream_timeout", f"it did not answer {what} in {ANSWER_TIMEOUT_S} s") from None


@asynccontextmanager
async def scripted_call(backend: WorkerEndpoint) -> AsyncIterator[ScriptedCall]:
    started = time.monotonic()
    async with backend.connect() as link:
        call = ScriptedCall(link)
        async with in_background(call.read()):
            await link.send(Open(call.persona))
            call.opening_s = time.monotonic() - started
            yield call
