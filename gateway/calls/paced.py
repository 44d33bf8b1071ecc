"""Holds speech back for a client that wants it only a short time ahead of playback.

On a slow link, whatever has been sent stands between the client and the news of an interrupt.
"""

from collections import deque

from msgspec.structs import replace

from duplex import effects as fx

PIECE_S = 0.2
# These keep their place behind a reply's speech. Any other update overtakes it.
_IN_ORDER = (
    fx.Speech,
    fx.ReplyStarted,
    fx.MessageStarted,
    fx.ToolCallStarted,
    fx.ToolArguments,
    fx.ToolCallEnded,
    fx.Attached,
    fx.ReplyEnded,
    fx.PlayedOut,
)


class PacedSpeech:
    def __init__(self) -> None:
        self.held: deque[fx.ClientUpdate] = deque()
        self.held_bytes = 0
        self._ahead_s: float | None = None
        self._played_at = 0.0  # When the client will have played all that has been sent.
        self._sent: tuple[str, float] = "", 0  # The newest reply, and the seconds of it that have been sent.

    @property
    def due_at(self) -> float:
        return self._played_at - self._ahead_s if self._ahead_s else 0

    def add(self, update: fx.ClientUpdate, now: float) -> list[fx.ClientUpdate]:
        """Returns what may be sent now."""
        match update:
            case fx.Updated():
                self._ahead_s = update.config.max_ahead_ms and update.config.max_ahead_ms / 1000
            case fx.PlaybackNoted(truncated=False) if update.reply.id == self._sent[0]:
                self._played_at = now + max(0, self._sent[1] - update.ms / 1000)
            case fx.Silenced() | fx.PlaybackNoted(truncated=True):
                self._drop_speech(update.reply.id if isinstance(update, fx.PlaybackNoted) else None)
            case fx.Ended():
                self._ahead_s = None
        if not (self._ahead_s or self.held):
            return [update]
        if not isinstance(update, _IN_ORDER):
            return [*self.release(now), update]
        self.held.extend(update.in_pieces(PIECE_S) if isinstance(update, fx.Speech) else [update])
        self.held_bytes += _size(update)
        return self.release(now)

    def release(self, now: float) -> list[fx.ClientUpdate]:
        due = []
        while self.held and (now >= self.due_at or not isinstance(self.held[0], fx.Speech)):
            due.append(update := self.held.popleft())
            self.held_bytes -= _size(update)
            if isinstance(update, fx.Speech):
                length_s = len(update.pcm) / 2 / update.rate
                self._played_at = max(now, self._played_at) + length_s
                self._sent = (
                    update.reply.id,
                    length_s + (self._sent[1] if self._sent[0] == update.reply.id else 0),
                )
        return due

    def _drop_speech(self, reply_id: str | None) -> None:
        cut = {
            each.reply.id
            for each in self.held
            if isinstance(each, fx.Speech)
            and not each.reply.is_background
            and reply_id in (None, each.reply.id)
        }
        kept = (each for each in self.held if not (isinstance(each, fx.Speech) and each.reply.id in cut))
        self.held = deque(
            _cancelled(each) if isinstance(each, fx.ReplyEnded) and each.reply.id in cut else each
            for each in kept
        )
        self.held_bytes, self._played_at = sum(map(_size, self.held)), 0


def _cancelled(ended: fx.ReplyEnded) -> fx.ReplyEnded:
    return replace(ended, status="cancelled", reason=ended.reason or "client_cancelled")


def _size(update: fx.ClientUpdate) -> int:
    return len(update.pcm) if isinstance(update, fx.Speech) else 0
