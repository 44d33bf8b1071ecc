"""Copies of a call's updates for backends that have joined it. Some get its sound, and none its pictures."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from duplex import effects as fx
from duplex.errors import Refusal
from gateway.calls.outbox import Outbox

MAX_SIDE_CHANNELS = 4


class SideChannels:
    def __init__(self) -> None:
        self._hears: dict[Outbox, bool] = {}

    @contextmanager
    def join(self, introduction: list[fx.ClientUpdate], with_sound: bool = False) -> Iterator[Outbox]:
        if len(self._hears) == MAX_SIDE_CHANNELS:
            raise Refusal("too_many_calls", f"a call may have at most {MAX_SIDE_CHANNELS} side channels")
        outbox = Outbox()
        for update in introduction:
            outbox.put(update)
        self._hears[outbox] = with_sound
        try:
            yield outbox
        finally:
            del self._hears[outbox]

    def share(self, update: fx.ClientUpdate) -> None:
        if isinstance(update, fx.UnitReport) and self._hears:
            update = replace(update, base=None, composite=None)
        for outbox, hears in self._hears.items():
            if outbox.overflowed:
                outbox.clear()
                outbox.put(fx.Ended("slow_client"))
            elif isinstance(update, fx.Speech) and not hears:
                outbox.put(replace(update, pcm=b""))
            elif not isinstance(update, fx.DialectNote if hears else fx.DialectNote | fx.Silence | fx.Heard):
                outbox.put(update)
