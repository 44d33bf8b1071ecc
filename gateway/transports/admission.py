"""Starts a call on the terms of the key or secret that asks for it, whatever the transport."""

from typing import Any

from msgspec import UNSET

from duplex import effects as fx
from duplex import events as ev
from duplex.errors import Refusal
from gateway.base.reasons import reason_for
from gateway.calls.call import Call
from gateway.calls.lock import Lock
from gateway.calls.registry import CallRegistry
from gateway.dialects.base import Dialect
from gateway.pool.store import StoreError
from gateway.protocols.inline import Sound
from gateway.transports.credentials import MAX_SECRET_LIFETIME_S, Permit


async def start_call(
    registry: CallRegistry, dialect: Dialect, permit: Permit, offered: dict[str, Any] | None = None
) -> tuple[Call, list[ev.ClientEvent | fx.ClientUpdate]]:
    """The call, and its first events, which pass any lock. `offered` is the session of a WebRTC offer."""
    session = permit.unexpired().session or {}
    if permit.is_locked:
        dialect.model = session.get("model") or dialect.model
    else:
        session = session | (offered or {})
    opening = [event for event in dialect.opening(session) if not isinstance(event, Sound)]
    if permit.is_for_one_call and permit.secret_id:
        await _spend(registry, permit.secret_id)
    call = registry.start_call(dialect.call_id, dialect.model, permit.key_id)
    call.secret_id = permit.secret_id
    if permit.is_locked:
        settings = next(
            (each for each in opening if session and isinstance(each, ev.Configure)), ev.Configure()
        )
        call.lock = Lock(settings.turn_detection is not UNSET, settings.speaks is not UNSET)
    return call, opening


async def _spend(registry: CallRegistry, secret_id: str) -> None:
    try:
        is_first = await registry.pool.store.spend(secret_id, MAX_SECRET_LIFETIME_S)
    except StoreError as error:
        raise Refusal("store_unavailable", reason_for("store_unavailable").message) from error
    if not is_first:
        raise Refusal("invalid_api_key", "the client secret is for one call, and has been used", "used")
