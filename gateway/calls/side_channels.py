"""Copies of a call's updates, without its media, for backends that have joined it."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from duplex import effects as fx
from duplex.errors import Refusal
from gateway.calls.outbox import Outbox

MAX_SIDE_CHANNELS = 4


class SideChannels:
    def __init__(self) -> None:
        self._outboxes: list[Outbox] = []

    @contextmanager
    def join(self, introduction: list[fx.ClientUpdate]) -> Iterator[Outbox]:
        if len(self._outboxes) == MAX_SIDE_CHANNELS:
            raise Refusal("too_many_calls", f"a call may have at most {MAX_SIDE_CHANNELS} side channels")
        outbox = Outbox()
        for update in introduction:
            outbox.put(update)
        self._outboxes.append(outbox)
        try:
            yield outbox
        finally:
            self._outboxes.remove(outbox)

    def share(self, update: fx.ClientUpdate) -> None:
        for outbox in self._outboxes:
            if outbox.overflowed:
                outbox.clear()
                outbox.put(fx.Ended("slow_client"))
            elif not isinstance(update, fx.DialectNote):
                outbox.put(_without_media(update))


def _without_media(update: fx.ClientUpdate) -> fx.ClientUpdate:
    if isinstance(update, fx.Speech):
        return replace(update, pcm=b"")
    return replace(update, base=None, composite=None) if isinstance(update, fx.UnitReport) else update
