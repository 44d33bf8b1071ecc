"""The committed turns that a turn-based model has yet to transcribe or answer."""

from duplex.contract import Cue

MAX_TURNS = 8


class Unanswered:
    def __init__(self) -> None:
        self.transcript_due: str | None = None
        self._cues: dict[str, Cue] = {}

    @property
    def starts(self) -> list[int]:
        return [cue.start for cue in self._cues.values()]

    def add(self, cue: Cue, transcribes: bool) -> None:
        self._cues = dict([*self._cues.items(), (cue.item_id, cue)][-MAX_TURNS:])
        self.transcript_due = cue.item_id if transcribes else None

    def transcribed(self, item_id: str) -> int:
        """Returns the turn's length in samples, or 0 if that is forgotten."""
        if item_id == self.transcript_due:
            self.transcript_due = None
        cue = self._cues.get(item_id)
        return cue.end - cue.start if cue else 0

    def answered(self) -> None:
        """A turn that was committed during the reply stays until it has been heard."""
        self._cues = {item_id: cue for item_id, cue in self._cues.items() if item_id == self.transcript_due}
