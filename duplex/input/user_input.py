"""The user's audio and frames in, units out."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex.effects import Cut, Notice
from duplex.events import AudioItem, Frame
from duplex.input.slicer import Slice, Slicer
from duplex.part import Part

MICROPHONE_OFF_S = 1.2


@dataclass(eq=False)
class UserInput(Part):
    slicer: Slicer = field(default_factory=Slicer)
    waits: bool = False  # The client has committed and sent no audio since, and no reply has ended.
    filled_s: int = 0
    is_muted: bool = False
    _audio_at: float = 0.0
    _warned_of_frames: bool = False

    @property
    def position(self) -> int:
        return self.slicer.position

    @property
    def microphone_is_off(self) -> bool:
        return self._call.now - self._audio_at > MICROPHONE_OFF_S

    @property
    def missing(self) -> int:
        """The fewest further samples that could close a unit or start or end a turn."""
        detector = self._call.turn.detector
        return min(self.slicer.missing, detector.missing) if detector else self.slicer.missing

    def add_audio(self, pcm: bytes) -> None:
        turn = self._call.turn
        self._note_audio()
        for edge in turn.edges(pcm):
            before = 2 * (edge.at - self.position)
            self._hear(pcm[:before])
            pcm = pcm[before:]
            turn.check_undecided()
            turn.on_edge(edge)
        self._hear(pcm)
        turn.check_undecided()

    def add_audio_item(self, item: AudioItem) -> None:
        conversation, start = self._call.conversation, self.position
        item_id = conversation.unused_id(item.item_id)
        self._note_audio()
        self._send(*self.slicer.add_audio(item.pcm))
        self.flush()
        self._call.turn.commit_item(item_id, item.origin, start, self.position)

    def add_frame(self, frame: Frame) -> None:
        if not self._call.capabilities.pictures:
            return
        fitted = self.slicer.add_frame(frame.picture, frame.at, frame.composite, frame.byte_count)
        if not fitted and not self._warned_of_frames:
            message = "Frames timed far ahead of the audio are being dropped."
            self._call.effects.append(Notice("frames_ahead", message))
        self._warned_of_frames = not fitted

    def flush(self) -> None:
        self._send(*self.slicer.cut(pad=self._call.profile.pads_units))

    def send_filler(self) -> None:
        """A second of silence."""
        self.filled_s += 1
        self._send(*self.slicer.fillers())

    def stop_waiting(self) -> None:
        self.waits, self.filled_s = False, 0

    def show_camera(self) -> None:
        """Before a prompt, give the model the newest frame."""
        if not self._call.profile.pads_units:
            self.send_snapshot()
            return
        # Any other model takes only whole units. With the microphone off, silence has to complete one.
        if self.microphone_is_off:
            self.flush()
        if self.slicer.has_only_a_frame:
            self.send_filler()

    def send_snapshot(self) -> None:
        if not self._call.profile.pads_units:
            self._send(*self.slicer.cut(pad=False), *self.slicer.snapshot())

    def _note_audio(self) -> None:
        self._audio_at, self._call.floor.answered_early = self._call.now, False
        self.stop_waiting()

    def _hear(self, pcm: bytes) -> None:
        self._call.turn.remember(pcm)
        self._send(*self.slicer.add_audio(pcm))

    def _send(self, *units: Slice) -> None:
        call = self._call
        for unit in units:
            if unit.end - unit.start != self.slicer.step and unit.closes_second:
                call.effects.append(_describe_cut(unit, self.slicer.step))
            call.dispatcher.add(
                unit if call.capabilities.composites else replace(unit, cells=(), composite=None)
            )


def _describe_cut(unit: Slice, step: int) -> Cut:
    if unit.start == unit.end:
        return Cut("filler" if unit.filler else "snapshot", unit.end)
    return Cut("padded" if len(unit.pcm) == 2 * step else "short", unit.end)
