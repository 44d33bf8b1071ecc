"""The user's turns: when speech becomes one, and when it is over.

With `semantic_vad`, speech over a reply is undecided until its words are known. The reply is played softly
meanwhile, and goes on if the user has only said "yeah".
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from duplex import effects as fx
from duplex.config import VoiceDetection
from duplex.contract import Cue, Transcript, Turn
from duplex.input.semantic import Pause
from duplex.input.turns import MAX_TURN_SAMPLES, Edge, TurnDetector, VoiceMeter
from duplex.input.words import is_backchannel
from duplex.state import CallState
from duplex.timeline import RATE

JUDGED_BYTES = 2 * 8 * RATE  # As much as the turn model takes.
# Undecided speech is transcribed this often even if it does not pause, and is a turn once it is this long.
TRANSCRIBE_EVERY = RATE * 4 // 5
LONGEST_UNDECIDED = 3 * RATE


class TurnObserver(Protocol):
    """The session, as the user's turns see it."""

    def is_echo(self, window: bytes, samples_ago: int) -> bool: ...
    def is_being_heard(self) -> bool: ...
    def user_started(self, options: VoiceDetection) -> None: ...
    def user_finished(self, options: VoiceDetection) -> None: ...


class Units(Protocol):
    """The way to the model, on which cues and units keep their order."""

    @property
    def position(self) -> int: ...
    def send(self, request: Cue, /) -> None: ...
    def flush(self) -> None: ...
    def send_snapshot(self) -> None: ...


