"""Updates that a transport has yet to send."""

import asyncio
import time
from collections import deque
from contextlib import suppress

from duplex.effects import (
    Attached,
    ClientUpdate,
    ItemAdded,
    ItemRetrieved,
    Silenced,
    Speech,
    ToolArguments,
    UnitReport,
)
from gateway.calls.paced import PacedSpeech

# About three minutes of speech. Past half of it the client is no longer read; past all, its call ends.
MAX_BYTES = 8 << 20
# Held back at the client's wish: about ten minutes of speech.
MAX_PACED_BYTES, MAX_PACED = 32 << 20, 50_000


class Outbox:
    def __init__(self) -> None:
        self._paced = PacedSpeech()
        self._updates: deque[tuple[ClientUpdate, int]] = deque()
        self._bytes = 0
        self._filled = asyncio.Event()

    @property
    def crowded(self) -> bool:
        return self._bytes > MAX_BYTES // 2

    @property
    def overflowed(self) -> bool:
        return (
            self._bytes > MAX_BYTES
            or self._paced.held_bytes > MAX_PACED_BYTES
            or len(self._paced.held) > MAX_PACED
        )

    def put(self, update: ClientUpdate) -> None:
        for due in self._paced.add(update, time.monotonic()):
            self._append(due)
        self._filled.set()

    def _append(self, update: ClientUpdate) -> None:
        if isinstance(update, Silenced):
            self._updates = deque(entry for entry in self._updates if not _is_heard(entry[0]))
            self._bytes = sum(size for _, size in self._updates)
        size = _size(update)
        self._updates.append((update, size))
        self._bytes += size

    async def get(self) -> ClientUpdate:
        while not self._updates:
            self._filled.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    self._paced.due_at - time.monotonic() if self._paced.held else None
                ):
                    await self._filled.wait()
            for due in self._paced.release(time.monotonic()):
                self._append(due)
        update, size = self._updates.popleft()
        self._bytes -= size
        return update

    def clear(self) -> None:
        self._paced = PacedSpeech()
        self._updates.clear()
        self._bytes = 0


def _is_heard(update: ClientUpdate) -> bool:
    return isinstance(update, Speech) and not update.reply.is_background


def _size(update: ClientUpdate) -> int:
    match update:
        case Speech():
            return 256 + len(update.pcm)
        case ToolArguments():
            return 256 + len(update.text)
        case ItemAdded() | ItemRetrieved():
            return 256 + len(update.turn.text)
        case UnitReport():
            return 256 + len(update.base or b"") + len(update.composite or b"")
        case Attached():
            return 256 + sum(
                map(len, [update.attachments.get("image", b""), *update.attachments.get("video", ())])
            )
    return 256
