"""Lays a recording out as it was heard: both voices, captions and frames on one clock."""

from bisect import insort
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from duplex.timeline import RATE
from duplex_codecs.pcm import AudioFormat
from duplex_codecs.resample import Resampler
from duplex_codecs.stream import AudioEncoder
from gateway.recording.reader import read_recording
from gateway.recording.records import Control, Event, InputAudio, InputFrame, OutputSpeech

AUDIO_RATE = 24_000
# A shorter hold-up is the network's doing, not a pause of the microphone.
PAUSE_S = 0.5
CAPTION_CHARACTERS = 300


class Caption(NamedTuple):
    start_s: float
    end_s: float
    text: str


@dataclass
class Voice:
    pcm: bytearray = field(default_factory=bytearray)
    captions: list[Caption] = field(default_factory=list)

    @property
    def end_s(self) -> float:
        return len(self.pcm) / 2 / AUDIO_RATE

    def wait_until(self, time_s: float) -> None:
        self.pcm += bytes(2 * max(0, round((time_s - self.end_s) * AUDIO_RATE)))

    def cut(self, time_s: float) -> None:
        del self.pcm[2 * round(time_s * AUDIO_RATE) :]
        self.captions = [c._replace(end_s=min(c.end_s, time_s)) for c in self.captions if c.start_s < time_s]


class Timeline:
    def __init__(self, path: Path) -> None:
        self.user, self.model = Voice(), Voice()
        self.frame_times_s: list[float] = []
        self._microphone = Resampler(RATE, AUDIO_RATE)
        self._loudspeaker = AudioEncoder(AudioFormat("pcm16", AUDIO_RATE))
        self._position = 0
        self._speech_starts: dict[str, float] = {}
        self._reply, self._reply_text = "", ""
        ahead_s = 0.0  # How far a client that sent faster than real time is ahead of the wall clock.
        for wall_s, record in read_recording(path):
            now = wall_s + ahead_s
            match record:
                case InputAudio(pcm):
                    self._hear(pcm, now)
                    ahead_s = max(ahead_s, self.user.end_s - wall_s)
                case InputFrame(at):
                    self.frame_times_s.append(self._time_of(at) if self._position else min(now, at / RATE))
                case OutputSpeech():
                    self._say(record, now)
                case Event("silenced"):
                    self.model.cut(now)
                case Event("speech_started", {"item": item, "at": at}):
                    self._speech_starts[item] = self._time_of(at)
                case Event("transcript", {"start": start, "end": end, "text": text}):
                    insort(self.user.captions, Caption(self._time_of(start), self._time_of(end), text))
                case Event("transcript", {"item": item, "text": text}):
                    self.user.captions.append(Caption(self._speech_starts.pop(item, now), now, text))
                case Control("item", {"text": text, "role": role}) if text and role != "tool":
                    self.user.captions.append(Caption(now, now + 1, text[:CAPTION_CHARACTERS]))

    @property
    def duration_s(self) -> float:
        ends = [caption.end_s for voice in (self.user, self.model) for caption in voice.captions]
        return max(self.user.end_s, self.model.end_s, *ends, 1.0)

    def _time_of(self, sample: int) -> float:
        return self.user.end_s + (sample - self._position) / RATE

    def _hear(self, pcm: bytes, now: float) -> None:
        if (start_s := now - len(pcm) / 2 / RATE) > self.user.end_s + PAUSE_S:
            self.user.wait_until(start_s)
        self.user.pcm += self._microphone.feed(pcm)
        self._position += len(pcm) // 2

    def _say(self, said: OutputSpeech, now: float) -> None:
        model = self.model
        if said.reply != self._reply or now > model.end_s + PAUSE_S / 2:
            model.wait_until(now)
        start_s = model.end_s
        model.pcm += self._loudspeaker.feed(said.pcm, said.rate)
        self._reply_text = (self._reply_text * (said.reply == self._reply) + said.text)[-CAPTION_CHARACTERS:]
        self._reply = said.reply
        model.captions.append(Caption(start_s, model.end_s, self._reply_text))
