"""The kinds of model, and a worker that says and does only what a step tells it to."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import numpy as np

from duplex import Capabilities, Cue, Open, Prompt, Unit
from duplex.contract import Done, Output, Stop, Transcript
from gateway.base.logs import current_call
from gateway.links import chat
from gateway.links.base import LinkError
from tests.machine.judge import NOISE_LEVEL
from tests.machine.neighbour import NeighbourLink

CONTEXT_TOKENS = 100_000
_READS = {"instructions", "text_input", "tools"}


def _model(*features, **fields):
    return Capabilities(slots=2, context_tokens=CONTEXT_TOKENS, features=frozenset(features), **fields)


# A new kind of model is one more entry.
MODELS = {
    "cascade": _model(*_READS, "transcription", "partial_transcripts", duplex=False, short_units=True),
    "chat": _model(*_READS, "image_input", duplex=False, short_units=True),
    "real chat link": chat.CAPABILITIES,
    "whole units": _model(*_READS, duplex=False),
    "duplex": _model("instructions"),
    "duplex that reads": _model(*_READS),
    "80 ms": _model("instructions", step_ms=80, tokens_per_unit=1),
    "80 ms, endless": _model("instructions", "tools", step_ms=80, tokens_per_unit=1, endless_speech=True),
}


class Worker:
    """A backend. It acknowledges and transcribes by itself, and shows every request to `judge`."""

    starts_late = opens_slowly = False
    name = "scripted"

    def __init__(self, capabilities, judge):
        self.capabilities, self.judge = capabilities, judge
        self.link = self._first_call = None
        self.is_stalled = False

    def describe(self, capabilities):
        return self.name

    async def probe(self):
        return self.capabilities

    @property
    def is_first_call(self):
        self._first_call = self._first_call or current_call.get()
        return current_call.get() == self._first_call

    @asynccontextmanager
    async def connect(self):
        async with self.open_link() if self.is_first_call else self.open_neighbours_link() as link:
            self.link = link if self.is_first_call else self.link
            try:
                yield link
            finally:
                self.link = None if self.link is link else self.link

    def open_link(self):
        return nullcontext(Link(self))

    def open_neighbours_link(self):
        return nullcontext(NeighbourLink(self))

    def stall(self, is_stalled):
        self.is_stalled = is_stalled
        if self.link:
            self.link.answer()


class Link:
    def __init__(self, worker):
        self.capabilities = worker.capabilities
        self.is_open = False
        self.opening = None
        self.prompt = None  # The one that it is answering.
        self.epoch = 0
        self.unit = None
        self.context_tokens = None
        self.heard, self.committed = [], {}
        self._worker = worker
        self._answers, self._ready = [], asyncio.Event()

    def answer(self, *answers):
        self._answers += answers
        self._ready.set()

    def output(self, **fields):
        if self.capabilities.endless_speech and fields.pop("end_of_turn", False):
            fields["pcm"] = np.full(24_000, NOISE_LEVEL, "<i2").tobytes()
        self.answer(Output(self.epoch, unit=None if self.prompt else self.unit, **fields))

    def kill(self):
        self._answers, self._worker.is_stalled = [LinkError("scripted", "killed")], False
        self._ready.set()

    def note(self, request):
        self.epoch = max(self.epoch, getattr(request, "epoch", 0))
        self._worker.judge.model_got(request, self)
        match request:
            case Open():
                self.is_open, self.opening = True, request
            case Unit():
                self.unit = request.index
            case Prompt() if not self.capabilities.endless_speech:
                self.prompt = request
            case Stop():
                self.prompt = None

    async def send(self, request):
        features, judge = self.capabilities.features, self._worker.judge
        self.note(request)
        match request:
            case Open() if self._worker.opens_slowly:  # A step for each word of its prompt.
                await asyncio.sleep(0.4 + 0.08 * len(request.history))
            case Unit():
                self.answer(Done(request.index, context_tokens=self.context_tokens))
            case Cue(kind="committed") if "transcription" in features:
                self.answer(Transcript(request.item_id, judge.token("usr")))
            case Cue(kind="paused") if "partial_transcripts" in features:
                self.answer(Transcript(request.item_id, judge.spoken_words, partial_to=request.end))

    async def receive(self):
        while self._worker.is_stalled or not self._answers:
            self._ready.clear()
            await self._ready.wait()
        if isinstance(answer := self._answers.pop(0), LinkError):
            raise answer
        return answer
