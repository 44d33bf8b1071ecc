"""A draining gateway hands each resumable call to another, where its client resumes it.

The other gateway is first asked whether it could take the call, which goes on undisturbed if not. Then the
call is frozen and sent. Each attempt has a higher number than the last, and the store lets only the highest
keep the call's ticket. So if an answer is lost and two gateways have the call, one of them soon drops it.
"""

import asyncio
import hmac
import logging
import random
import secrets
import time
from contextlib import suppress
from typing import cast

import httpx
from msgspec.structs import replace
from starlette.requests import Request

from duplex.effects import Notice
from duplex.errors import CallError
from gateway.access.credentials import token_of
from gateway.base.http import read_body
from gateway.base.logs import current_call
from gateway.base.reasons import reason_for
from gateway.base.tenants import Tenant
from gateway.calls.registry import CallRegistry
from gateway.dialects.choice import Resumable
from gateway.moves.saved_call import MAX_BYTES, VERSION, SavedCall
from gateway.pool.lease import UNDER_WAY
from gateway.pool.store import RENEW_S, StoreError
from gateway.pool.valkey import Adopter, ValkeyStore
from gateway.transports.forwarding import Forwarder
from gateway.transports.resumption import Resumables
from gateway.transports.websocket.resumable import ResumableSocket

log = logging.getLogger(__name__)

PATH = "/internal/adopt"
# A move reopens the model, so it waits for a quiet moment: this long at most, and half of the drain.
QUIET_WITHIN_S = 10
RETRY_S = 0.5
TRIES_WHILE_FROZEN = 3
MAX_AT_ONCE = 32


class Mover:
    def __init__(self, registry: CallRegistry, resumables: Resumables, forwarder: Forwarder) -> None:
        store = registry.pool.store
        self._store = store if isinstance(store, ValkeyStore) and registry.pool.own_url else None
        self._own = Adopter(secrets.token_urlsafe(24), registry.pool.own_url or "")
        self._registry = registry
        self._resumables = resumables
        self._forwarder = forwarder
        self._adopters: list[Adopter] = []
        self._at_once = asyncio.Semaphore(MAX_AT_ONCE)

    async def run(self) -> None:
        """The list is kept fresh all the time, because the store may be down when a drain begins."""
        while self._store:
            await self._find_adopters()
            await asyncio.sleep(RENEW_S)

    async def _find_adopters(self) -> None:
        with suppress(StoreError):
            if self._store:
                self._adopters = await self._store.adopters(self._own, not self._registry.draining)

    # The gateway that drains.

    async def drain(self, timeout_s: float) -> None:
        if timeout_s and not self._adopters:
            await self._find_adopters()
        # A queued client has shown that it can follow only if it has acknowledged an event.
        moves = {
            held.call.id: self._move(held, min(QUIET_WITHIN_S, timeout_s / 2))
            for held in self._resumables.by_id.values()
            if self._store and timeout_s and (held.call.admitted or held.acknowledges)
        }
        await self._registry.drain(timeout_s, moves)

    async def _move(self, held: ResumableSocket, patience_s: float) -> None:
        """Until the call has moved or ended."""
        current_call.set(held.call.names)
        if not self._adopters:
            self._registry.warn_of_drain(held.call)
        while not self._adopters:
            await asyncio.sleep(0.1)
        message = f"The call moves to another gateway within {patience_s:g} s."
        held.call.notify(Notice("server_moving", message, patience_s))
        impatient_at, is_warned = time.monotonic() + patience_s, False

        def may_move() -> bool:
            return not held.has_client or held.call.is_quiet() or time.monotonic() > impatient_at

        while not held.call.ended.is_set():
            await asyncio.sleep(0.1)  # The first time, so that the notice is on its way.
            async with self._at_once:
                if not may_move():
                    continue
                if willing := await self._find_willing(held):
                    if not may_move():
                        continue
                    held = await self._hand_over(held, willing)
            if not (is_warned or held.call.ended.is_set()) and time.monotonic() > impatient_at:
                log.warning("no other gateway has taken the call yet")
                self._registry.warn_of_drain(held.call)
                is_warned = True
            await asyncio.sleep(RETRY_S)

    async def _find_willing(self, held: ResumableSocket) -> list[Adopter]:
        """The first gateway that could take the call, and after it those that were not asked."""
        others = random.sample(self._adopters, len(self._adopters))
        try:
            state = self.save(held)
        except Exception:
            log.exception("the call cannot be saved")
            return []
        while others and not await self._post(others[0], "check", state):
            del others[0]
        return others

    async def _hand_over(self, held: ResumableSocket, others: list[Adopter]) -> ResumableSocket:
        """Returns the call as it goes on here, or else the one that has ended."""
        call, reason = held.call, "internal_error"
        if not await held.freeze():
            return held
        try:
            state, moves = self.save(held), call.lease.ticket.moves
            reason = "server_shutdown"
            await call.unlinked()
            # From here on, another gateway may have it. If none has, its last checkpoint becomes its bill.
            reason = "moved"
            for other in others[:TRIES_WHILE_FROZEN]:
                if call.ended.is_set() or await self._post(other, f"moves={(moves := moves + 1)}", state):
                    return held
            return held if call.ended.is_set() else await self.adopt(state, moves + 1, call.tenant)
        except Exception:
            log.exception("the call could not be moved")
            return held
        finally:
            call.end(reason)

    async def _post(self, other: Adopter, query: str, state: bytes) -> bool:
        try:
            answer = await self._forwarder.post(f"{other.url}{PATH}?{query}", other.token, state)
            failure = None if answer.is_success else answer.text[:300]
        except httpx.HTTPError as error:
            failure = type(error).__name__
        if failure is not None:
            log.info("a gateway did not take the call", extra={"fields": {"url": other.url, "why": failure}})
        return failure is None

    def save(self, held: ResumableSocket) -> bytes:
        assert held.journal
        call = held.call
        ticket = replace(call.lease.ticket, priority=UNDER_WAY) if call.admitted else call.lease.ticket
        return SavedCall(VERSION, call.state, ticket, cast(Resumable, held.dialect), held.journal).encode()

    # The gateway that takes over.

    async def receive(self, request: Request) -> None:
        if not (self._store and hmac.compare_digest(token_of(request).encode(), self._own.token.encode())):
            raise CallError("invalid_api_key", "only a gateway that shares the store may hand over a call")
        state, moves = await read_body(request, MAX_BYTES), request.query_params.get("moves", "")
        if self._registry.draining or not self._registry.pool.store_reachable:
            code = "server_draining" if self._registry.draining else "store_unavailable"
            raise CallError(code, reason_for(code).message)
        if moves.isdecimal():
            await self.adopt(state, int(moves))
        else:
            self._accept(SavedCall.decode(state))

    async def adopt(self, state: bytes, moves: int, own: Tenant | None = None) -> ResumableSocket:
        """`own` is the tenant of a call from this gateway that no other would take."""
        saved = SavedCall.decode(state)
        ticket, tenant = replace(saved.ticket, moves=moves), own or self._accept(saved)
        call = await self._registry.adopt_call(saved.state, ticket, tenant, is_own=bool(own))
        held = self._resumables.hold(call, saved.dialect, saved.journal)
        self._registry.spawn(held.await_client())
        return held

    def _accept(self, saved: SavedCall) -> Tenant:
        if not (tenant := self._registry.tenants.with_id(saved.ticket.key)):
            raise CallError("invalid_value", "this gateway does not know the call's tenant")
        if saved.state.session.call.config.turn_detection and not self._registry.make_meter:
            raise CallError("invalid_value", "this gateway has no voice detection")
        return tenant
