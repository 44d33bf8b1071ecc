"""One reply: what was said, and how much of it has been sent and played."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from duplex.effects import ReplyRef

# A duplex reply may last for hours. Its oldest phrases are merged, and only the end of their text is kept.
MAX_PHRASES = 256
MAX_TEXT = 65_536
# In characters a second. A phrase that seems faster than anyone speaks has not got all of its audio yet.
FASTEST_SPEECH, USUAL_SPEECH = 40, 15


class _Phrase(NamedTuple):
    start_s: float
    end_s: float
    text: str


@dataclass(eq=False)
class Reply:
    """Playback is assumed gapless from the moment audio is sent, until the client reports otherwise."""

    ref: ReplyRef
    progressed_at: float
    usage: dict[str, int]  # In tokens.
    is_being_written: bool = True
    has_message: bool = False
    has_content: bool = False
    is_truncated: bool = False
    tool_count: int = 0
    tool_characters: int = 0
    written_s: float = 0.0
    queued_s: float = 0.0  # Handed on, and not yet taken by the transport.
    sent_s: float = 0.0
    ends_at: float = -math.inf  # When all that has been sent will have been played.
    _phrases: list[_Phrase] = field(default_factory=list)
    _unspoken: str = ""
    _cut_s: float | None = None

    def write(self, text: str, duration_s: float) -> str:
        """Returns the text that goes with this audio."""
        # Text may run ahead of its audio, so it waits for the next audio.
        self._unspoken = (self._unspoken + text)[-MAX_TEXT:]
        if not duration_s:
            return ""
        start_s, self.written_s = self.written_s, self.written_s + duration_s
        if self._unspoken or not self._phrases:
            self._phrases.append(_Phrase(start_s, self.written_s, self._unspoken))
        else:
            self._phrases[-1] = self._phrases[-1]._replace(end_s=self.written_s)
        if len(self._phrases) > MAX_PHRASES:
            first, second = self._phrases[:2]
            self._phrases[:2] = [_Phrase(first.start_s, second.end_s, (first.text + second.text)[-MAX_TEXT:])]
        words, self._unspoken = self._unspoken, ""
        return words

    @property
    def unspoken(self) -> str:
        return self._unspoken

    def send(self, duration_s: float, starts_at: float) -> None:
        self.queued_s = max(0.0, self.queued_s - duration_s)
        self.sent_s += duration_s
        self.ends_at = starts_at + duration_s

    def is_playing(self, now: float) -> bool:
        return self.ends_at > now or (self.written_s - self.sent_s > 1e-6 and self._cut_s is None)

    def played_s(self, now: float) -> float:
        if self._cut_s is not None:
            return self._cut_s
        return max(0.0, self.sent_s - max(0.0, self.ends_at - now))

    @property
    def is_cut(self) -> bool:
        return self._cut_s is not None

    def report(self, played_s: float, now: float) -> None:
        if not self.is_cut:
            self.ends_at = now + self.sent_s - min(played_s, self.sent_s)

    def cut(self, played_s: float) -> None:
        """Nothing after `played_s` was heard. A later, exact report may move the cut either way."""
        if self.is_being_written and self._phrases:  # The rest of the last phrase's audio will never come.
            start_s, end_s, text = self._phrases[-1]
            if len(text) > FASTEST_SPEECH * (end_s - start_s):
                self._phrases[-1] = _Phrase(start_s, start_s + len(text) / USUAL_SPEECH, text)
        self._cut_s = min(played_s, self.sent_s + self.queued_s)
        self.ends_at, self.queued_s = -math.inf, 0.0

    @property
    def text(self) -> str:
        return self.heard(self._cut_s)

    def heard(self, played_s: float | None) -> str:
        if played_s is None or not self.ref.speaks:
            return "".join(phrase.text for phrase in self._phrases) + self._unspoken
        return "".join(_heard(phrase, played_s) for phrase in self._phrases).rstrip()


def _heard(phrase: _Phrase, played_s: float) -> str:
    if played_s >= phrase.end_s - 0.001:
        return phrase.text
    share = max(0.0, played_s - phrase.start_s) / (phrase.end_s - phrase.start_s)
    heard = phrase.text[: int(share * len(phrase.text))]
    # Back to a whole word, in scripts that have spaces.
    return heard[: max(0, phrase.text.rfind(" ", 0, len(heard) + 1))] if " " in phrase.text else heard
