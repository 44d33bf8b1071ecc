"""The calls of one gateway process. It owns their tasks, so a call can outlive its connection."""

import asyncio
import logging
import time
from collections.abc import Callable, Set
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from duplex.context import Context
from duplex.effects import Notice
from duplex.input.turns import VoiceMeter
from duplex.session import Session
from duplex.state import SessionState
from gateway.base.metrics import Metrics
from gateway.base.settings import Settings
from gateway.base.tasks import Job
from gateway.base.tenants import Tenant, Tenants
from gateway.base.worker_spec import parse_spec
from gateway.calls.call import Call
from gateway.calls.media_work import MediaWork
from gateway.calls.stats import CallStats
from gateway.calls.turn_judge import TurnJudge, TurnModel
from gateway.calls.worker_connection import WorkerConnection
from gateway.models.silero import Silero, packaged_model
from gateway.pool.lease import Lease
from gateway.pool.pool import Pool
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
        self._archive = archive
        self._tasks = tasks
        vad_model = settings.vad_model or packaged_model()
        self.make_meter: Callable[[], VoiceMeter] | None = (
            Silero(vad_model).gated_meter if vad_model else None
        )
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
        self, account: Account, model: str | None, tenant: Tenant, longest_s: float | None
    ) -> Call:
        limits = self.settings.limits
        shortest_s = min(
            filter(None, (limits.max_duration_s, tenant.max_duration_s, longest_s)), default=None
        )
        limits = replace(limits, max_duration_s=shortest_s)
        account.model = model if model in self.pool.models else None
        lease = Lease(self.pool, account.id, model, tenant)
        call = self._new_call(
            lease,
            account,
            tenant,
            lambda: Session(SessionState(Context(account.id, limits)), time.monotonic(), self.make_meter),
        )
        if self.draining:
            call.fail("server_draining")
        self.spawn(self._run(call))
        return call

    async def adopt_call(
        self, account: Account, tenant: Tenant, session: Session, group: str, order: int
    ) -> Call:
        lease = Lease(self.pool, account.id, None, tenant)
        call = self._new_call(lease, account, tenant, lambda: session, session.position)
        call.adopt()
        await lease.take_over(group, order)
        self.spawn(self._run(call))
        return call

    async def settled(self, call_id: str) -> Call | None:
        """The call, if it goes on in this process. One that is on its way to another is waited for."""
        while (call := self.calls.get(call_id)) and call.is_moving and not call.ended.is_set():
            await call.ended.wait()
        return None if call and call.ended.is_set() else call

    async def drain(self, timeout_s: float, moving: Set[str] = frozenset()) -> None:
        """The calls that are `moving` to another gateway need no warning."""
        self.drains_at = time.monotonic() + timeout_s
        for call in self.calls.values():
            if not call.admitted:
                call.fail("server_draining")
            elif timeout_s and call.id not in moving:
                self.warn_of_drain(call)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.calls or self.forwarded:
                    await asyncio.sleep(0.05)
        for call in self.calls.values():
            call.end("server_shutdown")
        await asyncio.sleep(0.05)  # Time for the transports to say so.

    def warn_of_drain(self, call: Call) -> None:
        left_s = round(max(0.0, (self.drains_at or 0) - time.monotonic()), 1)
        call.notify(
            Notice("server_draining", f"The gateway shuts down in {left_s:g} s at the latest.", left_s)
        )

    def spawn(self, job: Job) -> None:
        """`job` must end when its call does."""
        self._tasks.create_task(_contained(job))

    def _new_call(
        self,
        lease: Lease,
        account: Account,
        tenant: Tenant,
        new_session: Callable[[], Session],
        position: int = 0,
    ) -> Call:
        stats, media = CallStats(self.metrics, account), MediaWork(self.settings.image_budget)
        trace = CallTrace(self._tracer, account) if self._tracer else None
        call = self.calls[account.id] = Call(
            new_session,
            WorkerConnection(lease, media, stats),
            media,
            TurnJudge(self._turn_model),
            stats,
            Reporter(account, tenant, self.metrics, lease.say, self._webhooks, trace),
            Recorder(self._archive, account.id, tenant.name, position) if self._archive else None,
        )
        return call

    async def _run(self, call: Call) -> None:
        try:
            await call.run()
        finally:
            if self.calls.get(call.id) is call:  # A call that no other gateway took is back as a new object.
                del self.calls[call.id]


async def _contained(job: Job) -> None:
    try:
        await job
    except Exception:
        log.exception("a call hit a bug in the gateway; the others go on")
