"""A session on a stepped clock, with a model and a companion that do the routine part by themselves."""

from duplex import Cue, Open, Prompt, Slice, ToolCall
from duplex import effects as fx
from duplex import events as ev
from duplex.abilities import COMPANION_FEATURES
from duplex.contract import Done, Output, Stop, Summary, Transcript
from tests.support.media import silence, tone
from tests.support.stepped import DUPLEX, Stepped

SPEECH_ONLY = frozenset({"transcription", "set_sentences"})


class Accompanied(Stepped):
    def __init__(self, capabilities=DUPLEX, offer=COMPANION_FEATURES, **options):
        self.offer, self.words = offer, []  # The transcripts of the coming turns.
        self.is_alive = self.transcribes = True
        self.prompt, self.summaries, self.cues = None, [], []
        self._answered = self.epoch = 0  # The model's.
        super().__init__(capabilities, offer=offer, **options)

    def __call__(self, event, at=None):
        effects = super().__call__(event, at)
        while self._answered < len(self.effects):
            self._answered += 1
            self._answer(self.effects[self._answered - 1])
        return effects

    def _answer(self, effect):
        if isinstance(effect, Stop):
            self.epoch = effect.epoch
        elif isinstance(effect, fx.Reconnect):
            self._acknowledged = len(self.all(Slice))
            self(ev.WorkerReady(self.capabilities, self.offer))
        elif isinstance(effect, fx.ToCompanion) and self.is_alive:
            match request := effect.request:
                case None:
                    self(ev.CompanionReady(self.offer))
                case Slice():
                    self(ev.FromCompanion(Done(request.index)))
                case Cue():
                    self.cues.append(request)
                    if self.transcribes:
                        self.transcribe()
                case Prompt(task="summarise"):
                    self.summaries.append(request)
                case Prompt() | Stop():
                    self.prompt = request if isinstance(request, Prompt) else None

    def transcribe(self):
        self(ev.FromCompanion(Transcript(self.cues[-1].item_id, self.words.pop(0))))

    def say(self, words, then_s=1.1):
        """The user does."""
        self.words.append(words)
        self.stream(tone(0.6))
        self.wait(then_s)

    def wait(self, seconds):
        """With the microphone on."""
        for _ in range(round(seconds * 10)):
            self.stream(silence(0.1), 3200)
            self(ev.Tick() if round(self.now * 10) % 10 == 0 else ev.Wake())

    def model_says(self, text, seconds=0.5, ends=True):
        self(Output(self.epoch, tone(seconds, 24_000), text=text, end_of_turn=ends, unit=0))

    def companion_answers(self, text="", seconds=0, calls=()):
        prompt, self.prompt = self.prompt, None
        calls = tuple(ToolCall(str(place), name, "{}") for place, name in enumerate(calls))
        self(ev.FromCompanion(Output(prompt.epoch, tone(seconds, 24_000), text=text, tool_calls=calls)))
        self(ev.FromCompanion(Output(prompt.epoch, end_of_turn=True)))
        return prompt

    def summarise(self, text):
        self(ev.FromCompanion(Summary(text)))

    def kill_companion(self):
        self.is_alive = False
        self(ev.CompanionLost("killed"))

    def revive_companion(self):
        self.is_alive = True
        self(ev.CompanionReady(self.offer))

    @property
    def given(self):
        """What the model was last opened with."""
        return [(turn.role, turn.text) for turn in self.all(Open)[-1].history]

    @property
    def transcript(self):
        return [(turn.role, turn.text) for turn in self.session.transcript(None) if turn.text]

    @property
    def spoken(self):
        return "".join(speech.text for speech in self.all(fx.Speech))
