"""One call's place: in the queue, then on a worker, then perhaps on another."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from duplex.effects import ClientUpdate, Notice, Queued, Unsupported
from duplex.errors import CallError
from gateway.base.reasons import reason_for
from gateway.base.tasks import race
from gateway.base.tenants import ANYONE, HIGHEST_PRIORITY, Tenant
from gateway.links.base import WorkerEndpoint
from gateway.pool.pool import Pool
from gateway.pool.store import RENEW_S, StoreError, Ticket, TicketStatus

# A caller hears of their place in the queue at most this often.
POSITION_UPDATE_S = 1.0
# A call that has had a slot goes before every new one.
UNDER_WAY = HIGHEST_PRIORITY + 1


class Lease:
    def __init__(self, pool: Pool, call_id: str, model: str | None, tenant: Tenant = ANYONE) -> None:
        self.ticket = Ticket(
            call_id,
            "",
            pool.settings.max_waiting,
            tenant.id,
            tenant.calls or 0,
            owner=pool.own_url or "",
            priority=tenant.priority,
        )
        self._entered_at, self._overtaken = time.monotonic(), 0
        self._pool = pool
        self._model = model
        self._status: TicketStatus | None = None
        self._told_at, self._had_workers = 0.0, False
        self._spare: Lease | None = None  # A slot on another worker, while this one's is retired.
        self._moved = asyncio.Event()
        self._granted_at: float | None = None
        self._waited_s = 0.0  # At another gateway.
        self.superseded = asyncio.Event()  # Another gateway has the call.

    def update(self, status: TicketStatus) -> None:
        """The pool calls this at every poll, so a change of position that is held back is sent later."""
        if status.refusal == "moved":
            self.superseded.set()
            return
        told, now = self._status, time.monotonic()
        is_due = told and status.position != told.position and now - self._told_at >= POSITION_UPDATE_S
        had_workers, self._had_workers = self._had_workers, self._pool.slots_of(self.ticket.group) > 0
        is_due = is_due or had_workers != self._had_workers or bool(self._better_group())
        if is_due or not told or (status.worker, status.refusal) != (told.worker, told.refusal):
            self._overtaken += max(0, status.position - told.position) if told else 0
            self._status, self._told_at = status, now
            self.ticket = replace(self.ticket, order=status.order or None, worker=status.worker)
            self._moved.set()

    @property
    def worker_label(self) -> str:
        return self._pool.workers.label(self.ticket.worker or "")

    async def endpoint(
        self, notify: Callable[[ClientUpdate], None], is_under_way: bool = False
    ) -> WorkerEndpoint:
        """Wait for a slot, and report how the wait is going. A live call has a deadline of its own."""
        pool = self._pool
        if not self.ticket.worker:
            if self.ticket.order is None:
                self.ticket = replace(self.ticket, group=pool.group_for(self._model))
            await pool.enter(self)
            if self.ticket.order is None and not pool.store_reachable:
                raise CallError("store_unavailable", reason_for("store_unavailable").message)
            try:
                async with asyncio.timeout(
                    None if is_under_way else pool.settings.max_wait_s - self._waited_s
                ):
                    await self._wait(notify)
            except TimeoutError:
                lack = (
                    "no slot came free" if pool.slots_of(self.ticket.group) else "no model became available"
                )
                raise CallError("queue_timeout", f"{lack} in {pool.settings.max_wait_s:g} s") from None
        assert self.ticket.worker
        self._waited_s = 0
        self._granted_at = self._granted_at or time.monotonic()
        return pool.workers.endpoint(self.ticket.worker)

    async def reserve_elsewhere(self) -> None:
        """Returns once the call's worker is retired and a slot on another is held for it.

        The call keeps its own slot meanwhile, so draining a worker never puts a live call in the queue.
        """
        workers, own = self._pool.workers, self.ticket.worker or ""
        while True:
            await workers.until(own, is_retired=True)
            if not self._spare:
                self._spare = Lease(self._pool, "", None)
                self._spare.ticket = replace(
                    self.ticket,
                    id=f"{self.ticket.id}+{self.ticket.moves}",
                    key="",
                    about="",
                    worker=None,
                    priority=UNDER_WAY,
                )
            await race(self._spare.endpoint(lambda _: None, True), workers.until(own, is_retired=False))
            if self._spare_worker and workers.is_retired(own):
                return
            await self._drop_spare()
            await asyncio.sleep(
                RENEW_S
            )  # Another gateway may still be listing a worker that is retired here.

    async def take_spare(self) -> None:
        """Between two links: go on with the slot that was reserved, if there is one."""
        if worker := self._spare_worker:
            await self._pool.enter(self, worker)
            await self._drop_spare()

    @property
    def _spare_worker(self) -> str | None:
        worker = self._spare and self._spare.ticket.worker
        return worker if worker and not self._pool.workers.is_retired(worker) else None

    async def _drop_spare(self) -> None:
        if spare := self._spare:
            self._spare = None
            await self._pool.leave(spare)

    def set_listing(self, about: str) -> None:
        """The store gets it with the next renewal."""
        self.ticket = replace(self.ticket, about=about)

    async def take_over(self, ticket: Ticket, waited_s: float) -> bool:
        """Go on with another gateway's ticket. Returns whether the store has taken note of that."""
        self.ticket, self._waited_s = replace(ticket, owner=self.ticket.owner), waited_s
        await self._pool.enter(self)
        return self._status is not None and self._pool.lease_of(ticket.id) is self

    async def is_superseded(self) -> bool:
        """Ask the store now, and not at the next renewal."""
        if self._pool.lease_of(self.ticket.id) is self:
            await self._pool.enter(self)
        return self.superseded.is_set()

    def let_go(self) -> None:
        """Leave the slot to the gateway that has the call now."""
        self._granted_at = None
        self._pool.let_go(self)

    def cannot_move(self, model: str) -> Unsupported | None:
        """What to tell a client that asks for `model` in mid-call, unless that means its own group."""
        with suppress(CallError):
            if self._pool.group_for(model) == self.ticket.group:
                return None
        message = f"a call cannot move to the model {model[:100]!r}; name it in the URL of a new call"
        return Unsupported("model", message, is_error=model in self._pool.models)

    async def move(self) -> None:
        """Give up a worker that has failed. The call goes to the head of the queue."""
        if worker := self.ticket.worker:
            with suppress(StoreError):
                await self._pool.store.withdraw(worker)  # Its next good health check brings it back.
        await self._drop_spare()
        await self._pool.leave(self)
        self.ticket, self._status = replace(self.ticket, worker=None, priority=UNDER_WAY), None

    async def release(self) -> None:
        pool = self._pool
        if self._granted_at:
            held_s = time.monotonic() - self._granted_at
            pool.typical_call_s = 0.8 * (pool.typical_call_s or held_s) + 0.2 * held_s
        await self._drop_spare()
        await pool.leave(self)

    def _better_group(self) -> str:
        is_placed = self.ticket.group or self.ticket.worker or self.ticket.priority == UNDER_WAY
        return "" if is_placed else self._pool.first_named_group(self._model)

    def _estimate_s(self, position: int, slots: int) -> float | None:
        """Callers of a higher priority are taken to go on coming as they have. Then there may be no end."""
        if not (typical_s := self._pool.typical_call_s):
            return None
        per_s = slots / typical_s - self._overtaken / max(
            POSITION_UPDATE_S, time.monotonic() - self._entered_at
        )
        return position / per_s if per_s > 0 else None

    async def _wait(self, notify: Callable[[ClientUpdate], None]) -> None:
        warned = False
        while not self.ticket.worker:
            self._moved.clear()
            if status := self._status:
                if status.refusal:
                    raise CallError(status.refusal, reason_for(status.refusal).message)
                if group := self._better_group():
                    await self._pool.leave(self)
                    self.ticket, self._status = replace(self.ticket, group=group), None
                    await self._pool.enter(self)
                    continue
                slots = self._pool.slots_of(self.ticket.group)
                notify(
                    Queued(status.position, status.length, self._estimate_s(status.position, slots), slots)
                )
                if not slots and not warned:
                    notify(Notice("no_worker_ready", "No model is available. The call connects when one is."))
                warned = not slots
            await self._moved.wait()
