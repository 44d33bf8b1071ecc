"""What a duplex model has not been told. It reads text only when it is opened, so news means reopening it."""

from dataclasses import dataclass, field

from duplex.abilities import history_room
from duplex.context import Context
from duplex.contract import Turn
from duplex.effects import Notice

# The least time between reopenings: for notes, and for turns that leave a sliding window.
NOTE_GAP_S, REFRESH_GAP_S = 10, 60
# A window that is full drops its oldest quarter.
WINDOW_SHARE = 0.75
# If the user's side is never quiet for this long, any moment at which the model is silent will do.
PATIENCE_S = 60
_COST = "It then goes on from the transcript, without its memory of earlier audio and images."


@dataclass(eq=False)
class News:
    _since: float | None = None
    _opened_at: float = 0.0
    _told_at: float = -NOTE_GAP_S  # The last opening that brought news.
    _untold_tokens: int | None = None  # Heard since the first turn that the opening did not have.
    _untranscribed: set[str] = field(default_factory=set)  # Turns that the opening had without their text.
    _has_refreshed: bool = False

    def attach(self, call: Context) -> None:
        self._call = call

    @property
    def is_due(self) -> bool:
        return self._since is not None and self._call.now >= self._told_at + NOTE_GAP_S

    @property
    def is_overdue(self) -> bool:
        return self._since is not None and self._call.now >= self._since + PATIENCE_S

    def add(self, what: str, aim: str = "learn of") -> None:
        if self._since is None:
            self._since = self._call.now
            message = f"The model is reopened at the next quiet moment, to {aim} {what}. {_COST}"
            self._call.emit(Notice("model_reopening", message))

    def opened(self, history: tuple[Turn, ...]) -> None:
        if self._since is not None:
            self._told_at = self._call.now
        self._since, self._opened_at, self._untold_tokens = None, self._call.now, None
        self._untranscribed = {turn.id for turn in history if turn.role == "user" and not turn.text}

    def text_added(self, item_id: str = "") -> None:
        """A turn has got its transcript, or the summary has changed."""
        if history_room(self._call.capabilities):
            self._untold_tokens = self._untold_tokens or 0
            if item_id in self._untranscribed:
                self.add("a turn whose transcript came late")

    def heard(self, tokens: int) -> None:
        call = self._call
        if self._untold_tokens is None or not (
            call.capabilities.sliding_window and call.capabilities.context_tokens
        ):
            return
        self._untold_tokens += tokens
        is_forgotten = self._untold_tokens > WINDOW_SHARE * call.capabilities.context_tokens
        if is_forgotten and self._since is None and call.now >= self._opened_at + REFRESH_GAP_S:
            if not self._has_refreshed:  # This comes again and again, so the client is told only once.
                self.add("the turns that have left its sliding window, now and whenever more have")
            self._since, self._has_refreshed = call.now, True
