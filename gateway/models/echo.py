"""A diagnostic: it returns each unit's audio and says in text what the unit held."""

import asyncio
import random
from collections.abc import AsyncIterator

from duplex import Capabilities, Cue, Model, Prompt, Unit
from duplex.model import Envelope
from duplex.timeline import RATE
from duplex_codecs import EncodedPicture


class Echo(Model):
    def __init__(
        self,
        delay_ms: float = 0,
        jitter_ms: float = 0,
        context_tokens: int | None = None,
        step_ms: int = 1000,
    ) -> None:
        self._delay_ms, self._jitter_ms = delay_ms, jitter_ms
        self.capabilities = Capabilities(
            name="echo",
            slots=1000,
            sample_rate=RATE,
            context_tokens=context_tokens,
            step_ms=step_ms,
            wants_companion=False,
            features=frozenset({"text_input", "instructions"}),
        )

    async def listen(self, unit: Unit) -> AsyncIterator[Envelope]:
        if self._delay_ms or self._jitter_ms:
            await asyncio.sleep((self._delay_ms + random.uniform(-1, 1) * self._jitter_ms) / 1000)
        if unit.filler:
            yield {"end_of_turn": True}
        elif self.capabilities.step_ms < 1000 and not unit.force_listen:
            yield {"audio": unit.pcm}
        elif not unit.force_listen:
            images = f"base {_size(unit.base)}, composite {_size(unit.composite)}"
            yield {
                "audio": unit.pcm,
                "text": f"unit {unit.index}: {len(unit.pcm) // 2} samples, {images}. ",
            }

    async def cue(self, cue: Cue) -> AsyncIterator[Envelope]:
        yield {"end_of_turn": cue.kind == "committed"}

    async def respond(self, prompt: Prompt) -> AsyncIterator[Envelope]:
        typed = next(
            (turn.text for turn in reversed(prompt.history) if turn.role == "user" and turn.text), ""
        )
        yield {"text": f"You wrote: {typed}"}


def _size(image: bytes | None) -> str:
    return "{}x{}".format(*EncodedPicture(image).size) if image else "none"
