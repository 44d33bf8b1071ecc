"""A draining gateway hands each resumable call to another, where its client resumes it.

The call's state goes by way of the store, under a random token. The other gateway is sent only that token,
so it trusts nothing but the store.
"""

import asyncio
import logging
import random
import secrets
import time
from contextlib import suppress
from typing import Any, cast

import msgspec

from duplex.effects import Notice
from duplex.errors import Refusal
from duplex.session import Session
from duplex.state import SessionState
from duplex_codecs.pcm import AudioFormat
from duplex_codecs.stream import AudioEncoder
from gateway.base.logs import current_call
from gateway.base.tasks import in_background
from gateway.calls import pictures
from gateway.calls.registry import CallRegistry
from gateway.calls.rights import Rights
from gateway.dialects.choice import Resumable
from gateway.pool.store import RENEW_S, StoreError
from gateway.pool.valkey import ValkeyStore
from gateway.reporting.account import Account
from gateway.transports.forwarding import Forwarder
from gateway.transports.resumption import Resumables
from gateway.transports.websocket.journal import Journal
from gateway.transports.websocket.resumable import ResumableSocket

log = logging.getLogger(__name__)

# Raise it when a saved call would be misread. A new field with a default does not need that.
VERSION = 1
PATH = "/internal/adopt"
MAX_BYTES = 64 << 20
# A move reopens the model, so it waits for a quiet moment: this long at most, and half of the drain.
QUIET_WITHIN_S = 10
MAX_AT_ONCE = 8
GATEWAYS_TRIED = 3


class SavedCall(msgspec.Struct, kw_only=True):
    version: int = VERSION
    account: Account
    tenant_id: str
    rights: Rights
    group: str
    order: int
    session: SessionState
    age_s: float
    dialect: Resumable
    journal: Journal


def _encode_part(part: Any) -> object:
    return part.target if isinstance(part, AudioEncoder) else pictures.saved(part)


def _decode_part(_: type, saved: object) -> AudioEncoder:
    return AudioEncoder(msgspec.convert(saved, AudioFormat))


class Mover:
    def __init__(self, registry: CallRegistry, resumables: Resumables, forwarder: Forwarder) -> None:
        store = registry.pool.store
        self._store = store if isinstance(store, ValkeyStore) and registry.pool.own_url else None
        self._own_url = registry.pool.own_url or ""
        self._registry = registry
        self._resumables = resumables
        self._forwarder = forwarder
        self._adopters: list[str] = []
        self._turns = asyncio.Semaphore(MAX_AT_ONCE)

    async def run(self) -> None:
        """Keeps the store told whether this gateway takes calls, and learns of others while it drains."""
        while self._store:
            with suppress(StoreError):
                if self._registry.draining:
                    self._adopters = await self._store.adopters(self._own_url)
                else:
                    await self._store.offer_to_adopt(self._own_url)
            await asyncio.sleep(RENEW_S)

    async def drain(self, timeout_s: float) -> None:
        with suppress(StoreError):
            self._adopters = await self._store.adopters(self._own_url) if self._store else []
        movable = [
            held
            for held in self._resumables.by_id.values()
            if held.call.admitted and self._store and timeout_s
        ]
        moves = (self._move_when_quiet(held, min(QUIET_WITHIN_S, timeout_s / 2)) for held in movable)
        async with in_background(*moves):
            await self._registry.drain(timeout_s, {held.call.id for held in movable if self._adopters})

    async def take(self, token: str) -> None:
        """Adopt the call that another gateway has left in the store."""
        state = None
        with suppress(StoreError):
            state = (
                await self._store.unpark(token[:100]) if self._store and not self._registry.draining else None
            )
        if state is None:
            raise Refusal("invalid_api_key", "no call waits to be adopted under this token")
        try:
            await self.adopt(state)
        except ValueError as error:
            raise Refusal("invalid_value", f"cannot adopt the call: {error}") from error

    async def save(self, held: ResumableSocket) -> bytes | None:
        """The call stands still from here on, and must be ended as `moved`. None if it is over anyway."""
        call, dialect = held.call, held.dialect
        if not (held.journal and await held.freeze()):
            return None
        saved = SavedCall(
            account=call.reporter.account,
            tenant_id=call.tenant.id,
            rights=call.rights,
            group=call.lease.ticket.group,
            order=call.lease.ticket.order or 0,
            session=call.session.state,
            age_s=time.monotonic() - call.session.started_at,
            dialect=cast(Resumable, dialect),
            journal=held.journal,
        )
        await call.unlinked()
        return None if call.ended.is_set() else msgspec.msgpack.encode(saved, enc_hook=_encode_part)

    async def adopt(self, state: bytes, own: ResumableSocket | None = None) -> ResumableSocket:
        """Raises `ValueError` if this gateway cannot. `own` is the call here that nobody else would take."""
        saved, registry = msgspec.msgpack.decode(state, type=SavedCall, dec_hook=_decode_part), self._registry
        if saved.version != VERSION:
            raise ValueError(f"it has version {saved.version}, and this release reads {VERSION}")
        if not (tenant := own.call.tenant if own else registry.tenants.with_id(saved.tenant_id)):
            raise ValueError("this gateway does not know its tenant")
        session = Session(saved.session, time.monotonic() - saved.age_s, registry.make_meter)
        if session.config.turn_detection and not registry.make_meter:
            raise ValueError("this gateway has no voice detection")
        call = await registry.adopt_call(saved.account, tenant, session, saved.group, saved.order)
        call.rights = saved.rights
        registry.spawn((held := self._resumables.hold(call, saved.dialect, saved.journal)).await_client())
        return held

    async def _move_when_quiet(self, held: ResumableSocket, patience_s: float) -> None:
        call = held.call
        current_call.set(call.names)
        while not self._adopters:
            await asyncio.sleep(0.1)
        call.notify(
            Notice("server_moving", f"The call moves to another gateway within {patience_s:g} s.", patience_s)
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                await asyncio.sleep(0.1)  # So that the notice is on its way first.
                while held.has_client and not (call.is_quiet() or call.ended.is_set()):
                    await asyncio.sleep(0.1)
        async with self._turns:
            try:
                if (state := await self.save(held)) and not await self._hand_over(state):
                    log.warning("no other gateway took the call, so it stays until the drain ends")
                    self._registry.warn_of_drain((await self.adopt(state, own=held)).call)
                if state:
                    call.end("moved")
            finally:
                if call.is_moving:
                    call.end("server_shutdown")

    async def _hand_over(self, state: bytes) -> bool:
        assert self._store
        others = random.sample(self._adopters, min(len(self._adopters), GATEWAYS_TRIED))
        for other in others if len(state) <= MAX_BYTES else ():
            with suppress(StoreError):
                await self._store.park(token := secrets.token_urlsafe(24), state)
                is_taken = await self._forwarder.post(other + PATH, token)
                # If the answer was lost, the other has the call exactly if the state is gone.
                if is_taken or (await self._store.unpark(token) is None and is_taken is None):
                    return True
        return False
