"""The calls of one gateway process. It owns their tasks, so a call can outlive its connection."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from duplex.effects import Notice
from duplex.input.turns import VoiceMeter
from duplex.session import Session
from gateway.base.metrics import Metrics
from gateway.base.settings import Settings
from gateway.base.tasks import Job
from gateway.base.worker_spec import parse_spec
from gateway.calls.call import Call
from gateway.calls.media_work import MediaWork
from gateway.calls.stats import CallStats
from gateway.calls.turn_judge import TurnJudge, TurnModel
from gateway.calls.worker_connection import WorkerConnection
from gateway.models.silero import Silero, packaged_model
from gateway.pool.pool import Lease, Pool
from gateway.recording.archive import Archive
from gateway.recording.recorder import Recorder
from gateway.rtc.ice import Ice

log = logging.getLogger(__name__)


class CallRegistry:
    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        metrics: Metrics,
        archive: Archive | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.settings = settings
        self.pool = pool
        self.metrics = metrics
        self.calls: dict[str, Call] = {}
        self.draining = False
        self.ice = Ice(settings.host, settings.ice_port_range, settings.ice_public_ip, settings.ice_servers)
        self._archive = archive
        self._tasks = tasks
        vad_model = settings.vad_model or packaged_model()
        self._make_meter = Silero(vad_model).gated_meter if vad_model else None
        self._turn_model = TurnModel(settings.turn_model)
        if any(parse_spec(text).target == "cascade" for text in settings.workers):
            self._turn_model.want()  # The page will use it, and the cascade's models come from the hub too.

    @property
    def ready(self) -> bool:
        return self.pool.ready and not self.draining

    def start_call(self, call_id: str, model: str | None, key_id: str) -> Call:
        lease = Lease(self.pool, call_id, model, key_id, self.settings.calls_per_key or 0)
        call = self.calls[call_id] = new_call(
            lease, self.settings, self.metrics, self._make_meter, self._archive, self._turn_model
        )
        if self.draining:
            call.fail("server_draining")
        self.spawn(self._run(call))
        return call

    async def drain(self, timeout_s: float) -> None:
        self.draining = True
        for call in self.calls.values():
            if not call.admitted:
                call.fail("server_draining")
            elif timeout_s:
                call.notify(
                    Notice(
                        "server_draining",
                        f"The gateway shuts down in {timeout_s:g} s at the latest.",
                        timeout_s,
                    )
                )
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.calls:
                    await next(iter(self.calls.values())).ended.wait()
                    await asyncio.sleep(0.05)
        for call in self.calls.values():
            call.end("server_shutdown")
        await asyncio.sleep(0.05)  # Time for the transports to say so.

    def spawn(self, job: Job) -> None:
        """`job` must end when its call does."""
        self._tasks.create_task(_contained(job))

    async def _run(self, call: Call) -> None:
        try:
            await call.run()
        finally:
            del self.calls[call.id]


async def _contained(job: Job) -> None:
    try:
        await job
    except Exception:
        log.exception("a call hit a bug in the gateway; the others go on")


def new_call(
    lease: Lease,
    settings: Settings,
    metrics: Metrics,
    make_meter: Callable[[], VoiceMeter] | None = None,
    archive: Archive | None = None,
    turn_model: TurnModel | None = None,
) -> Call:
    call_id, stats, media = lease.ticket.id, CallStats(metrics), MediaWork(settings.image_budget)
    return Call(
        lambda: Session(call_id, settings.limits, time.monotonic(), make_meter),
        WorkerConnection(lease, media, stats),
        media,
        TurnJudge(turn_model or TurnModel("")),
        stats,
        Recorder(archive, call_id) if archive else None,
    )
