"""One call's picture work, on a thread of its own, so that a slow model makes only its reports late."""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from duplex import Turn, Unit
from duplex.errors import Refusal
from duplex_codecs.change import differs, shows_more
from gateway.models.cascade.stages import Chat

log = logging.getLogger(__name__)

# The newest is searched first. Beyond this many, the oldest is skipped.
MAX_WAITING_PICTURES = 30


class Eyes:
    def __init__(self, chat: Chat) -> None:
        self.watched: str | None = None
        self._chat = chat
        self._thread = ThreadPoolExecutor(1, "eyes")
        self._lock = threading.Lock()
        self._is_working = False
        self._to_prepare: Sequence[Turn] | None = None
        self._to_search: deque[bytes] = deque(maxlen=MAX_WAITING_PICTURES)
        self._last_base: bytes | None = None
        self._found: str | None = None

    @property
    def is_busy(self) -> bool:
        """Whether something may still come of the pictures that it has been given."""
        return bool(self.watched and (self._is_working or self._found))

    def prepare(self, turns: Sequence[Turn] | None) -> None:
        """Work ahead on these turns. `None` withdraws any that still wait."""
        self._to_prepare = turns
        self._wake()

    def watch(self, thing: str | None) -> None:
        with self._lock:
            self.watched, self._last_base, self._found = thing, None, None
            self._to_search.clear()

    def take_found(self) -> str | None:
        """The thing that is watched for, once, when it has been found."""
        if found := self._found:
            self.watch(None)
        return found

    def look(self, unit: Unit) -> None:
        if self.watched and unit.base and not self._found:
            # The composite has all that moves. What stays still is larger in the base frame.
            if unit.composite and shows_more(unit.composite, unit.base):
                self._to_search.append(unit.composite)
            elif self._last_base is None or differs(unit.base, self._last_base):
                self._to_search.append(unit.base)
                self._last_base = unit.base
            self._wake()

    def close(self) -> None:
        self._to_prepare = None
        self.watch(None)
        self._thread.shutdown()

    def _wake(self) -> None:
        with self._lock:
            if not self._is_working:
                self._is_working = True
                self._thread.submit(self._work)

    def _work(self) -> None:
        while True:
            with self._lock:
                turns, self._to_prepare, thing = self._to_prepare, None, self.watched
                picture = self._to_search.pop() if self._to_search and not turns else None
                self._is_working = bool(turns or picture)
            if not (turns or picture):
                return
            try:
                if turns:
                    self._chat.prepare(turns)
                elif picture and thing and self._chat.sees(picture, thing) and thing == self.watched:
                    self._found = thing
                    self._to_search.clear()
            except Refusal as refusal:
                log.warning("a picture was skipped: %s", refusal.message)
            except Exception:
                log.exception("the language model failed on a picture")
