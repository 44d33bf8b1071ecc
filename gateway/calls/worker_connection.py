"""Keeps a call linked to a worker: it waits for a slot, and takes another when that worker is lost."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Output
from duplex.errors import CallError
from duplex.input.slicer import Slice
from gateway.base.tasks import race
from gateway.calls.media_work import MediaWork
from gateway.calls.stats import CallStats
from gateway.links.base import Link, LinkError
from gateway.pool.lease import Lease

log = logging.getLogger(__name__)

RETRY_S = 0.2
FIRST_LINK_ATTEMPTS = 3


class Listeners(NamedTuple):
    """Where a connection reports to."""

    on_event: Callable[[ev.Event], None]
    on_update: Callable[[fx.ClientUpdate], None]
    on_waiting: Callable[[fx.ClientUpdate], None]
    on_refusal: Callable[[str, str], None]


class WorkerConnection:
    def __init__(self, lease: Lease, media: MediaWork, stats: CallStats, is_under_way: bool) -> None:
        self._is_under_way = is_under_way
        self.lease = lease
        self.is_leaving = False
        self._media = media
        self._stats = stats
        self._has_had_link = False
        # The session bounds these by how many units it lets be in flight.
        self._requests: asyncio.Queue[fx.WorkerRequest] = asyncio.Queue()
        self._reconnects: asyncio.Queue[fx.Reconnect] = asyncio.Queue()

    def send(self, request: fx.WorkerRequest) -> None:
        self._requests.put_nowait(request)

    def reconnect(self, request: fx.Reconnect) -> None:
        if not self.is_leaving:
            self._reconnects.put_nowait(request)

    async def run(self, listeners: Listeners) -> None:
        """Until cancelled. Raises `CallError` if the call can get no worker."""
        for attempt in itertools.count(1):
            endpoint = await self.lease.endpoint(
                listeners.on_waiting, self._is_under_way or self._has_had_link
            )
            self._stats.use_worker(self.lease.worker_label)
            same_slot = False
            try:
                async with endpoint.connect() as link:
                    same_slot = await self._use(link, listeners)
            except LinkError as error:
                log.warning("the call lost its %s", error)
                if self._has_had_link:
                    listeners.on_event(ev.WorkerLost(error.cause))
                elif attempt == FIRST_LINK_ATTEMPTS:
                    raise CallError("worker_busy", f"no worker would take the call: {error.cause}") from error
            self._stats.leave_worker(has_failed=not same_slot)
            if not same_slot:
                await self.lease.move()
                await asyncio.sleep(RETRY_S)
            else:
                await self.lease.take_spare()

    async def _use(self, link: Link, listeners: Listeners) -> bool:
        """Until the session asks for another link. Returns whether it wants the same slot."""
        self._requests, self._reconnects, self._has_had_link = asyncio.Queue(), asyncio.Queue(), True
        listeners.on_event(ev.WorkerReady(link.capabilities))
        same_slot = False

        async def until_reconnect() -> None:
            nonlocal same_slot
            same_slot = (await self._reconnects.get()).same_slot

        async def follow_drain() -> None:
            await self.lease.reserve_elsewhere()
            log.info("the call's worker is being drained, so the call leaves it at the next quiet moment")
            listeners.on_event(ev.WorkerRetired())
            await asyncio.Future()

        try:
            await race(
                until_reconnect(), follow_drain(), self._send(link, listeners), self._receive(link, listeners)
            )
        except CallError as refusal:
            # The client is told now, and not after the link has taken its time to close.
            listeners.on_refusal(refusal.code, refusal.message)
            raise
        return same_slot

    async def _send(self, link: Link, listeners: Listeners) -> None:
        while True:
            request = await self._requests.get()
            if not isinstance(request, Slice):
                await link.send(request)
                continue
            unit, errors = await self._media.render(request)
            for error in errors:
                message = f"a frame of unit {unit.index} was left out: {error}"
                listeners.on_update(fx.Problem("invalid_image", message))
            started = time.monotonic()
            await link.send(unit)
            size = len(unit.pcm) + sum(map(len, unit.images))
            self._stats.transferred("to_worker", size, time.monotonic() - started)

    async def _receive(self, link: Link, listeners: Listeners) -> None:
        while True:
            answer = await link.receive()
            if isinstance(answer, Output):
                self._stats.transferred("from_worker", len(answer.pcm) + len(answer.text))
            if self._reconnects.empty():  # Otherwise the session has already given this worker up.
                listeners.on_event(answer)
