"""Events already sent, numbered and kept so that a client can resume without missing or repeating any."""

import hmac
import secrets
import time
from collections import deque
from typing import Any, ClassVar

import msgspec

from duplex.errors import Refusal
from gateway.dialects.kept import Kept

KEEP_S = 60
MOVED_S = 10
MAX_BYTES = 8 << 20


class Journal(Kept):
    kept: ClassVar[dict[str, Any]] = {
        "last_seq": int,
        "ever_acknowledged": bool,
        "_tokens": list[str],
        "_renewed_at": int,
    }

    def __init__(self) -> None:
        self.last_seq = 0
        self.ever_acknowledged = False
        self._entries: deque[tuple[int, float, str]] = deque()
        self._bytes = 0
        self._tokens: list[str] = []
        self._renewed_at = 0

    def save(self) -> dict[str, Any]:
        """A client that is further behind than this will have to start again."""
        since = time.monotonic() - MOVED_S
        return super().save() | {"events": [text for _, at, text in self._entries if at >= since]}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        events = msgspec.convert(saved.get("events", []), list[str])
        self.last_seq -= len(events)
        for text in events:
            self.keep(text, time.monotonic())

    def keep(self, text: str, now: float) -> None:
        """`text` must carry `last_seq + 1`."""
        self.last_seq += 1
        self._entries.append((self.last_seq, now, text))
        self._bytes += len(text)
        while self._entries and (self._bytes > MAX_BYTES or self._entries[0][1] < now - KEEP_S):
            self._drop_oldest()

    def acknowledge(self, seq: int) -> None:
        if seq > self.last_seq:
            raise Refusal("invalid_event_ack", f"no event has the number {seq} yet", "server_event_seq")
        self.ever_acknowledged = True
        if seq > self._renewed_at:  # That event came after the new token, so the client has both.
            del self._tokens[:-1]
        while self._entries and self._entries[0][0] <= seq:
            self._drop_oldest()

    def since(self, seq: int) -> list[str] | None:
        """The events after that one, or `None` if some are gone."""
        missed = [text for number, _, text in self._entries if number > seq]
        return missed if len(missed) == self.last_seq - seq else None

    def new_token(self, replacing: str | None = None) -> str:
        """The old one holds until a later event is acknowledged, in case the new one never arrives."""
        self._renewed_at = self.last_seq
        self._tokens = [*filter(None, [replacing]), secrets.token_urlsafe(24)]
        return self._tokens[-1]

    def honours(self, token: str) -> bool:
        return any(hmac.compare_digest(token.encode(), ours.encode()) for ours in self._tokens)

    def _drop_oldest(self) -> None:
        self._bytes -= len(self._entries.popleft()[2])
