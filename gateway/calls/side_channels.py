"""Copies of a call's updates for backends that have joined it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex import effects as fx
from duplex.config import UnitReports
from duplex.errors import CallError
from gateway.calls.outbox import Outbox

MAX_SIDE_CHANNELS = 4


@dataclass(eq=False)
class SideChannel:
    gets_audio: bool
    unit_reports: UnitReports | None = None  # Until it asks, it gets the caller's without their images.
    outbox: Outbox = field(default_factory=Outbox)

    def put(self, update: fx.ClientUpdate) -> None:
        if self.outbox.overflowed:
            self.outbox.clear()
            update = fx.Ended("slow_client")
        match update:
            case fx.DialectNote():
                return
            case fx.Silence() | fx.Heard() if not self.gets_audio:
                return
            case fx.Speech() if not self.gets_audio:
                update = replace(update, pcm=b"")
            case fx.UnitReport():
                update = update.showing(self.unit_reports)
            case fx.Opened() | fx.Updated() if self.unit_reports:
                update = replace(update, config=replace(update.config, unit_reports=self.unit_reports))
        self.outbox.put(update)


class SideChannels:
    def __init__(self) -> None:
        self.joined: list[SideChannel] = []

    @contextmanager
    def join(self, introduction: list[fx.ClientUpdate], gets_audio: bool = False) -> Iterator[SideChannel]:
        if len(self.joined) == MAX_SIDE_CHANNELS:
            raise CallError("too_many_calls", f"a call may have at most {MAX_SIDE_CHANNELS} side channels")
        self.joined.append(channel := SideChannel(gets_audio))
        for update in introduction:
            channel.outbox.put(update)
        try:
            yield channel
        finally:
            self.joined.remove(channel)

    def share(self, update: fx.ClientUpdate) -> None:
        for channel in self.joined:
            channel.put(update)
