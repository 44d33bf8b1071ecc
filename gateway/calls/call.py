"""Runs one call: it holds the slot, the link and the clock on behalf of a session."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable

from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Capabilities, Output, Unit
from duplex.errors import Refusal
from duplex.input.pending import PendingInput
from duplex.session import Session
from duplex.input.slicer import Slice
from duplex.timeline import RATE
from duplex.input.turns import VoiceMeter
from duplex_codecs import EncodedPicture, MediaError, fit
from gateway.calls.stats import CallStats
from gateway.links.base import Link, LinkError
from gateway.base.logs import current_call
from gateway.calls.outbox import Outbox
from gateway.pool.pool import Lease
from gateway.recording.recorder import Recorder
from gateway.calls.pictures import render
from gateway.base.settings import Settings
from gateway.base.tasks import race

log = logging.getLogger(__name__)

TICK_S = 1.0
RETRY_S = 0.2
FIRST_LINK_ATTEMPTS = 3
# Audio is timed when it reaches the recorder, so a recorded call gathers no more than this.
RECORDED_PIECE = RATE // 10


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Call:
    """A transport gives it events with `submit` and sends on what appears in `outbox`, up to `Ended`."""

    def __init__(
        self,
        lease: Lease,
        settings: Settings,
        make_meter: Callable[[], VoiceMeter] | None,
        stats: CallStats,
        recorder: Recorder | None,
    ) -> None:
        self.id = lease.ticket.id
        self.stats = stats
        self.key_id = lease.ticket.key
        self.closing = False
        self.outbox = Outbox()
        self.ended = asyncio.Event()
        self._recorder = recorder
        self._lease = lease
        self._settings = settings
        self._make_meter = make_meter
        self._session: Session | None = None
        self._pending = PendingInput()
        self._missing_samples = 0
        self._refusal: Refusal | None = None
        self._placed = asyncio.Event()  # on a worker or in the line
        self._progress = asyncio.Event()
        # The session bounds these two by how many units it lets be in flight.
        self._to_worker: asyncio.Queue[fx.WorkerRequest] = asyncio.Queue()
        self._rendered: dict[int, tuple[Unit, float]] = {}
        self._reconnect: asyncio.Queue[fx.Reconnect] = asyncio.Queue()

    @property
    def admitted(self) -> bool:
        return self._session is not None

    @property
    def group(self) -> str:
        return self._lease.ticket.group

    async def placed(self) -> None:
        """Wait until the call has a worker or a place in line. Raises what refused it both."""
        await self._placed.wait()
        if self._refusal:
            raise self._refusal

    def missing_samples(self) -> int:
        return min(self._missing_samples, RECORDED_PIECE) if self._recorder else self._missing_samples

    async def submit(self, event: ev.ClientEvent, event_id: str | None = None) -> None:
        """Waits only to slow down a client that is faster than real time."""
        await self._placed.wait()
        if isinstance(event, ev.AddItem) and event.turn.images:
            try:
                event = await asyncio.to_thread(self._with_fitted_images, event)
            except MediaError as error:
                self.notify(fx.Problem("invalid_image", str(error), "item.content", event_id))
                return
        self.submit_nowait(event, event_id)
        while self._saturated():
            self._progress.clear()
            await self._progress.wait()  # The tick sets it too.

    def submit_nowait(self, event: ev.ClientEvent, event_id: str | None = None) -> None:
        """`submit` for a live source, which cannot be slowed."""
        self.closing |= isinstance(event, ev.Close)
        if self._session:
            self._handle(self._pending.retimed(event) if isinstance(event, ev.Frame) else event, event_id)
        elif isinstance(event, ev.Close):
            self.end(event.reason)
        else:
            for update in self._pending.hold(event, event_id):
                self.notify(update)

    def notify(self, update: fx.ClientUpdate) -> None:
        if self.ended.is_set():
            return
        self.outbox.put(update)
        self.stats.observe(update)
        if self._recorder and self._session:
            self._recorder.observe(update)
        if isinstance(update, fx.Ended):
            self.ended.set()
            self._placed.set()
            self._progress.set()
        elif self.outbox.overflowed:
            self.outbox.clear()
            self.fail("slow_client", "the client is not reading what it is sent")

    def end(self, reason: str) -> None:
        self.notify(fx.Ended(reason))

    def fail(self, code: str, message: str) -> None:
        self._refusal = Refusal(code, message)
        self.notify(fx.Problem(code, message, ours=True))
        self.notify(fx.Ended(code, failed=True))

    async def run(self) -> None:
        current_call.set(self.id)
        try:
            await race(self.ended.wait(), self._tick(), self._stay_linked())
        except Refusal as refusal:
            self.fail(refusal.code, refusal.message)
        except Exception:
            log.exception("the call hit a bug in the gateway")
            self.fail("internal_error", "the gateway failed; its log has the details")
        finally:
            self.end("server_shutdown")
            self.stats.close()
            if self._recorder:
                self._recorder.close()
            await self._lease.release()

    def _saturated(self) -> bool:
        behind = self._session is not None and self._session.saturated(time.monotonic())
        return (behind or self.outbox.crowded) and not self.ended.is_set()

    def _handle(self, event: ev.Event, event_id: str | None = None) -> None:
        assert self._session
        if self._recorder and not self.ended.is_set():
            self._recorder.received(event)
        for effect in self._session.handle(event, time.monotonic(), event_id):
            if isinstance(effect, fx.UnitReport):
                self._report(effect, self._session.config.unit_reports)
            elif isinstance(effect, fx.ClientUpdate):
                self.notify(effect)
            elif isinstance(effect, fx.Reconnect):
                self._reconnect.put_nowait(effect)
            elif isinstance(effect, fx.Cut):
                if self._recorder:
                    self._recorder.observe(effect)
            else:
                self._to_worker.put_nowait(effect)
        self._missing_samples = self._session.missing_samples  # It is asked for with every message.
        self._progress.set()

    def _report(self, report: fx.UnitReport, detail: str) -> None:
        if rendered := self._rendered.pop(report.index, None):
            unit, tile_s = rendered
            report = replace(report, tile_s=tile_s)
            if detail == "pictures":
                report = replace(report, base=unit.base, composite=unit.composite)
        self.notify(report)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            if self._session:
                self._handle(ev.Tick())

    def _wait_in_line(self, update: fx.ClientUpdate) -> None:
        self._placed.set()
        if not self._session:
            self.notify(update)

    async def _stay_linked(self) -> None:
        for attempt in itertools.count(1):
            backend = await self._lease.backend(self._wait_in_line)
            same_slot = False
            try:
                async with backend.connect() as link:
                    same_slot = await self._use(link)
            except LinkError as error:
                log.warning("the call lost its %s", error)
                if self._session:
                    self._handle(ev.WorkerLost(error.cause))
                elif attempt == FIRST_LINK_ATTEMPTS:
                    raise Refusal("worker_busy", f"no worker would take the call: {error.cause}") from error
            if not same_slot:
                await self._lease.move()
                await asyncio.sleep(RETRY_S)

    async def _use(self, link: Link) -> bool:
        """Until the session asks for another link. Returns whether it wants the same slot."""
        self._to_worker, self._reconnect = asyncio.Queue(), asyncio.Queue()
        self._rendered.clear()
        self._session = self._session or Session(
            self.id, self._settings.limits, time.monotonic(), self._make_meter
        )
        self._handle(ev.WorkerReady(link.capabilities))
        held, self._pending.held = self._pending.held, []
        for event, event_id in held:
            self._handle(event, event_id)
        self._placed.set()
        same_slot = False

        async def until_reconnect() -> None:
            nonlocal same_slot
            same_slot = (await self._reconnect.get()).same_slot

        try:
            await race(until_reconnect(), self._send(link), self._receive(link))
        except Refusal as refusal:
            self.fail(refusal.code, refusal.message)  # Now, not after the link has taken its time to close.
            raise
        return same_slot

    async def _send(self, link: Link) -> None:
        while True:
            request = await self._to_worker.get()
            if not isinstance(request, Slice):
                await link.send(request)
                continue
            unit, started = await self._render(request), time.monotonic()
            await link.send(unit)
            size = len(unit.pcm) + sum(map(len, unit.images))
            self.stats.transferred("to_worker", size, time.monotonic() - started)

    async def _receive(self, link: Link) -> None:
        while True:
            answer = await link.receive()
            if isinstance(answer, Output):
                self.stats.transferred("from_worker", len(answer.pcm) + len(answer.text))
            if self._reconnect.empty():  # Otherwise the session has already given this worker up.
                self._handle(answer)

    async def _render(self, chosen: Slice) -> Unit:
        if not chosen.frame_count:
            return render(chosen, 0)[0]
        started = time.monotonic()
        unit, errors = await asyncio.to_thread(render, chosen, self._image_budget())
        self._rendered[unit.index] = unit, time.monotonic() - started
        for error in errors:
            self.notify(fx.Problem("invalid_image", f"a frame of unit {unit.index} was left out: {error}"))
        return unit

    def _image_budget(self) -> int:
        if self._settings.image_budget is not None:
            return self._settings.image_budget
        return (self._session.capabilities if self._session else Capabilities()).image_budget

    def _with_fitted_images(self, event: ev.AddItem) -> ev.AddItem:
        images = tuple(fit(EncodedPicture(image), self._image_budget()) for image in event.turn.images)
        return replace(event, turn=replace(event.turn, images=images))
