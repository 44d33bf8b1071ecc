"""The calls of one gateway process. It owns their tasks, so a call can outlive its connection."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from duplex.context import Context
from duplex.effects import Notice
from duplex.errors import CallError
from duplex.input.turn_detector import VoiceMeter
from duplex.session import Session
from duplex.state import SessionState
from gateway.base.mcp_spec import parse_servers
from gateway.base.metrics import Metrics
from gateway.base.settings import Settings
from gateway.base.tasks import Job, in_background
from gateway.base.tenants import Tenant, Tenants
from gateway.base.worker_spec import parse_spec
from gateway.calls.call import Call
from gateway.calls.companion_connection import CompanionConnection
from gateway.calls.mcp_requests import McpRequests
from gateway.calls.media_work import MediaWork
from gateway.calls.rights import Rights
from gateway.calls.state import CallState
from gateway.calls.stats import CallStats
from gateway.calls.turn_judge import TurnJudge, TurnModel
from gateway.calls.worker_connection import WorkerConnection
from gateway.links.base import LinkOptions
from gateway.links.companion import Companion
from gateway.models.silero import Silero, packaged_model
from gateway.pool.lease import Lease
from gateway.pool.pool import Pool
from gateway.pool.store import StoreError, Ticket
from gateway.recording.archive import Archive
from gateway.recording.recorder import Recorder
from gateway.reporting.account import Account
from gateway.reporting.reporter import Reporter
from gateway.reporting.traces import CallTrace
from gateway.reporting.webhooks import Webhooks
from gateway.rtc.ice import Ice

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

log = logging.getLogger(__name__)


class CallRegistry:
    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        metrics: Metrics,
        archive: Archive | None,
        tasks: asyncio.TaskGroup,
        tenants: Tenants,
        webhooks: Webhooks | None = None,
        tracer: "Tracer | None" = None,
        companion: Companion | None = None,
    ) -> None:
        self.settings = settings
        self.pool = pool
        self.metrics = metrics
        self.calls: dict[str, Call] = {}
        self.tenants = tenants
        self.forwarded = 0  # Sockets that pass through this process to a call in another.
        self.drains_at: float | None = None  # When the drain ends.
        self._webhooks = webhooks
        self._tracer = tracer
        self.ice = Ice(settings.host, settings.ice_port_range, settings.ice_public_ip, settings.ice_servers)
        self.archive = archive
        self._tasks = tasks
        vad_model = settings.vad_model or packaged_model()
        self.make_meter: Callable[[], VoiceMeter] | None = (
            Silero(vad_model).gated_meter if vad_model else None
        )
        self._mcp = parse_servers(settings.mcp)
        self._companion = companion or Companion("off", LinkOptions())
        pool.workers.on_ready = lambda model: self._companion.prepare(model, self.make_meter is not None)
        self._turn_model = TurnModel(settings.turn_model)
        if any(parse_spec(text).target == "cascade" for text in settings.workers):
            self._turn_model.want()  # The page will use it, and the cascade's models come from the hub too.

    @property
    def ready(self) -> bool:
        return self.pool.ready and not self.draining

    @property
    def draining(self) -> bool:
        return self.drains_at is not None

    def start_call(
        self,
        account: Account,
        rights: Rights,
        model: str | None,
        tenant: Tenant,
        longest_s: float | None,
        is_webrtc: bool = False,
        record: bool | None = None,
    ) -> Call:
        limits = self.settings.limits
        shortest_s = min(
            filter(None, (limits.max_duration_s, tenant.max_duration_s, longest_s)), default=None
        )
        wishes = record, tenant.record, not self.settings.record_opt_in
        limits = replace(
            limits,
            max_duration_s=shortest_s,
            transport_plays=is_webrtc,
            is_recorded=self.archive is not None and next(each for each in wishes if each is not None),
            mcp_servers=tuple(filter(tenant.may_use, self._mcp)),
        )
        account.model = model if model in self.pool.models else None
        state = CallState(
            account, SessionState(Context(account.id, limits)), rights, is_connected=not is_webrtc
        )
        call = self._begin(state, Lease(self.pool, account.id, model, tenant), tenant)
        if self.draining:
            call.fail("server_draining")
        return call

    async def adopt_call(self, state: CallState, ticket: Ticket, tenant: Tenant, is_own: bool) -> Call:
        """The store decides who has a call, unless it `is_own` and no other gateway would take it."""
        if (known := self.pool.lease_of(ticket.id)) and known.ticket.moves >= ticket.moves:
            raise CallError("moved", "a later attempt to move this call came first")
        if not is_own and (stale := self.calls.get(ticket.id)):
            stale.end("moved")
        lease = Lease(self.pool, ticket.id, None, tenant)
        try:
            waited_s = 0 if state.is_admitted else state.account.waited_s
            if not (await lease.take_over(ticket, waited_s) or is_own):
                raise CallError("store_unavailable", "the store did not give this gateway the call")
        except BaseException:
            lease.let_go()
            raise
        return self._begin(state, lease, tenant)

    async def settled(self, call_id: str) -> Call | None:
        """The call, if it goes on in this process. One that is on its way to another is waited for."""
        while (call := self.calls.get(call_id)) and call.is_moving and not call.ended.is_set():
            await call.ended.wait()
        return None if call and call.ended.is_set() else call

    async def drain(self, timeout_s: float, moves: Mapping[str, Job] = {}) -> None:
        """`moves` try to hand those calls to other gateways meanwhile."""
        self.drains_at = time.monotonic() + timeout_s
        for call in self.calls.values():
            if call.id not in moves and (timeout_s or not call.admitted):
                self.warn_of_drain(call)
        async with in_background(*moves.values()):
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while self.calls or self.forwarded:
                        await asyncio.sleep(0.05)
        for call in self.calls.values():
            call.end("server_shutdown")
        await asyncio.sleep(0.05)  # Time for the transports to say so.

    def warn_of_drain(self, call: Call) -> None:
        """A queued caller is better off at another gateway, so it is sent away."""
        if not call.admitted:
            call.fail("server_draining")
        left_s = round(max(0.0, (self.drains_at or 0) - time.monotonic()), 1)
        call.notify(
            Notice("server_draining", f"The gateway shuts down in {left_s:g} s at the latest.", left_s)
        )

    def spawn(self, job: Job) -> None:
        """`job` must end when its call does."""
        self._tasks.create_task(_contained(job))

    def _begin(self, state: CallState, lease: Lease, tenant: Tenant) -> Call:
        account, saved = state.account, state.session
        stats, media = CallStats(self.metrics, account), MediaWork(self.settings.image_budget)
        trace = CallTrace(self._tracer, account) if self._tracer else None
        is_recorded = saved.call.limits.is_recorded
        position = saved.user.position if state.is_admitted else 0
        call = self.calls[account.id] = Call(
            state,
            lambda: Session(saved, time.monotonic() - saved.call.now, self.make_meter),
            WorkerConnection(lease, media, stats, state.is_admitted),
            CompanionConnection(self._companion, self.make_meter is not None, media),
            McpRequests(self._mcp, tenant, state.mcp_tokens),
            media,
            TurnJudge(self._turn_model),
            stats,
            Reporter(
                account, tenant, lease.ticket.moves, self.metrics, lease.set_listing, self._webhooks, trace
            ),
            Recorder(self.archive, account, position) if self.archive and is_recorded else None,
        )
        self.spawn(self._run(call))
        return call

    async def _run(self, call: Call) -> None:
        try:
            await call.run()
        finally:
            if self.calls.get(call.id) is call:  # A call that no other gateway took is back as a new object.
                del self.calls[call.id]
        # One call means one in which the caller has reached a model.
        rights, was_served = call.state.rights, call.admitted and call.state.is_connected
        if rights.is_one_call and rights.secret_id and not was_served and call.end_reason != "moved":
            with suppress(StoreError):
                await self.pool.store.refund(rights.secret_id)


async def _contained(job: Job) -> None:
    try:
        await job
    except Exception:
        log.exception("a call hit a bug in the gateway; the others go on")
