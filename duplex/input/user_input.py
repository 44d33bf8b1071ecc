"""The user's side of a call: audio and frames in, units and turns out."""

from collections.abc import Callable
from typing import Literal, Protocol

from msgspec.structs import replace

from duplex.config import VoiceDetection
from duplex.contract import Cue, Transcript, Turn
from duplex.effects import Cut, ItemAdded, Notice, SpeechStarted, SpeechStopped, TranscriptGrew
from duplex.errors import Refusal
from duplex.events import Frame
from duplex.input.slicer import Slice, Slicer
from duplex.input.turns import MAX_TURN_SAMPLES, Edge, TurnDetector, VoiceMeter
from duplex.state import CallState
from duplex.timeline import RATE

# Voice detection notices speech late and dates the turn's start back, but never by more than this.
LONGEST_REACH_BACK = 3 * RATE
MICROPHONE_OFF_S = 1.2


class InputObserver(Protocol):
    """The session, as the user's input sees it."""

    def send_to_model(self, request: Slice | Cue) -> None: ...
    def is_echo(self, window: bytes, samples_ago: int) -> bool: ...
    def user_started(self, options: VoiceDetection) -> None: ...
    def user_finished(self, options: VoiceDetection) -> None: ...


class UserInput:
    def __init__(self, call: CallState, observer: InputObserver) -> None:
        self.slicer = Slicer(call.limits.stack_frames)
        self._call = call
        self._observer = observer
        self._conversation = call.conversation
        self._out = call.effects
        self._detector: TurnDetector | None = None
        self._turn_start = 0
        self._speech_id: str | None = None  # The item that the speech under way will become.
        self._words_shown = 0
        self._audio_at = call.now
        self._warned_of_frames = False

    @property
    def microphone_is_off(self) -> bool:
        return self._call.now - self._audio_at > MICROPHONE_OFF_S

    @property
    def speaking(self) -> bool:
        return self._speech_id is not None

    @property
    def missing(self) -> int:
        """The fewest further samples that could close a unit or start or end a turn."""
        return min(self.slicer.missing, self._detector.missing) if self._detector else self.slicer.missing

    @property
    def needed_from(self) -> int:
        """The earliest sample that a turn not yet committed can include."""
        idle = self._detector is not None and not self.speaking
        return max(
            self._turn_start, self.slicer.position - (LONGEST_REACH_BACK if idle else MAX_TURN_SAMPLES)
        )

    def detect_turns(
        self, options: VoiceDetection | None, make_meter: Callable[[], VoiceMeter] | None
    ) -> None:
        if options is None or make_meter is None:
            self._detector = self._speech_id = None
        elif self._detector:
            self._detector.options = options
        else:
            self._detector = TurnDetector(options, make_meter(), self.slicer.position)

    def add_audio(self, pcm: bytes) -> None:
        self._audio_at = self._call.now
        if detector := self._detector:
            for edge in detector.feed(pcm, self._observer.is_echo):
                before = 2 * (edge.at - self.slicer.position)
                self._send(*self.slicer.add_audio(pcm[:before]))
                pcm = pcm[before:]
                self._on_edge(edge, detector.options)
        self._send(*self.slicer.add_audio(pcm))

    def add_item_audio(self, pcm: bytes) -> None:
        """The audio of a conversation item is one turn, whatever its pauses."""
        self._audio_at = self._call.now
        if self._detector:
            if not self.speaking:
                self._turn_start, self._speech_id = self.slicer.position, self._conversation.new_id("item")
            self._detector.skip(len(pcm) // 2)
        self._send(*self.slicer.add_audio(pcm))

    def add_frame(self, frame: Frame) -> None:
        fitted = self.slicer.add_frame(frame.picture, frame.at, frame.composite, frame.byte_count)
        if not fitted and not self._warned_of_frames:
            self._out.append(Notice("frames_ahead", "Frames timed far ahead of the audio are being dropped."))
        self._warned_of_frames = not fitted

    def add_partial_transcript(self, transcript: Transcript) -> None:
        """Only words beyond those already shown are news, because a delta cannot take any back."""
        words = transcript.text.split()
        if transcript.item_id == self._speech_id and (new := words[self._words_shown :]):
            self._out.append(
                TranscriptGrew(transcript.item_id, " " * bool(self._words_shown) + " ".join(new))
            )
            self._words_shown = len(words)

    def commit(self, item_id: str | None) -> None:
        end = self.slicer.position
        if end == self._turn_start:
            raise Refusal("input_audio_buffer_commit_empty", "there is no audio to commit")
        self.flush()
        self._commit(item_id, self._turn_start, end)
        self.clear()

    def end_speech(self) -> None:
        if self._detector and (edge := self._detector.stop(self.slicer.position)):
            self._on_edge(edge, self._detector.options)

    def flush(self) -> None:
        self._send(*self.slicer.cut(pad=not self._call.capabilities.short_units))

    def send_filler(self) -> None:
        self._send(self.slicer.filler())

    def show_camera(self) -> None:
        """Before a prompt, give the model the newest frame."""
        if self._call.capabilities.short_units:
            self._send_snapshot()
            return
        # Any other model takes only whole units. With the microphone off, silence has to complete one.
        if self.microphone_is_off:
            self.flush()
        if self.slicer.has_only_a_frame:
            self.send_filler()

    def clear(self) -> None:
        self.slicer.clear()
        self._turn_start, self._speech_id = self.slicer.position, None
        if self._detector:
            self._detector.reset(self._turn_start)

    def _send_snapshot(self) -> None:
        if self._call.capabilities.short_units:
            self._send(*self.slicer.cut(pad=False), *self.slicer.snapshot())

    def _send(self, *requests: Slice | Cue) -> None:
        for request in requests:
            if isinstance(request, Slice):
                if request.end - request.start != RATE:
                    self._out.append(_describe_cut(request))
                if not self._call.capabilities.composites:
                    request = replace(request, cells=(), composite=None)
            self._observer.send_to_model(request)

    def _on_edge(self, edge: Edge, options: VoiceDetection) -> None:
        item_id = self._speech_id = self._speech_id or self._conversation.new_id("item")
        capabilities = self._call.capabilities
        if edge.kind == "started":
            self._turn_start, self._words_shown = edge.start, 0
            self._out.append(SpeechStarted(item_id, edge.start))
            self._observer.user_started(options)
            self._cue("started", item_id, edge)
            self._send_snapshot()
        elif edge.kind == "paused":
            if capabilities.short_units:
                self.flush()
                self._cue("paused", item_id, edge)
        else:
            self._out.append(SpeechStopped(item_id, edge.at))
            # A duplex model counts units as seconds, so it gets no padded unit in the middle of a call.
            if capabilities.short_units or not capabilities.duplex:
                self.flush()
            self._commit(item_id, edge.start, edge.end)
            self._observer.user_finished(options)

    def _cue(self, kind: Literal["started", "paused"], item_id: str, edge: Edge) -> None:
        history = self._call.history() if kind == "started" else ()
        self._send(Cue(kind, item_id, edge.start, edge.end, history))

    def _commit(self, item_id: str | None, start: int, end: int) -> None:
        turn = Turn(item_id or self._speech_id or self._conversation.new_id("item"), "user", spoken=True)
        self._out.append(ItemAdded(turn, self._conversation.add(turn)))
        if end - start > MAX_TURN_SAMPLES and not self._call.capabilities.duplex:
            start = end - MAX_TURN_SAMPLES
            self._out.append(
                Notice("turn_too_long", f"Only the last {MAX_TURN_SAMPLES // RATE} s of the turn count.")
            )
        self._send(Cue("committed", turn.id, start, end))
        self._turn_start, self._speech_id = end, None


def _describe_cut(unit: Slice) -> Cut:
    if unit.start == unit.end:
        return Cut("filler" if unit.filler else "snapshot", unit.end)
    return Cut("padded" if len(unit.pcm) == 2 * RATE else "short", unit.end)
