"""Small models that show a test what reached the worker."""

import time
from pathlib import Path

from msgspec.structs import replace

from duplex import Capabilities, Model
from gateway.base import progress
from gateway.models.echo import Echo
from tests.support.media import tone


class Witness(Echo):
    """Echo, keeping every unit and opening."""

    def __init__(self, **capabilities):
        super().__init__()
        self.capabilities = replace(self.capabilities, **capabilities)
        self.units, self.openings = [], []

    def open(self, call):
        self.openings.append(call)

    async def listen(self, unit):
        self.units.append(unit)
        async for envelope in super().listen(unit):
            yield envelope


class Answerer(Model):
    """Turn-based. Every reply is two one-second sentences."""

    capabilities = Capabilities(
        name="answerer",
        slots=4,
        duplex=False,
        short_units=True,
        features=frozenset({"instructions", "text_input", "image_input", "transcription"}),
    )

    def __init__(self):
        self.prompts, self.units = [], []

    def listen(self, unit):
        self.units.append(unit)

    def cue(self, cue):
        if cue.kind == "committed":
            yield {"transcript": "a question"}

    def respond(self, prompt):
        self.prompts.append(prompt)
        for text in ("First sentence.", " Second sentence."):
            yield {"audio": tone(1, 24_000), "text": text}


WEATHER = {
    "type": "function",
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


class Agent(Model):
    """Hears a question about the weather, calls a tool, and answers slowly. Any later turn is a goodbye."""

    capabilities = replace(Answerer.capabilities, features=Answerer.capabilities.features | {"tools"})

    def __init__(self, reply_s=12):
        self.prompts, self.units, self.reply_s = [], [], reply_s

    def open(self, call):
        self.has_heard = any(turn.spoken for turn in call.history)

    def listen(self, unit):
        self.units.append(unit)

    def cue(self, cue):
        if cue.kind != "started":
            yield {"transcript": "Stop and say goodbye." if self.has_heard else "Is it raining in Paris?"}
            self.has_heard |= cue.kind == "committed"

    def respond(self, prompt):
        self.prompts.append(prompt)
        last = next((turn for turn in reversed(prompt.history) if turn.text), None)
        if last and last.role == "tool":
            for step in range(2 * self.reply_s):
                yield {"audio": tone(0.5, 24_000), "text": " So." if step else f"It is {last.text}."}
                time.sleep(0.3)
        elif last and "Paris" in last.text and prompt.persona.tools:
            yield {"tool_call": {"name": "get_weather", "arguments": '{"city": '}}
            yield {"tool_call": {"arguments": '"Paris"}'}}
        else:
            yield {
                "audio": tone(0.5, 24_000),
                "text": "Goodbye." if last and "goodbye" in last.text else "Hello.",
            }


class SlowToLoad(Echo):
    """It loads each part once `folder` has a file of that number."""

    def __init__(self, folder: str):
        super().__init__()
        progress.step("<b>")
        for number in (1, 2):
            progress.detail(f"part {number}")
            while not Path(folder, str(number)).exists():
                time.sleep(0.05)
