"""Starts a call on the terms of the key or secret that asks for it, whatever the transport."""

import time
from typing import Any

from msgspec import UNSET

from duplex import effects as fx
from duplex import events as ev
from duplex.errors import CallError
from gateway.access.credentials import MAX_SECRET_LIFETIME_S, Permit
from gateway.base.reasons import reason_for
from gateway.calls.call import Call
from gateway.calls.lock import Lock
from gateway.calls.registry import CallRegistry
from gateway.calls.rights import Rights
from gateway.dialects.base import Dialect
from gateway.pool.store import StoreError
from gateway.protocols.inline import AudioChunk
from gateway.reporting.account import Account


async def start_call(
    registry: CallRegistry, dialect: Dialect, permit: Permit, offered: dict[str, Any] | None = None
) -> tuple[Call, list[ev.ClientEvent | fx.ClientUpdate]]:
    """The call, and its first events, which pass any lock. `offered` is the session of a WebRTC offer."""
    session = permit.unexpired().session or {}
    terms = permit.terms
    if terms.locked:
        dialect.model = session.get("model") or dialect.model
    else:
        own = {name: value for name, value in (offered or {}).items() if not name.startswith("tool")}
        session = session | (own if terms.backend_tools else offered or {})
    opening = [event for event in dialect.opening(session) if not isinstance(event, AudioChunk)]
    if terms.one_call and permit.secret_id:
        await _spend(registry, permit.secret_id, time.time() - permit.issued_at)
    account = Account(id=dialect.call_id, tenant=permit.tenant.name or None, metadata=terms.metadata)
    lock = None
    if terms.locked:
        settings = next(
            (each for each in opening if session and isinstance(each, ev.Configure)), ev.Configure()
        )
        lock = Lock(settings.turn_detection is not UNSET, settings.speaks is not UNSET)
    rights = Rights(permit.secret_id, terms.one_call, lock, terms.backend_tools)
    longest_s, is_webrtc = terms.max_duration_s, offered is not None
    call = registry.start_call(
        account, rights, dialect.model, permit.tenant, longest_s, is_webrtc, terms.record
    )
    return call, opening


async def _spend(registry: CallRegistry, secret_id: str, age_s: float) -> None:
    try:
        use = await registry.pool.store.spend(secret_id, age_s, MAX_SECRET_LIFETIME_S)
    except StoreError as error:
        raise CallError("store_unavailable", reason_for("store_unavailable").message) from error
    if use != "first":
        why = "has been used" if use == "again" else "was made before a restart, so it may have been used"
        raise CallError("invalid_api_key", f"the client secret is for one call, and {why}", "used")
