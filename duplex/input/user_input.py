"""The user's side of a call: audio and frames in, units and turns out."""

from collections.abc import Callable

from msgspec.structs import replace

from duplex.contract import Cue
from duplex.effects import Cut, Notice
from duplex.errors import Refusal
from duplex.events import Frame
from duplex.input.slicer import Slice, Slicer
from duplex.input.spoken_turns import SpokenTurns, TurnObserver
from duplex.input.turns import MAX_TURN_SAMPLES
from duplex.state import CallState
from duplex.timeline import RATE

# Voice detection notices speech late and dates the turn's start back, but never by more than this.
LONGEST_REACH_BACK = 3 * RATE
MICROPHONE_OFF_S = 1.2


class UserInput:
    def __init__(
        self, call: CallState, observer: TurnObserver, to_model: Callable[[Slice | Cue], None]
    ) -> None:
        self.slicer = Slicer(call.limits.stack_frames)
        self.turns = SpokenTurns(call, self, observer)
        self._call = call
        self._to_model = to_model
        self._audio_at = call.now
        self._warned_of_frames = False

    @property
    def position(self) -> int:
        return self.slicer.position

    @property
    def microphone_is_off(self) -> bool:
        return self._call.now - self._audio_at > MICROPHONE_OFF_S

    @property
    def speaking(self) -> bool:
        return self.turns.item_id is not None

    @property
    def missing(self) -> int:
        """The fewest further samples that could close a unit or start or end a turn."""
        detector = self.turns.detector
        return min(self.slicer.missing, detector.missing) if detector else self.slicer.missing

    @property
    def needed_from(self) -> int:
        """The earliest sample that a turn not yet committed can include."""
        idle = self.turns.detector is not None and not self.speaking
        return max(self.turns.start, self.position - (LONGEST_REACH_BACK if idle else MAX_TURN_SAMPLES))

    def add_audio(self, pcm: bytes) -> None:
        self._audio_at = self._call.now
        for edge in self.turns.edges(pcm):
            before = 2 * (edge.at - self.position)
            self._hear(pcm[:before])
            pcm = pcm[before:]
            self.turns.on_edge(edge)
        self._hear(pcm)
        self.turns.check_undecided()

    def add_item_audio(self, pcm: bytes) -> None:
        """The audio of a conversation item is one turn, whatever its pauses."""
        self._audio_at = self._call.now
        if detector := self.turns.detector:
            if not self.speaking:
                self.turns.start, self.turns.item_id = self.position, self._call.conversation.new_id("item")
            detector.skip(len(pcm) // 2)
        self.send(*self.slicer.add_audio(pcm))

    def add_frame(self, frame: Frame) -> None:
        fitted = self.slicer.add_frame(frame.picture, frame.at, frame.composite, frame.byte_count)
        if not fitted and not self._warned_of_frames:
            message = "Frames timed far ahead of the audio are being dropped."
            self._call.effects.append(Notice("frames_ahead", message))
        self._warned_of_frames = not fitted

    def commit(self, item_id: str | None) -> None:
        end = self.position
        if end == self.turns.start:
            raise Refusal("input_audio_buffer_commit_empty", "there is no audio to commit")
        self.flush()
        self.turns.commit(item_id, self.turns.start, end)
        self.clear()

    def flush(self) -> None:
        self.send(*self.slicer.cut(pad=not self._call.capabilities.short_units))

    def send_filler(self) -> None:
        self.send(self.slicer.filler())

    def show_camera(self) -> None:
        """Before a prompt, give the model the newest frame."""
        if self._call.capabilities.short_units:
            self.send_snapshot()
            return
        # Any other model takes only whole units. With the microphone off, silence has to complete one.
        if self.microphone_is_off:
            self.flush()
        if self.slicer.has_only_a_frame:
            self.send_filler()

    def clear(self) -> None:
        self.slicer.clear()
        self.turns.clear(self.position)

    def send_snapshot(self) -> None:
        if self._call.capabilities.short_units:
            self.send(*self.slicer.cut(pad=False), *self.slicer.snapshot())

    def send(self, *requests: Slice | Cue) -> None:
        for request in requests:
            if isinstance(request, Slice):
                if request.end - request.start != RATE:
                    self._call.effects.append(_describe_cut(request))
                if not self._call.capabilities.composites:
                    request = replace(request, cells=(), composite=None)
            self._to_model(request)

    def _hear(self, pcm: bytes) -> None:
        self.turns.remember(pcm)
        self.send(*self.slicer.add_audio(pcm))


def _describe_cut(unit: Slice) -> Cut:
    if unit.start == unit.end:
        return Cut("filler" if unit.filler else "snapshot", unit.end)
    return Cut("padded" if len(unit.pcm) == 2 * RATE else "short", unit.end)
