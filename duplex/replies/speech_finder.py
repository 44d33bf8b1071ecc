"""Finds replies, by loudness, in the audio of a model that never stops sending and marks no start or end."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex.contract import Output
from duplex.input.loudness import NoiseFloor, loudness

PIECE_S = 0.08
# A reply starts and ends at these multiples of the model's noise floor, and never below these PCM16 levels.
START_ABOVE_FLOOR, FAINTEST_START = 3, 150
END_ABOVE_FLOOR, FAINTEST_END = 1.8, 100
# The floor is the faintest piece of the last seconds. A codec starts with zeros, which do not count.
FLOOR_PIECES, WARM_UP_S, LOUDEST_FLOOR = 50, 0.2, 300
# A reply takes this much of the audio before it, because a first syllable may begin softly.
LEAD_S = 0.08
# A shorter silence is a breath.
END_S = 0.8
# A model that was talked over goes on to its answer after a pause as short as this.
SHORT_PAUSE_S = 0.16
# Text comes a little before its audio. Text that gets none in this time was never spoken.
UNSPOKEN_S = 2


@dataclass(eq=False)
class SpeechFinder:
    _is_speaking: bool = False
    _is_muted: bool = False
    _heard_s: float = 0.0
    _silent_s: float = 0.0
    _quiet_s: float = 0.0  # As `_silent_s`, but text does not end it.
    _floor: NoiseFloor = field(default_factory=lambda: NoiseFloor(FLOOR_PIECES))
    _lead: bytes = b""
    _words: str = ""

    def mute(self) -> None:
        """The model cannot be stopped without losing its context, so the rest of this reply is dropped."""
        self._is_muted, self._words = self._is_speaking, ""

    def feed(self, output: Output, is_answer_due: bool = False) -> Iterator[Output]:
        """What of `output` belongs to a reply. The last piece of each has `end_of_turn`."""
        if output.text:
            self._words, self._silent_s = self._words + output.text, 0.0
        size = 2 * round(PIECE_S * output.rate)
        for at in range(0, len(output.pcm), size):
            if self._is_muted and is_answer_due and self._quiet_s >= SHORT_PAUSE_S - 0.001:
                self._is_muted = self._is_speaking = False
            yield from self._hear(output, output.pcm[at : at + size])
        if output.tool_calls or output.attachments:
            is_alone = self._is_muted or not self._is_speaking
            yield replace(output, pcm=b"", text="", end_of_turn=is_alone)

    def _hear(self, output: Output, pcm: bytes) -> Iterator[Output]:
        level, floor, seconds = (
            loudness(pcm),
            min(LOUDEST_FLOOR, self._floor.level),
            len(pcm) / 2 / output.rate,
        )
        if self._heard_s >= WARM_UP_S:
            self._floor.add(level)
        self._heard_s += seconds
        if self._is_speaking:
            is_loud = level > max(FAINTEST_END, END_ABOVE_FLOOR * floor)
        else:
            is_loud = level > max(FAINTEST_START, START_ABOVE_FLOOR * floor)
        self._silent_s = 0.0 if is_loud else self._silent_s + seconds
        self._quiet_s = 0.0 if is_loud else self._quiet_s + seconds
        if not (self._is_speaking or is_loud):
            self._lead = (self._lead + pcm)[-2 * round(LEAD_S * output.rate) :]
            self._words = self._words if self._silent_s < UNSPOKEN_S else ""
            return
        self._is_speaking = self._silent_s < END_S - 0.001
        if not self._is_muted:
            ends = not self._is_speaking
            yield Output(
                output.epoch,
                self._lead + pcm,
                output.rate,
                self._words,
                ends,
                output.unit,
                metadata=output.metadata,
            )
        self._lead, self._words, self._is_muted = b"", "", self._is_muted and self._is_speaking
