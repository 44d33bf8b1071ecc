"""One call's image work, on a thread of its own, so that a slow model makes only its reports late."""

import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from duplex import Turn, Unit
from duplex.errors import CallError
from duplex_codecs.change import SuddenChanges, differs
from gateway.models.cascade.stages import Chat

log = logging.getLogger(__name__)

# The newest is searched first. Beyond this many, the oldest is skipped.
MAX_WAITING_FRAMES = 30


class CameraWatcher:
    def __init__(self, chat: Chat) -> None:
        self.watched: str | None = None
        self._chat = chat
        self._thread = ThreadPoolExecutor(1, "eyes")
        self._lock = threading.Lock()
        self._is_working = False
        self._to_prepare: Sequence[Turn] | None = None
        self._to_search: deque[bytes] = deque(maxlen=MAX_WAITING_FRAMES)
        self._last_base: bytes | None = None
        self._changes = SuddenChanges()
        self._scene: bytes | None = None  # The newest whole frame, for what has come into view slowly.
        self._rests = 0
        self._is_closed = False
        self._found: str | None = None
        self.evidence = b""  # The image in which the thing was last found.

    @property
    def is_busy(self) -> bool:
        """Whether something may still come of the images that it has been given."""
        return bool(self.watched and (self._is_working or self._found or self._to_search or self._scene))

    def prepare(self, turns: Sequence[Turn] | None) -> None:
        """Work ahead on these turns. `None` withdraws any that still wait."""
        self._to_prepare = turns
        self._wake()

    def watch(self, thing: str | None) -> None:
        with self._lock:
            self.watched, self._changes = thing, SuddenChanges()
            self._last_base = self._scene = self._found = None
            self._to_search.clear()

    def take_found(self) -> str | None:
        """The thing that is watched for, once, when it has been found."""
        if found := self._found:
            self.watch(None)
        return found

    def look(self, unit: Unit) -> None:
        if not (self.watched and unit.base) or self._found:
            return
        # A small model misses in a whole composite what it sees in the changed part alone.
        self._to_search += self._changes.feed(unit.base, unit.composite)
        if self._last_base is None or differs(unit.base, self._last_base):
            self._last_base = self._scene = unit.base
        self._wake()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No work on an image is begun meanwhile, because the user is waiting for a reply."""
        with self._lock:
            self._rests += 1
        try:
            yield
        finally:
            with self._lock:
                self._rests -= 1
            self._wake()

    def close(self) -> None:
        self._to_prepare, self._is_closed = None, True
        self.watch(None)
        self._thread.shutdown()

    def _wake(self) -> None:
        with self._lock:
            if not (self._is_working or self._is_closed):
                self._is_working = True
                self._thread.submit(self._work)

    def _work(self) -> None:
        while True:
            with self._lock:
                turns, picture, thing = None, None, self.watched
                if not self._rests and self._to_prepare:
                    turns, self._to_prepare = self._to_prepare, None
                elif not self._rests and self._to_search:
                    picture = self._to_search.pop()
                elif not self._rests:
                    picture, self._scene = self._scene, None
                self._is_working = bool(turns or picture)
            if not (turns or picture):
                return
            try:
                if turns:
                    self._chat.prepare(turns)
                elif picture and thing and self._chat.sees(picture, thing) and thing == self.watched:
                    self.evidence, self._found = picture, thing
                    self._to_search.clear()
                    self._scene = None
            except CallError as refusal:
                log.warning("an image was skipped: %s", refusal.message)
            except Exception:
                log.exception("the language model failed on an image")
