"""Lays a recording out as it was heard: both voices, captions and frames on the call's own clock.

That clock follows the microphone. It runs ahead of the wall clock when a client sends faster than real time.
"""

import os
from bisect import insort
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from duplex.input.pace import Pace
from duplex.timeline import RATE
from gateway.recording.reader import read_recording
from gateway.recording.records import Control, Event, InputAudio, InputFrame, OutputSpeech, Record
from gateway.recording.voice import Caption, Voice

# A shorter hold-up is the network's doing, not a pause of the microphone.
PAUSE_S = 0.5


@contextmanager
def read_call(path: str | os.PathLike[str]) -> Iterator["RecordedCall"]:
    """A recording's audio, text and frames, all timed in seconds from the start of the call."""
    with closing(Voice()) as user, closing(Voice()) as model:
        yield RecordedCall(Path(path), user, model)


class RecordedCall:
    def __init__(self, path: Path, user: Voice, model: Voice) -> None:
        self.user, self.model = user, model
        self.details: dict[str, Any] = {}
        self._path = path
        self._frame_times_s: list[float] = []
        self._position = 0
        self._speech_starts: dict[str, float] = {}
        self._reply, self._reply_start_s = "", 0.0
        self._pace = Pace()
        # How far the microphone is ahead of the wall clock, and how far it was when it last kept real time.
        self._ahead_s = self._steady_ahead_s = 0.0
        for wall_s, record in read_recording(path):
            self._add(record, wall_s)

    @property
    def duration_s(self) -> float:
        return max(self.user.end_s, self.model.end_s)

    def frames(self) -> Iterator[tuple[float, bytes]]:
        """Each camera frame's time, and its image as the client sent it."""
        images = (record.image for _, record in read_recording(self._path) if isinstance(record, InputFrame))
        return zip(self._frame_times_s, images, strict=False)

    def _add(self, record: Record, wall_s: float) -> None:
        now = wall_s + self._ahead_s
        match record:
            case InputAudio(pcm):
                self._hear(pcm, wall_s)
            case InputFrame(at):
                self._frame_times_s.append(self._time_of(at) if self._position else min(now, at / RATE))
            case OutputSpeech(at=None):
                self._say(record, now)
            case OutputSpeech(at=int(at)):
                self._say(record, min(now, max(wall_s + self._steady_ahead_s, self._time_of(at))))
            case Event("opened", details):
                self.details = details
            case Event("silenced"):
                self.model.cut(now)
            case Control("played", {"truncate": True, "item": item, "ms": ms}) if (
                item == f"item_{self._reply}"
            ):
                self.model.cut(self._reply_start_s + ms / 1000)
            # A client that ran ahead was not listening, and one whose call has moved plays on.
            case Event("ended", {"reason": reason}) if reason != "moved":
                if self._ahead_s - self._steady_ahead_s < PAUSE_S:
                    self.model.cut(now)
            case Event("speech_started", {"item": item, "at": at}):
                self._speech_starts[item] = self._time_of(at)
            case Event("transcript", {"start": start, "end": end, "text": text}):
                insort(self.user.captions, Caption(self._time_of(start), self._time_of(end), text))
            case Event("transcript", {"item": item, "text": text}):
                self.user.captions.append(Caption(self._speech_starts.pop(item, now), now, text))
            case Control("item", {"text": text, "role": "user"}) if text:
                self.user.captions.append(Caption(now, now, text))

    def _time_of(self, sample: int) -> float:
        return self.user.end_s + (sample - self._position) / RATE

    def _hear(self, pcm: bytes, wall_s: float) -> None:
        if (start_s := wall_s + self._ahead_s - len(pcm) / 2 / RATE) > self.user.end_s + PAUSE_S:
            self.user.wait_until(start_s)
        self.user.play(pcm, RATE)
        self._position += len(pcm) // 2
        self._ahead_s = max(self._ahead_s, self.user.end_s - wall_s)
        self._pace.add(wall_s, self._position / RATE)
        if self._pace.is_live(wall_s):
            self._steady_ahead_s = self._ahead_s

    def _say(self, said: OutputSpeech, now: float) -> None:
        model, continues, earlier_end_s = self.model, said.reply == self._reply, self.model.end_s
        if not continues or now > model.end_s + PAUSE_S / 2:
            model.wait_until(now)
        start_s, self._reply = model.end_s, said.reply
        # A client counts what it has played without the gaps.
        self._reply_start_s = self._reply_start_s + start_s - earlier_end_s if continues else start_s
        model.play(said.pcm, said.rate)
        if said.text or not (continues and model.captions):
            model.captions.append(Caption(start_s, model.end_s, said.text, continues))
        else:
            model.captions[-1] = model.captions[-1]._replace(end_s=model.end_s)
