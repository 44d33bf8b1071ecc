"""Updates that a transport has yet to send."""

import asyncio
from collections import deque

from duplex.effects import ClientUpdate, Silenced, Speech, size_of

# Past half of this the client is no longer read; past all, its call ends.
MAX_BYTES = 8 << 20


class Outbox:
    def __init__(self) -> None:
        self._updates: deque[ClientUpdate] = deque()
        self._bytes = 0
        self._filled = asyncio.Event()

    def __len__(self) -> int:
        return len(self._updates)

    @property
    def crowded(self) -> bool:
        return self._bytes > MAX_BYTES // 2

    @property
    def overflowed(self) -> bool:
        return self._bytes > MAX_BYTES

    @property
    def holds_speech(self) -> bool:
        return any(isinstance(each, Speech) for each in self._updates)

    def put(self, update: ClientUpdate) -> None:
        if isinstance(update, Silenced):
            self._updates = deque(
                each for each in self._updates if not isinstance(each, Speech) or each.reply.is_background
            )
            self._bytes = sum(map(size_of, self._updates))
        self._updates.append(update)
        self._bytes += size_of(update)
        self._filled.set()

    async def wait(self) -> None:
        while not self._updates:
            self._filled.clear()
            await self._filled.wait()

    async def get(self) -> ClientUpdate:
        await self.wait()
        return self.take()

    def take(self) -> ClientUpdate:
        self._bytes -= size_of(self._updates[0])
        return self._updates.popleft()

    def clear(self) -> None:
        self._updates.clear()
        self._bytes = 0
