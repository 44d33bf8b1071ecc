"""The user's turns on their way to the companion, each kept until it has a transcript or has failed."""

from dataclasses import dataclass, field

from msgspec import Struct

from duplex.companion.link import CompanionLink
from duplex.context import Context
from duplex.contract import Cue, Transcript
from duplex.conversation import Conversation
from duplex.effects import Transcribed
from duplex.timeline import RATE

# Past either bound, the oldest turn that is waiting fails.
MAX_TURNS, MAX_BYTES = 64, 2 * 240 * RATE
# A turn waits this long for a companion that is not there.
REJOIN_S = 20
# A turn that has been with two companions when they were lost may be what crashes them.
MAX_TRIES = 2


class _Turn(Struct):
    cue: Cue
    pcm: bytes
    ended_at: float
    tries: int = 0


@dataclass(eq=False)
class Captions:
    _audio: bytearray = field(default_factory=bytearray)
    _end: int = 0  # Of that audio.
    _turns: list[_Turn] = field(default_factory=list)
    _sent_at: float | None = None  # The companion has one turn at a time: the first.

    def attach(self, call: Context, conversation: Conversation, link: CompanionLink) -> None:
        self._call, self._conversation, self._link = call, conversation, link

    @property
    def is_on(self) -> bool:
        return "transcription" in self._call.companion

    @property
    def are_coming(self) -> bool:
        return bool(self._turns) and not self._link.is_unavailable

    @property
    def awaited_items(self) -> set[str]:
        return {turn.cue.item_id for turn in self._turns}

    @property
    def hung(self) -> bool:
        call = self._call
        return self._sent_at is not None and call.now - self._sent_at > 4 * call.limits.worker_timeout_s

    def hear(self, pcm: bytes, end: int) -> None:
        if self.is_on:
            self._audio += pcm
            self._end = end

    def forget_audio(self, before: int) -> None:
        del self._audio[: max(0, len(self._audio) - 2 * (self._end - before))]

    def add(self, cue: Cue) -> None:
        first = self._end - len(self._audio) // 2
        edges = [2 * max(0, at - first) for at in (cue.start, *sum(cue.skipped, ()), cue.end)]
        pcm = b"".join(self._audio[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        self._turns.append(_Turn(cue, pcm, self._call.now))
        while len(self._turns) > 2 and (
            len(self._turns) > MAX_TURNS or sum(len(turn.pcm) for turn in self._turns) > MAX_BYTES
        ):
            self._finish(self._turns[self._sent_at is not None], "", "the companion is too far behind")

    def send_due(self) -> None:
        if self._turns and self._sent_at is None and self._link.is_up:
            turn, self._sent_at = self._turns[0], self._call.now
            self._link.send_turn(turn.cue.item_id, turn.pcm)

    def transcribed(self, transcript: Transcript) -> None:
        if self._turns and self._turns[0].cue.item_id == transcript.item_id:
            self._sent_at = None
            self._finish(self._turns[0], transcript.text, transcript.failure)

    def link_closed(self, has_failed: bool) -> None:
        if self._sent_at is not None:
            self._sent_at = None
            first = self._turns[0]
            first.tries += has_failed
            if first.tries == MAX_TRIES:
                self._finish(first, "", "the companion was lost twice while it had this turn")

    def check_deadlines(self) -> None:
        while self._turns and not self._link.is_up and self._call.now > self._turns[0].ended_at + REJOIN_S:
            self._finish(self._turns[0], "", "the companion is not available")

    def give_up(self, why: str) -> None:
        self._sent_at = None
        while self._turns:
            self._finish(self._turns[0], "", why)

    def _finish(self, turn: _Turn, text: str, failure: str) -> None:
        self._turns.remove(turn)
        cue = turn.cue
        if (item := self._conversation.get(cue.item_id)) and not item.turn.text:
            self._conversation.update(cue.item_id, text=text)
            self._call.emit(Transcribed(cue.item_id, text, cue.end - cue.start, cue.start, failure))
