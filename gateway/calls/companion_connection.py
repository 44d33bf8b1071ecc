"""Keeps a call linked to its companion, from when the session first asks for that."""

import asyncio
from collections.abc import Callable
from functools import partial

from duplex import effects as fx
from duplex import events as ev
from duplex.context import Context
from duplex.contract import Capabilities, Feature
from duplex.input.slicer import Slice
from gateway.base.tasks import race
from gateway.calls.images import render
from gateway.calls.media_work import MediaWork
from gateway.links.base import Link, LinkError
from gateway.links.companion import Companion

RETRY_S = 2


class CompanionConnection:
    def __init__(self, companion: Companion, can_detect: bool, media: MediaWork) -> None:
        self._companion, self._can_detect, self._media = companion, can_detect, media
        # The session bounds these: it has one turn, one prompt and one summary with the companion at a time.
        self._requests: asyncio.Queue[fx.WorkerRequest] = asyncio.Queue()
        self._reconnect = asyncio.Event()

    def offer(self, model: Capabilities) -> frozenset[Feature]:
        return self._companion.prepare(model, self._can_detect)

    def send(self, effect: fx.ToCompanion) -> None:
        if effect.request:
            self._requests.put_nowait(effect.request)
        else:
            self._reconnect.set()

    async def run(self, call: Context, on_event: Callable[[ev.Event], None]) -> None:
        await self._reconnect.wait()
        endpoint = self._companion.endpoint
        assert endpoint
        while True:
            retry_at = asyncio.get_running_loop().time() + RETRY_S
            try:
                async with endpoint.connect() as link:
                    self._companion.check(link.capabilities, call.companion)
                    self._requests = asyncio.Queue()
                    self._reconnect.clear()
                    on_event(ev.CompanionReady(self.offer(call.capabilities)))
                    await race(self._reconnect.wait(), self._send(link), self._receive(link, on_event))
            except LinkError as error:
                on_event(ev.CompanionLost("it is loading" if endpoint.loading_progress() else error.cause))
            await asyncio.sleep(retry_at - asyncio.get_running_loop().time())

    async def _send(self, link: Link) -> None:
        while True:
            request = await self._requests.get()
            if isinstance(request, Slice):
                job = partial(render, request, link.capabilities.image_budget)
                is_heavy = getattr(request.base, "is_heavy", False)
                await link.send((await self._media.run(job, is_heavy) if request.frame_count else job())[0])
            else:
                await link.send(request)

    async def _receive(self, link: Link, on_event: Callable[[ev.Event], None]) -> None:
        while True:
            answer = await link.receive()
            if not self._reconnect.is_set():  # Otherwise the session has already given this link up.
                on_event(ev.FromCompanion(answer))
