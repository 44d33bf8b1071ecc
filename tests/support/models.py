"""Small models that show a test what reached the worker."""

from msgspec.structs import replace

from duplex import Capabilities, Model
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
