"""Runs one call: it gives events to the session, and hands each effect to the part that carries it out."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import UNSET
from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.config import Origin, UnitReports
from duplex.contract import Done, Output
from duplex.errors import CallError
from duplex.session import Session
from duplex.timeline import RATE
from gateway.base.logs import current_call
from gateway.base.reasons import reason_for
from gateway.base.tasks import Alarm, race
from gateway.calls.companion_connection import CompanionConnection
from gateway.calls.intake import Intake
from gateway.calls.mcp_requests import McpRequests
from gateway.calls.media_work import MediaWork
from gateway.calls.outbox import Outbox
from gateway.calls.side_channels import SideChannels
from gateway.calls.state import CallState
from gateway.calls.stats import CallStats
from gateway.calls.turn_judge import TurnJudge
from gateway.calls.worker_connection import Listeners, WorkerConnection
from gateway.protocols.inline import AudioChunk
from gateway.recording.recorder import Recorder
from gateway.reporting.reporter import Reporter
from gateway.reporting.webhooks import CHECKPOINT_S

log = logging.getLogger(__name__)

TICK_S = 1.0
# Audio is timed when it reaches the recorder, so a recorded call gathers no more than this.
RECORDED_PIECE = RATE // 10
# An ended call keeps its worker this long at most, so that its bill has the transcript of its last turn.
LAST_TRANSCRIPT_S = 5


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Call:
    """A transport gives it events with `submit` and sends on what `next_update` returns, up to `Ended`."""

    def __init__(
        self,
        state: CallState,
        new_session: Callable[[], Session],
        worker: WorkerConnection,
        companion: CompanionConnection,
        mcp: McpRequests,
        media: MediaWork,
        judge: TurnJudge,
        stats: CallStats,
        reporter: Reporter,
        recorder: Recorder | None,
    ) -> None:
        self.id = worker.lease.ticket.id
        self.lease = worker.lease
        self.state = state
        self.reporter = reporter
        self.tenant = reporter.tenant
        self.names = {"call": self.id} | ({"tenant": self.tenant.name} if self.tenant.name else {})
        self.stats = stats
        self.intake = Intake()
        self.outbox = Outbox()
        self.side_channels = SideChannels()
        self.ended = asyncio.Event()
        self.end_reason, self._has_failed = "", False
        self._new_session = new_session
        self._worker, self._companion, self._mcp = worker, companion, mcp
        self.media = media
        media.wanted_reports = self._wanted_reports
        self._judge = judge
        self._recorder = recorder
        self._session: Session | None = None  # Made when the first worker is ready.
        self._alarm = Alarm()
        self._refusal: CallError | None = None
        self._placed = asyncio.Event()  # The call has a worker, or a place in the queue.
        self._progress = asyncio.Event()
        self._frozen, self._unlinked = asyncio.Event(), asyncio.Event()
        if state.is_admitted:  # It goes on from another gateway, even before there is a worker.
            self._session = session = new_session()
            self._observe(session.introduction()[0])
            self._apply_settings()
            media.reset(session.image_budget)
            self._placed.set()

    @property
    def admitted(self) -> bool:
        return self._session is not None

    @property
    def session(self) -> Session:
        assert self._session
        return self._session

    @property
    def is_closing(self) -> bool:
        return self.admitted and self.session.is_closing

    @property
    def is_moving(self) -> bool:
        return self._frozen.is_set()

    def is_quiet(self) -> bool:
        self.hear(self.intake.drain())
        return not self._session or self._session.is_quiet

    def set_away(self, is_away: bool) -> None:
        """A client that has left hears nothing more, and is billed for no more time unless it returns."""
        self.reporter.set_away(is_away)
        if not is_away:
            self.state.left_at = None
        elif self.state.left_at is None:
            self.state.left_at = time.monotonic() - self._session.started_at if self._session else 0.0

    def freeze(self, deliver: Callable[[fx.ClientUpdate], None]) -> None:
        """Before a move: `deliver` gets all that the caller has yet to be sent, and nothing more happens."""
        self.hear(self.intake.drain())
        self._worker.is_leaving = True
        self.reporter.set_on_worker(False)
        if self._session:
            self._handle(ev.Moving())
        while self.outbox:
            deliver(self._taken(self.outbox.take()))
        self._frozen.set()
        self._progress.set()

    async def unlinked(self) -> None:
        """After `freeze`: wait for the worker to finish, so that the next gateway can use its slot."""
        await self._unlinked.wait()

    async def placed(self) -> None:
        """Wait until the call has a worker or a place in the queue. Raises what refused it both."""
        await self._placed.wait()
        if self._refusal:
            raise self._refusal

    def introduction(self) -> list[fx.ClientUpdate]:
        return self._session.introduction() if self._session else []

    async def submit(
        self, event: ev.ClientEvent | AudioChunk, event_id: str | None = None, origin: Origin = "caller"
    ) -> None:
        """Waits only to slow down a client that is faster than real time."""
        await self._placed.wait()
        try:
            if isinstance(event, AudioChunk):
                for pcm in self.intake.feed(event):
                    self.hear(pcm)
                    await self._until_not_saturated()
            else:
                self.submit_nowait(await self.media.prepared(event), event_id, origin)
                await self._until_not_saturated()
        except CallError as refusal:
            self.notify(fx.Problem(refusal.code, refusal.message, refusal.param, event_id), origin)
            if isinstance(event, ev.Frame) and event.composite:  # Its base frame may be whole.
                with suppress(CallError):
                    self.submit_nowait(await self.media.prepared(replace(event, composite=None)))

    def submit_nowait(
        self, event: ev.ClientEvent, event_id: str | None = None, origin: Origin = "caller"
    ) -> None:
        """`submit` for a live source, which cannot be slowed."""
        self.hear(self.intake.drain())
        self._take(event, event_id, origin)

    def hear(self, pcm: bytes) -> None:
        if pcm:
            self._take(ev.Audio(pcm), None, "caller")

    async def next_update(self) -> fx.ClientUpdate:
        return self._taken(await self.outbox.get())

    def notify(self, update: fx.ClientUpdate, asked_by: Origin = "caller") -> None:
        if self.ended.is_set():
            return
        if visible := self.state.rights.visible_part(update, asked_by, self._session):
            if isinstance(visible, fx.UnitReport):
                visible = visible.showing(self.session.config.unit_reports)
            self.outbox.put(visible)
        self.side_channels.share(update)
        self._observe(update)
        if isinstance(update, fx.Ended):
            self.end_reason, self._has_failed = update.reason, update.failed
            if update.reason == "moved":
                self.lease.let_go()
            self.ended.set()
            self._placed.set()
            self._progress.set()
        elif self.outbox.overflowed:
            self.outbox.clear()
            self.fail("slow_client")

    def end(self, reason: str, failure: str | None = None) -> None:
        if self._session and not self.ended.is_set():
            self._handle(ev.End(reason, failure))
        if failure:  # Unless the session has just said these.
            self.notify(fx.Problem(reason, failure, ours=True))
        self.notify(fx.Ended(reason, bool(failure)))

    def fail(self, code: str, detail: str | None = None) -> None:
        self._refusal = CallError(code, detail or reason_for(code).message)
        self.end(code, self._refusal.message)

    async def run(self) -> None:
        current_call.set(self.names)
        try:
            listeners = Listeners(self._from_worker, self.notify, self._while_waiting, self.fail)
            await race(
                self._until_over(),
                self._frozen.wait(),
                self._tick(),
                self._alarm.run(lambda: self._handle(ev.Wake())),
                self._judge.run(self._from_worker),
                self._worker.run(listeners),
                self._mcp.run(self._from_worker),
                self._companion.run(self.state.session.call, self._from_worker),
            )
            self._unlinked.set()
            await race(self.ended.wait(), self._tick())  # A move ends it.
        except CallError as refusal:
            self.fail(refusal.code, refusal.message)
        except Exception:
            log.exception("the call hit a bug in the gateway")
            self.fail("internal_error")
        finally:
            self._unlinked.set()
            self.end("server_shutdown")
            self._bill(None if self.end_reason == "moved" else self.end_reason)
            self.stats.close()
            if self._recorder:
                self._recorder.close()
            await self.lease.release()

    async def _until_over(self) -> None:
        await race(self.ended.wait(), self.lease.superseded.wait())
        self.end("moved")
        if (
            self._session
            and self.reporter.has_webhook
            and self.end_reason != "moved"
            and not self._has_failed
        ):
            self._handle(ev.Settle(self.intake.drain()))
            with suppress(TimeoutError):
                async with asyncio.timeout(LAST_TRANSCRIPT_S):
                    while not self._session.is_settled:
                        self._progress.clear()
                        await self._progress.wait()

    def _bill(self, reason: str | None) -> None:
        if self.reporter.has_webhook:
            turns = self._session.transcript(self.state.left_at) if self._session else []
            self.reporter.bill(reason, turns, self.state.session.conversation.is_cut)

    def _observe(self, update: fx.ClientUpdate) -> None:
        self.reporter.observe(update, self._text_of)
        self.stats.observe(update)
        if isinstance(update, fx.ToolsCancelled):
            self._mcp.cancel(*update.call_ids)
        if self._recorder and self._session:
            self._recorder.observe(update)

    def _wanted_reports(self) -> set[UnitReports | None]:
        return {self.session.config.unit_reports, *(each.unit_reports for each in self.side_channels.joined)}

    def _text_of(self, item_id: str) -> str:
        item = self.session.conversation.get(item_id)
        return item.turn.text if item else ""

    def _taken(self, update: fx.ClientUpdate) -> fx.ClientUpdate:
        if isinstance(update, fx.Speech) and update.pcm:
            self._handle(ev.Sent(update))
        return update

    async def _until_not_saturated(self) -> None:
        while not (self.ended.is_set() or self.is_moving) and (
            self.outbox.crowded or (self._session and self._session.saturated(time.monotonic()))
        ):
            self._progress.clear()
            await self._progress.wait()  # The tick sets it too.

    def _take(self, event: ev.ClientEvent, event_id: str | None, origin: Origin) -> None:
        if self._session:
            self._from_client(
                self.state.pending.retimed(event) if isinstance(event, ev.Frame) else event, event_id, origin
            )
        elif isinstance(event, ev.Close):
            self.end(event.reason)
        else:
            for update in self.state.pending.hold(event, event_id, origin):
                self.notify(update, origin)

    def _from_client(self, event: ev.ClientEvent, event_id: str | None, origin: Origin) -> None:
        assert self._session
        if isinstance(event, ev.Audio):
            self.side_channels.share(fx.Heard(event.pcm))
            event = ev.Audio(bytes(len(event.pcm))) if self._session.is_muted else event
        elif isinstance(event, ev.AddItem | ev.AudioItem | ev.Respond):
            event = replace(event, origin=origin)
        elif (
            isinstance(event, ev.Configure) and event.model and (stays := self.lease.cannot_move(event.model))
        ):
            event = replace(event, model=UNSET, left_out=(*event.left_out, stays))
        try:
            event = self.state.rights.allowed_part(event, origin, self._session.conversation, self.notify)
        except CallError as refusal:
            self.notify(fx.Problem(refusal.code, refusal.message, refusal.param, event_id))
            return
        self._handle(self._mcp.checked(event) if isinstance(event, ev.Configure) else event, event_id, origin)
        if isinstance(event, ev.Configure):
            self._apply_settings()

    def _apply_settings(self) -> None:
        config = self.session.config
        if config.turn_detection and config.turn_detection.eagerness:
            self._judge.model.want()

    def _handle(self, event: ev.Event, event_id: str | None = None, origin: Origin = "caller") -> None:
        if self.is_moving:
            return
        session = self.session
        if self._recorder and not self.ended.is_set():
            self._recorder.received(event)
        for effect in session.handle(event, time.monotonic(), event_id):
            if isinstance(effect, fx.ClientUpdate):
                self.notify(
                    self.media.add_to(effect) if isinstance(effect, fx.UnitReport) else effect, origin
                )
            elif isinstance(effect, fx.Reconnect):
                if not effect.same_slot:
                    self.reporter.set_on_worker(False)
                self._worker.reconnect(effect)
            elif isinstance(effect, fx.ToCompanion):
                self._companion.send(effect)
            elif isinstance(effect, fx.ListTools | fx.RunTool):
                self._mcp.send(effect)
            elif isinstance(effect, fx.JudgeTurn):
                self._judge.ask(effect)
            elif isinstance(effect, fx.DropVerdict):
                self._judge.drop()
            else:
                if self._recorder:
                    self._recorder.observe(effect)
                if not isinstance(effect, fx.Cut):
                    self._worker.send(effect)
        self.intake.missing_samples = min(session.missing_samples, RECORDED_PIECE if self._recorder else RATE)
        self._alarm.set(session.wake_at)
        self._progress.set()

    async def _tick(self) -> None:
        for ticks in itertools.count():
            if ticks * TICK_S % CHECKPOINT_S < TICK_S:
                self._bill(None)
            await asyncio.sleep(TICK_S)
            if self._session:
                self._handle(ev.Tick(is_reading=self.media.files_in_hand > 0))

    def _while_waiting(self, update: fx.ClientUpdate) -> None:
        self._placed.set()
        if not self._session:  # A call that is only moving to another worker is not told of the queue.
            self.notify(update)

    def _from_worker(self, event: ev.Event) -> None:
        self._session = self._session or self._new_session()
        if isinstance(event, ev.WorkerReady):
            event = replace(event, companion_offer=self._companion.offer(event.capabilities))
        # Ordinary answers are the only events whose effect does not depend on what the user has just said.
        if not isinstance(event, Done | Output | ev.WorkerReady) or (
            isinstance(event, Output) and event.speak_up
        ):
            self.hear(self.intake.drain())
        self._handle(event)
        if isinstance(event, ev.WorkerReady):
            self.reporter.set_on_worker(not (self.ended.is_set() or self.is_moving))
            self.media.reset(self._session.image_budget)
        for held in self.state.pending.release():
            self._from_client(*held)
        self._placed.set()
