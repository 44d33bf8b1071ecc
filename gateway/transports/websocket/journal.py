"""Events already sent, numbered and kept so that a client can resume without missing or repeating any."""

import hmac
import secrets
import time

import msgspec

from duplex.errors import CallError

KEEP_S = 60
MAX_BYTES = 8 << 20


class Journal(msgspec.Struct):
    last_seq: int = 0
    ever_acknowledged: bool = False
    _entries: list[tuple[float, str]] = []  # The last ones, each with its time since 1970.
    _bytes: int = 0
    _tokens: list[str] = []
    _renewed_at: int = 0

    def keep(self, text: str) -> None:
        """`text` must carry `last_seq + 1`."""
        self.last_seq += 1
        self._entries.append((now := time.time(), text))
        self._bytes += len(text)
        while self._entries and (self._bytes > MAX_BYTES or self._entries[0][0] < now - KEEP_S):
            self._drop_oldest()

    def acknowledge(self, seq: int) -> None:
        if seq > self.last_seq:
            raise CallError("invalid_event_ack", f"no event has the number {seq} yet", "server_event_seq")
        self.ever_acknowledged = True
        if seq > self._renewed_at:  # That event came after the new token, so the client has both.
            del self._tokens[:-1]
        while len(self._entries) > self.last_seq - seq:
            self._drop_oldest()

    def since(self, seq: int) -> list[str] | None:
        """The events after that one, or `None` if some are gone."""
        first = len(self._entries) - (self.last_seq - seq)
        return [text for _, text in self._entries[first:]] if first >= 0 else None

    def new_token(self, replacing: str | None = None) -> str:
        """The old one holds until a later event is acknowledged, in case the new one never arrives."""
        self._renewed_at = self.last_seq
        self._tokens = [*filter(None, [replacing]), secrets.token_urlsafe(24)]
        return self._tokens[-1]

    def honours(self, token: str) -> bool:
        return any(hmac.compare_digest(token.encode(), ours.encode()) for ours in self._tokens)

    def _drop_oldest(self) -> None:
        self._bytes -= len(self._entries.pop(0)[1])
