"""The user's side of a call: audio and frames in, units and turns out."""

from collections.abc import Callable
from typing import Literal, Protocol

from duplex.config import VoiceDetection
from duplex.contract import Capabilities, Cue, Turn
from duplex.conversation import Conversation
from duplex.effects import Effect, ItemAdded, Notice, SpeechStarted, SpeechStopped
from duplex.errors import Refusal
from duplex.events import Frame
from duplex.input.slicer import Slice, Slicer
from duplex.input.turns import MAX_TURN_SAMPLES, Edge, TurnDetector, VoiceMeter
from duplex.timeline import RATE

# Voice detection decides late and then reaches back by its prefix, but never further than this.
LONGEST_REACH_BACK = 3 * RATE


class Floor(Protocol):
    """What the listener needs from its session."""

    capabilities: Capabilities

    def forward(self, *requests: Slice | Cue) -> None: ...
    def is_echo(self, window: bytes, samples_ago: int) -> bool: ...
    def user_started(self, options: VoiceDetection) -> None: ...
    def user_finished(self, options: VoiceDetection) -> None: ...


class UserInput:
    def __init__(
        self, floor: Floor, conversation: Conversation, out: list[Effect], stack_frames: int
    ) -> None:
        self.slicer = Slicer(stack_frames)
        self._floor = floor
        self._conversation = conversation
        self._out = out
        self._detector: TurnDetector | None = None
        self._turn_start = 0
        self._speech_id: str | None = None
        self._warned_of_frames = False

    @property
    def speaking(self) -> bool:
        return self._speech_id is not None

    @property
    def missing(self) -> int:
        """Fewer further samples than this change nothing, so they may as well arrive together."""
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

    def hear(self, pcm: bytes) -> None:
        if detector := self._detector:
            for edge in detector.feed(pcm, self._floor.is_echo):
                before = 2 * (edge.at - self.slicer.position)
                self._floor.forward(*self.slicer.add_audio(pcm[:before]))
                pcm = pcm[before:]
                self._cross(edge, detector.options)
        self._floor.forward(*self.slicer.add_audio(pcm))

    def hear_item(self, pcm: bytes) -> None:
        """Pauses in a ready-made turn do not end it."""
        if self._detector:
            if not self.speaking:
                self._turn_start, self._speech_id = self.slicer.position, self._conversation.new_id("item")
            self._detector.skip(len(pcm) // 2)
        self._floor.forward(*self.slicer.add_audio(pcm))

    def see(self, frame: Frame) -> None:
        fitted = self.slicer.add_frame(frame.picture, frame.at, frame.composite, frame.byte_count)
        if not fitted and not self._warned_of_frames:
            self._out.append(Notice("frames_ahead", "Frames timed far ahead of the audio are being dropped."))
        self._warned_of_frames = not fitted

    def commit(self, item_id: str | None) -> None:
        end = self.slicer.position
        if end == self._turn_start:
            raise Refusal("input_audio_buffer_commit_empty", "there is no audio to commit")
        self.flush()
        self._commit(item_id, self._turn_start, end)
        self.clear()

    def flush(self) -> None:
        self._floor.forward(*self.slicer.cut(pad=not self._floor.capabilities.short_units))

    def glance(self) -> None:
        """Show a model that takes short units what the camera sees right now."""
        if self._floor.capabilities.short_units:
            self._floor.forward(*self.slicer.cut(pad=False), *self.slicer.snapshot())

    def show_camera(self, microphone_off: bool) -> None:
        """With the microphone off, a model that takes only whole units needs a silent one to see anything."""
        if self._floor.capabilities.short_units:
            self.glance()
            return
        if microphone_off:
            self.flush()
        if self.slicer.has_only_a_frame:
            self._floor.forward(self.slicer.filler())

    def clear(self) -> None:
        self.slicer.clear()
        self._turn_start, self._speech_id = self.slicer.position, None
        if self._detector:
            self._detector.reset(self._turn_start)

    def _cross(self, edge: Edge, options: VoiceDetection) -> None:
        item_id = self._speech_id = self._speech_id or self._conversation.new_id("item")
        capabilities = self._floor.capabilities
        if edge.kind == "started":
            self._turn_start = edge.start
            self._out.append(SpeechStarted(item_id, edge.start))
            self._floor.user_started(options)
            self._cue("started", item_id, edge)
            self.glance()
        elif edge.kind == "paused":
            if capabilities.short_units:
                self.flush()
                self._cue("paused", item_id, edge)
        else:
            self._out.append(SpeechStopped(item_id, edge.at))
            # A duplex model keeps its own time, which padding in mid-stream would stretch.
            if capabilities.short_units or not capabilities.duplex:
                self.flush()
            self._commit(item_id, edge.start, edge.end)
            self._floor.user_finished(options)

    def _cue(self, kind: Literal["started", "paused"], item_id: str, edge: Edge) -> None:
        history = self._conversation.history() if kind == "started" else ()
        self._floor.forward(Cue(kind, item_id, edge.start, edge.end, history))

    def _commit(self, item_id: str | None, start: int, end: int) -> None:
        turn = Turn(item_id or self._speech_id or self._conversation.new_id("item"), "user", spoken=True)
        self._out.append(ItemAdded(turn, self._conversation.add(turn)))
        if end - start > MAX_TURN_SAMPLES and not self._floor.capabilities.duplex:
            start = end - MAX_TURN_SAMPLES
            self._out.append(
                Notice("turn_too_long", f"Only the last {MAX_TURN_SAMPLES // RATE} s of the turn count.")
            )
        self._floor.forward(Cue("committed", turn.id, start, end))
        self._turn_start, self._speech_id = end, None
