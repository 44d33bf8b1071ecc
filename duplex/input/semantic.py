"""`semantic_vad`: how long a silence must last to end the turn, going by how the speech sounds and reads."""

from dataclasses import dataclass

from duplex.config import Eagerness
from duplex.input.turn_signals import ending
from duplex.timeline import RATE

LONGEST_WAIT_MS: dict[Eagerness, int] = {"low": 4000, "medium": 2000, "high": 1000}
SHORTEST_WAIT_MS: dict[Eagerness, int] = {"low": 600, "medium": 280, "high": 160}
# When the audio and the transcript disagree, or one is missing, the wait is this share of the longest.
SOME_DOUBT, MUCH_DOUBT = 0.3, 0.6
SOUNDS_FINISHED = 0.5
BRIEF = RATE * 7 // 10


@dataclass
class Pause:
    """The evidence so far on a pause that begins at the sample `end`."""

    end: int
    awaits_transcript: bool
    spoken: int = RATE  # The samples of the turn so far.
    awaits_model: bool = True
    transcript: str = ""
    language: str | None = None
    probability: float | None = None

    def wait_ms(self, eagerness: Eagerness) -> float:
        longest, kind = LONGEST_WAIT_MS[eagerness], ending(self.transcript, self.language)
        if self.awaits_transcript or self.awaits_model or kind == "open":
            return longest
        if self.probability is not None and self.probability >= SOUNDS_FINISHED:
            # A comma often follows a first word or two, and a gap each group of dictated signs.
            least = MUCH_DOUBT if kind == "dictated" else SOME_DOUBT if self.spoken < BRIEF else 0
            return max(SHORTEST_WAIT_MS[eagerness], least * longest)
        if kind == "question":
            return SOME_DOUBT * longest
        return MUCH_DOUBT * longest if self.probability is None else longest
