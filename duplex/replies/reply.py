"""One reply: what was said, and how much of it has been played."""

import math
from collections import deque
from typing import NamedTuple

from duplex.effects import ReplyRef
from duplex.replies.tool_calls import ToolCalls

# A duplex reply may last for hours. Its oldest phrases are merged, and only the end of their text is kept.
MAX_PHRASES = 256
MAX_TEXT = 65_536
# In characters a second. A phrase that seems faster than anyone speaks has not got all of its audio yet.
FASTEST_SPEECH, USUAL_SPEECH = 40, 15


class _Phrase(NamedTuple):
    start_s: float
    end_s: float
    text: str


class Reply:
    """Playback is assumed gapless from the moment audio is sent, until the client reports otherwise."""

    def __init__(self, ref: ReplyRef, tool_calls: ToolCalls, now: float) -> None:
        self.ref = ref
        self.tool_calls = tool_calls
        self.has_message = False
        self.usage: dict[str, int] = {}  # In tokens.
        self.sent_s = 0.0
        self.ends_at = -math.inf
        self.progressed_at = now
        self._phrases: deque[_Phrase] = deque()
        self._unspoken = ""
        self._cut_s: float | None = None

    def add(self, text: str, duration_s: float, starts_at: float) -> None:
        # Text may run ahead of its audio, so it waits for the next audio.
        self._unspoken = (self._unspoken + text)[-MAX_TEXT:]
        if not duration_s:
            return
        if self._unspoken or not self._phrases:
            self._phrases.append(_Phrase(self.sent_s, self.sent_s + duration_s, self._unspoken))
        else:
            self._phrases[-1] = self._phrases[-1]._replace(end_s=self.sent_s + duration_s)
        if len(self._phrases) > MAX_PHRASES:
            first, second = self._phrases.popleft(), self._phrases.popleft()
            self._phrases.appendleft(
                _Phrase(first.start_s, second.end_s, (first.text + second.text)[-MAX_TEXT:])
            )
        self._unspoken = ""
        self.sent_s += duration_s
        self.ends_at = starts_at + duration_s

    def break_off(self) -> None:
        """The rest of the audio will never come."""
        if self._phrases:
            start_s, end_s, text = self._phrases[-1]
            if len(text) > FASTEST_SPEECH * (end_s - start_s):
                self._phrases[-1] = _Phrase(start_s, start_s + len(text) / USUAL_SPEECH, text)

    def played_s(self, now: float) -> float:
        return max(0.0, self.sent_s - max(0.0, self.ends_at - now))

    @property
    def is_cut(self) -> bool:
        return self._cut_s is not None

    def report(self, played_s: float, now: float) -> None:
        if not self.is_cut:
            self.ends_at = now + self.sent_s - min(played_s, self.sent_s)

    def cut(self, played_s: float) -> None:
        """Nothing after `played_s` was heard. A later, exact report may move the cut either way."""
        self._cut_s = played_s
        self.ends_at = -math.inf

    @property
    def text(self) -> str:
        if self._cut_s is None or not self.ref.speaks:
            return "".join(phrase.text for phrase in self._phrases) + self._unspoken
        return "".join(_heard(phrase, self._cut_s) for phrase in self._phrases).rstrip()


def _heard(phrase: _Phrase, played_s: float) -> str:
    if played_s >= phrase.end_s - 0.001:
        return phrase.text
    share = max(0.0, played_s - phrase.start_s) / (phrase.end_s - phrase.start_s)
    heard = phrase.text[: int(share * len(phrase.text))]
    # Back to a whole word, in scripts that have spaces.
    return heard[: max(0, phrase.text.rfind(" ", 0, len(heard) + 1))] if " " in phrase.text else heard
