"""The user's audio and frames in, units out."""

import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex.companion.captions import Captions
from duplex.companion.memory import Memory
from duplex.context import Context
from duplex.dispatch.dispatcher import Dispatcher
from duplex.effects import Cut, Muted, Notice, Unsupported
from duplex.events import Frame
from duplex.input.loudness import SilenceTracker
from duplex.input.slicer import Slice, Slicer
from duplex.timeline import RATE

MICROPHONE_OFF_S = 1.2
# A shorter silence may be a breath. A duplex model may still be about to answer until the longer one is over.
PAUSE_S, SILENCE_S = 1, 3


@dataclass(eq=False)
class UserInput:
    slicer: Slicer = field(default_factory=Slicer)
    waits: bool = False  # The client has committed and sent no audio since, and no reply has ended.
    filled_s: int = 0
    is_muted: bool = False
    _silence: SilenceTracker = field(default_factory=SilenceTracker)
    _audio_at: float = 0.0
    _warned_of_frames: bool = False

    def attach(self, call: Context, dispatcher: Dispatcher, captions: Captions, memory: Memory) -> None:
        self._call, self._dispatcher, self._captions, self._memory = call, dispatcher, captions, memory

    @property
    def position(self) -> int:
        return self.slicer.position

    @property
    def microphone_is_off(self) -> bool:
        return self._call.now - self._audio_at > MICROPHONE_OFF_S

    @property
    def is_audible(self) -> bool:
        """Whether the user of a duplex model is talking, going by loudness alone."""
        return self._silence.quiet_s < PAUSE_S and not (self.waits or self.microphone_is_off)

    @property
    def quiet_s(self) -> float:
        return self._silence.quiet_s

    @property
    def last_heard_at(self) -> float:
        return self._audio_at - self._silence.quiet_s

    @property
    def has_been_audible(self) -> bool:
        return self._silence.quiet_s < math.inf

    def fit_to_model(self) -> None:
        call = self._call
        self.slicer.step = call.profile.step
        self.slicer.stack_frames = call.limits.stack_frames if call.capabilities.composites else 1

    def set_muted(self, is_muted: bool) -> None:
        self.is_muted = is_muted
        self._call.emit(Muted(is_muted))

    def note_audio(self) -> None:
        self._audio_at = self._call.now
        self.stop_waiting()

    def add_audio(self, pcm: bytes) -> None:
        if self._call.profile.speaks_by_itself:
            self._silence.add(pcm)
        self._send(*self.slicer.add_audio(pcm))
        self._captions.hear(pcm, self.position)

    def add_frame(self, frame: Frame) -> None:
        if not self._call.capabilities.pictures:
            if not self._warned_of_frames:
                self._call.emit(Unsupported("camera", self._call.lacks("camera")))
            self._warned_of_frames = True
            return
        fitted = self.slicer.add_frame(frame.picture, frame.at, frame.composite, frame.byte_count)
        if not fitted and not self._warned_of_frames:
            message = "Frames timed far ahead of the audio are being dropped."
            self._call.emit(Notice("frames_ahead", message))
        self._warned_of_frames = not fitted

    def flush(self) -> None:
        self._send(*self.slicer.cut(pad=self._call.profile.pads_units))

    def send_filler(self) -> None:
        """A second of silence."""
        self.filled_s += 1
        self._send(*self.slicer.fillers())

    def start_waiting(self) -> None:
        self.waits, self.filled_s = self._call.profile.speaks_by_itself, 0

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

    def _send(self, *units: Slice) -> None:
        call = self._call
        for unit in units:
            if unit.end - unit.start != self.slicer.step and unit.closes_second:
                call.emit(_describe_cut(unit, self.slicer.step))
            in_silence = round(self._silence.quiet_s - (self.position - unit.start) / RATE, 1) >= SILENCE_S
            shown = unit if call.capabilities.composites else replace(unit, cells=(), composite=None)
            self._dispatcher.add(shown, in_silence)
            self._memory.see(unit)


def _describe_cut(unit: Slice, step: int) -> Cut:
    if unit.start == unit.end:
        return Cut("filler" if unit.filler else "snapshot", unit.end)
    return Cut("padded" if len(unit.pcm) == 2 * step else "short", unit.end)
