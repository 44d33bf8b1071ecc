"""News that a transport has yet to send."""

import asyncio
from collections import deque

from duplex.effects import Attached, News, Silenced, Speech, UnitReport

# About three minutes of speech. Past half of it the client is no longer read; past all, its call ends.
MAX_BYTES = 8 << 20


class Outbox:
    def __init__(self) -> None:
        self._news: deque[tuple[News, int]] = deque()
        self._bytes = 0
        self._filled = asyncio.Event()

    @property
    def crowded(self) -> bool:
        return self._bytes > MAX_BYTES // 2

    @property
    def overflowed(self) -> bool:
        return self._bytes > MAX_BYTES

    def put(self, news: News) -> None:
        if isinstance(news, Silenced):
            self._news = deque(entry for entry in self._news if not isinstance(entry[0], Speech))
            self._bytes = sum(size for _, size in self._news)
        size = _size(news)
        self._news.append((news, size))
        self._bytes += size
        self._filled.set()

    async def get(self) -> News:
        while not self._news:
            self._filled.clear()
            await self._filled.wait()
        news, size = self._news.popleft()
        self._bytes -= size
        return news

    def clear(self) -> None:
        self._news.clear()
        self._bytes = 0


def _size(news: News) -> int:
    match news:
        case Speech():
            return 256 + len(news.pcm)
        case UnitReport():
            return 256 + len(news.base or b"") + len(news.composite or b"")
        case Attached():
            return 256 + sum(
                map(len, [news.attachments.get("image", b""), *news.attachments.get("video", ())])
            )
    return 256
