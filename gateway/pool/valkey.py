"""The store that several machines share: Valkey or Redis."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any, TypeVar

import msgspec
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from gateway.base.errors import UserError
from gateway.pool.store import (
    LEASE_S,
    RENEW_S,
    Group,
    Listing,
    StoreError,
    Ticket,
    TicketStatus,
    Use,
    holders_first,
)

T = TypeVar("T")

PREFIX = "duplex-gateway:1"
TIMEOUT_S = 1
# For a moving call's state: to be written or read, and to be kept.
PARKING_S, PARKED_S = 3, 30
# A store that has heard from nobody for SILENCE_S may have lost its data. It then admits nobody for GRACE_S,
# which gives every gateway time to renew its tickets.
SILENCE_S = 2.5 * RENEW_S
GRACE_S = 3 * RENEW_S


class ValkeyStore:
    def __init__(self, url: str, clock: Callable[[], float] | None = None) -> None:
        """Time is the server's, so that the machines' clocks need not agree."""
        try:
            self._client = Redis.from_url(
                url.replace("valkey", "redis", url.startswith("valkey")),
                socket_timeout=None,  # Its own deadline can swallow a cancellation on Python 3.11.
                retry=Retry(NoBackoff(), 1),  # Every request may be repeated.
            )
            # Only this checks the URL's options.
            self._client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError) as error:
            raise UserError(
                "--store takes redis://[:PASSWORD@]HOST:PORT[/DB], or rediss:// for TLS and the ssl_ options"
            ) from error
        self._script = self._client.register_script(files(__package__).joinpath("ledger.lua").read_bytes())
        self._clock = clock

    async def register_workers(self, listings: Sequence[Listing]) -> None:
        await self._run("offer", object, offers=list(map(_for_lua, listings)))

    async def withdraw(self, url: str) -> None:
        await self._run("withdraw", object, url=url)

    async def sync(self, tickets: Sequence[Ticket]) -> list[TicketStatus]:
        statuses = await self._run(
            "sync", dict[str, TicketStatus], tickets=list(map(_for_lua, holders_first(tickets)))
        )
        return [statuses[ticket.id] for ticket in tickets]

    async def release(self, ticket_id: str) -> None:
        await self._run("release", object, id=ticket_id)

    async def owner(self, ticket_id: str) -> str | None:
        return (await self._run("owner", dict[str, str], id=ticket_id)).get("owner") or None

    async def calls_of(self, key: str) -> list[str]:
        return list((await self._run("calls", dict[str, str], key=key)).values())

    async def offer_to_adopt(self, own_url: str) -> None:
        """Renew this as often as a ticket."""
        await self._run("gateways", object, url=own_url)

    async def adopters(self, own_url: str) -> list[str]:
        """The other gateways that would take a call. This one no longer will."""
        return list(await self._run("gateways", dict[str, bool], url=own_url, leaving=True))

    async def park(self, token: str, state: bytes) -> None:
        async with _deadline(PARKING_S):
            await self._client.set(f"{PREFIX}:parked:{token}", state, ex=PARKED_S)

    async def unpark(self, token: str) -> bytes | None:
        """Only the first to ask gets it."""
        async with _deadline(PARKING_S):
            state = await self._client.getdel(f"{PREFIX}:parked:{token}")
        return state if isinstance(state, bytes) else None

    async def spend(self, secret_id: str, age_s: float, keep_s: int) -> Use:
        mark = secrets.token_hex(8)  # A request that is repeated finds its own mark.
        return (await self._run("spend", list[Use], id=secret_id, age_s=age_s, keep_s=keep_s, mark=mark))[0]

    async def refund(self, secret_id: str) -> None:
        async with _deadline():
            await self._client.delete(f"{PREFIX}:spent:{secret_id}")

    async def groups(self) -> dict[str, Group]:
        return await self._run("groups", dict[str, Group])

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _run(self, operation: str, answer: type[T], **fields: Any) -> T:
        times = {"lease_s": LEASE_S, "grace_s": GRACE_S, "silence_s": SILENCE_S}
        request = {"op": operation, **fields, **times} | ({"now": self._clock()} if self._clock else {})
        async with _deadline():
            reply = await self._script([PREFIX], [msgspec.json.encode(request)])
        return msgspec.json.decode(reply, type=answer)


def _for_lua(entry: Listing | Ticket) -> dict[str, Any]:
    """In Lua a JSON null is not nil, so empty fields are left out."""
    return {name: value for name, value in msgspec.structs.asdict(entry).items() if value is not None}


@asynccontextmanager
async def _deadline(seconds: float = TIMEOUT_S) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except (RedisError, OSError) as error:
        raise StoreError(str(error) or "it did not answer in time") from error