class SpokenTurns:
    def __init__(self, call: CallState, units: Units, observer: TurnObserver) -> None:
        self.detector: TurnDetector | None = None
        self.start = 0  # Of the turn that is not yet committed.
        self.item_id: str | None = None  # The item that the speech under way will become.
        self._call = call
        self._units = units
        self._observer = observer
        self._out = call.effects
        self._words_shown = 0
        self._recent = bytearray()
        self._pause: Pause | None = None
        self._undecided_at: int | None = None  # Where undecided speech was last sent to be transcribed.

    def detect(self, options: VoiceDetection | None, make_meter: Callable[[], VoiceMeter] | None) -> None:
        if options is None or make_meter is None:
            self._forget_speech()
            self.detector = None
        elif self.detector:
            self.detector.options = options
        else:
            self.detector = TurnDetector(options, make_meter(), self._units.position)

    def edges(self, pcm: bytes) -> Iterator[Edge]:
        """The caller passes on the audio up to each edge, and then gives the edge to `on_edge`."""
        return self.detector.feed(pcm, self._observer.is_echo) if self.detector else iter(())

    def remember(self, pcm: bytes) -> None:
        if self.detector and self.detector.options.eagerness:
            self._recent += pcm
            del self._recent[:-JUDGED_BYTES]

    def check_undecided(self) -> None:
        position = self._units.position
        if self._undecided_at is None or not self.detector or self.detector.pause_end is not None:
            return
        if position - self.start > LONGEST_UNDECIDED:
            self._begin(position)
        elif position - self._undecided_at >= TRANSCRIBE_EVERY:
            self._undecided_at = position
            self._cue_pause(position)

    def on_edge(self, edge: Edge | None) -> None:
        if not (edge and self.detector):
            return
        options, capabilities = self.detector.options, self._call.capabilities
        self.item_id = self.item_id or self._call.conversation.new_id("item")
        if edge.kind == "started":
            self.start, self._words_shown = edge.start, 0
            if (
                options.eagerness
                and options.interrupts
                and self._gets_words
                and self._observer.is_being_heard()
            ):
                self._undecided_at = edge.at
                self._out.append(fx.Ducked(soft=True))
            else:
                self._begin(edge.end)
        elif edge.kind == "paused":
            self._cue_pause(edge.end)
            if options.eagerness:
                self._pause = Pause(edge.end, awaits_words=self._gets_words)
                self._out.append(fx.JudgeTurn(bytes(self._recent[2 * (edge.start - edge.end) :]), edge.end))
        else:
            if (
                self._undecided_at is not None
            ):  # No words came in time, and a missed "stop" is the worse mistake.
                self._begin(edge.end)
            self._out.append(fx.SpeechStopped(self.item_id, edge.at))
            # A duplex model counts units as seconds, so it gets no padded unit in the middle of a call.
            if capabilities.short_units or not capabilities.duplex:
                self._units.flush()
            self.commit(None, edge.start, edge.end)
            self._observer.user_finished(options)

    def end_speech(self) -> None:
        self.on_edge(self.detector.stop(self._units.position) if self.detector else None)

    def add_words(self, transcript: Transcript) -> None:
        if transcript.item_id != self.item_id or not self.detector:
            return
        pause = self._open_pause(transcript.partial_to)
        if self._undecided_at is not None:
            # Once the reply is over, a "yeah" answers it.
            if not is_backchannel(transcript.text) or (
                transcript.text and not self._observer.is_being_heard()
            ):
                self._begin(self._units.position)
            else:
                if pause:
                    self.clear(self._units.position)
                return
        # Only words beyond those already shown are news, because a delta cannot take any back.
        words = transcript.text.split()
        if new := words[self._words_shown :]:
            self._out.append(fx.TranscriptGrew(self.item_id, " " * bool(self._words_shown) + " ".join(new)))
            self._words_shown = len(words)
        if pause:
            pause.words, pause.awaits_words = transcript.text, False
            self._weigh(pause)

    def add_judgement(self, end: int, probability: float | None) -> None:
        if pause := self._open_pause(end):
            pause.probability, pause.awaits_model = probability, False
            self._weigh(pause)

    def commit(self, item_id: str | None, start: int, end: int) -> None:
        conversation = self._call.conversation
        turn = Turn(item_id or self.item_id or conversation.new_id("item"), "user", spoken=True)
        self._out.append(fx.ItemAdded(turn, conversation.add(turn)))
        if end - start > MAX_TURN_SAMPLES and not self._call.capabilities.duplex:
            start, message = (
                end - MAX_TURN_SAMPLES,
                f"Only the last {MAX_TURN_SAMPLES // RATE} s of the turn count.",
            )
            self._out.append(fx.Notice("turn_too_long", message))
        self._units.send(Cue("committed", turn.id, start, end))
        self.start = end
        self._forget_speech()

    def clear(self, position: int) -> None:
        self.start = position
        self._forget_speech()
        if self.detector:
            self.detector.reset(position)

    @property
    def _gets_words(self) -> bool:
        return (
            self._call.capabilities.short_units and "partial_transcripts" in self._call.capabilities.features
        )

    def _begin(self, end: int) -> None:
        assert self.item_id and self.detector
        self._out.append(fx.SpeechStarted(self.item_id, self.start))
        self._observer.user_started(self.detector.options)
        self._stop_ducking()
        self._units.send(Cue("started", self.item_id, self.start, end, self._call.history()))
        self._units.send_snapshot()

    def _cue_pause(self, end: int) -> None:
        if self.item_id and self._call.capabilities.short_units:
            self._units.flush()
            self._units.send(Cue("paused", self.item_id, self.start, end))

    def _open_pause(self, end: int | None) -> Pause | None:
        """Evidence is stale if the user has spoken since."""
        pause, detector = self._pause, self.detector
        return pause if pause and detector and pause.end == end == detector.pause_end else None

    def _weigh(self, pause: Pause) -> None:
        if self.detector and (eagerness := self.detector.options.eagerness):
            self.on_edge(self.detector.wait(pause.wait_ms(eagerness), self._units.position))

    def _forget_speech(self) -> None:
        self.item_id = self._pause = None
        self._stop_ducking()

    def _stop_ducking(self) -> None:
        if self._undecided_at is not None:
            self._undecided_at = None
            self._out.append(fx.Ducked(soft=False))
