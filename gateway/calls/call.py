"""Runs one call: it gives events to the session, and hands each effect to the part that carries it out."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.errors import Refusal
from duplex.input.pending import PendingInput
from duplex.session import Session
from duplex.timeline import RATE
from gateway.base.logs import current_call
from gateway.base.reasons import reason_for
from gateway.base.tasks import race
from gateway.calls.lock import SettingsLock
from gateway.calls.media_work import MediaWork
from gateway.calls.outbox import Outbox
from gateway.calls.side_channels import SideChannels
from gateway.calls.stats import CallStats
from gateway.calls.turn_judge import TurnJudge
from gateway.calls.worker_connection import Listeners, WorkerConnection
from gateway.recording.recorder import Recorder

log = logging.getLogger(__name__)

TICK_S = 1.0
# Audio is timed when it reaches the recorder, so a recorded call gathers no more than this.
RECORDED_PIECE = RATE // 10


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Call:
    """A transport gives it events with `submit` and sends on what appears in `outbox`, up to `Ended`."""

    def __init__(
        self,
        new_session: Callable[[], Session],
        worker: WorkerConnection,
        media: MediaWork,
        judge: TurnJudge,
        stats: CallStats,
        recorder: Recorder | None,
    ) -> None:
        self.id = worker.lease.ticket.id
        self.key_id = worker.lease.ticket.key
        self.secret_id: str | None = None
        self.lock: SettingsLock | None = None
        self.stats = stats
        self.closing = False
        self.outbox = Outbox()
        self.side_channels = SideChannels()
        self.ended = asyncio.Event()
        self._new_session = new_session
        self._worker = worker
        self.media = media
        self._judge = judge
        self._recorder = recorder
        self._session: Session | None = None  # Made when the first worker is ready.
        self._pending = PendingInput()
        self._missing_samples = 0
        self._refusal: Refusal | None = None
        self._placed = asyncio.Event()  # The call has a worker, or a place in line.
        self._progress = asyncio.Event()

    @property
    def admitted(self) -> bool:
        return self._session is not None

    @property
    def group(self) -> str:
        return self._worker.lease.ticket.group

    async def placed(self) -> None:
        """Wait until the call has a worker or a place in line. Raises what refused it both."""
        await self._placed.wait()
        if self._refusal:
            raise self._refusal

    def missing_samples(self) -> int:
        return min(self._missing_samples, RECORDED_PIECE) if self._recorder else self._missing_samples

    async def submit(self, event: ev.ClientEvent, event_id: str | None = None, trusted: bool = False) -> None:
        """Waits only to slow down a client that is faster than real time. `trusted` passes any lock."""
        await self._placed.wait()
        try:
            if self.lock and not trusted:
                event = self.lock.allowed_part(event, self.notify)
            if not isinstance(event, ev.Audio):
                event = await self.media.prepared(event)
        except Refusal as refusal:
            self.notify(fx.Problem(refusal.code, refusal.message, refusal.param, event_id))
            if isinstance(event, ev.Frame) and event.composite:  # Its base frame may be whole.
                with suppress(Refusal):
                    self.submit_nowait(await self.media.prepared(replace(event, composite=None)))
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
        self.outbox.put(self.lock.visible_part(update) if self.lock else update)
        self.side_channels.share(update)
        self.stats.observe(update)
        if self._recorder and self._session:
            self._recorder.observe(update)
        if isinstance(update, fx.Ended):
            self.ended.set()
            self._placed.set()
            self._progress.set()
        elif self.outbox.overflowed:
            self.outbox.clear()
            self.fail("slow_client")

    def end(self, reason: str) -> None:
        self.notify(fx.Ended(reason))

    def fail(self, code: str, detail: str | None = None) -> None:
        message = detail or reason_for(code).message
        self._refusal = Refusal(code, message)
        self.notify(fx.Problem(code, message, ours=True))
        self.notify(fx.Ended(code, failed=True))

    async def run(self) -> None:
        current_call.set(self.id)
        try:
            listeners = Listeners(self._from_worker, self.notify, self._while_waiting, self.fail)
            await race(
                self.ended.wait(), self._tick(), self._judge.run(self._handle), self._worker.run(listeners)
            )
        except Refusal as refusal:
            self.fail(refusal.code, refusal.message)
        except Exception:
            log.exception("the call hit a bug in the gateway")
            self.fail("internal_error")
        finally:
            self.end("server_shutdown")
            self.stats.close()
            if self._recorder:
                self._recorder.close()
            await self._worker.lease.release()

    def _saturated(self) -> bool:
        behind = self._session is not None and self._session.saturated(time.monotonic())
        return (behind or self.outbox.crowded) and not self.ended.is_set()

    def _handle(self, event: ev.Event, event_id: str | None = None) -> None:
        assert self._session
        if self._recorder and not self.ended.is_set():
            self._recorder.received(event)
        for effect in self._session.handle(event, time.monotonic(), event_id):
            if isinstance(effect, fx.UnitReport):
                self.notify(self.media.add_to(effect))
            elif isinstance(effect, fx.ClientUpdate):
                self.notify(effect)
            elif isinstance(effect, fx.Reconnect):
                self._worker.reconnect(effect)
            elif isinstance(effect, fx.JudgeTurn):
                self._judge.ask(effect)
            elif isinstance(effect, fx.Cut):
                if self._recorder:
                    self._recorder.observe(effect)
            else:
                self._worker.send(effect)
        if isinstance(event, ev.Configure):
            config = self._session.config
            self.media.reports = config.unit_reports
            if config.turn_detection and config.turn_detection.eagerness:
                self._judge.model.want()
        self._missing_samples = self._session.missing_samples  # Kept, because every message asks for it.
        self._progress.set()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            if self._session:
                self._handle(ev.Tick(is_reading=self.media.files_in_hand > 0))

    def _while_waiting(self, update: fx.ClientUpdate) -> None:
        self._placed.set()
        if not self._session:  # A call that is only moving to another worker is not told of the line.
            self.notify(update)

    def _from_worker(self, event: ev.Event) -> None:
        self._session = self._session or self._new_session()
        self._handle(event)
        for held, event_id in self._pending.release():
            self._handle(held, event_id)
        self._placed.set()
