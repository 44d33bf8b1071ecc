"""The store that several machines share: Valkey or Redis."""

import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from gateway.base.errors import UserError
from gateway.base.tasks import peer_timeout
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

log = logging.getLogger(__name__)

T = TypeVar("T")

PREFIX = "duplex-gateway:1"
# It must cover the several round trips of a new connection to a slow store.
TIMEOUT_S = 2
# A store that has heard from nobody for SILENCE_S may have lost its data. It then admits nobody for GRACE_S,
# which gives every gateway time to renew its tickets.
SILENCE_S = 2.5 * RENEW_S
GRACE_S = 3 * RENEW_S


class Adopter(NamedTuple):
    token: str  # It takes calls only from those who have read this in the store.
    url: str


class ValkeyStore:
    def __init__(self, url: str, clock: Callable[[], float] | None = None) -> None:
        """Time is the server's, so that the machines' clocks need not agree."""
        try:
            connections = BlockingConnectionPool.from_url(
                url.replace("valkey", "redis", url.startswith("valkey")),
                socket_timeout=None,  # Its own deadline can swallow a cancellation on Python 3.11.
                retry=Retry(NoBackoff(), 1),  # Every request may be repeated.
                # Naming the library and negotiating RESP3 would each cost a new connection a round trip.
                driver_info=None,
                protocol=2,
            )
            # Only this checks the URL's options.
            connections.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError) as error:
            raise UserError(
                "--store takes redis://[:PASSWORD@]HOST:PORT[/DB], or rediss:// for TLS and the ssl_ options"
            ) from error
        self._client = Redis.from_pool(connections)
        self._script = self.script(files(__package__).joinpath("ledger.lua").read_bytes())
        self._clock = clock

    def script(self, lua: bytes) -> Callable[[bytes], Awaitable[bytes]]:
        """It gets the prefix of our keys as KEYS[1], and a request as ARGV[1]."""
        script = self._client.register_script(lua)

        async def run(request: bytes) -> bytes:
            async with _deadline():
                return bytes(await script([PREFIX], [request]))

        return run

    async def register_workers(self, listings: Sequence[Listing]) -> None:
        await self._run("offer", object, offers=list(map(_for_lua, listings)))

    async def withdraw(self, url: str) -> None:
        await self._run("withdraw", object, url=url)

    async def sync(self, tickets: Sequence[Ticket]) -> list[TicketStatus]:
        statuses = await self._run(
            "sync", dict[str, TicketStatus], tickets=list(map(_for_lua, holders_first(tickets)))
        )
        return [statuses[ticket.id] for ticket in tickets]

    async def release(self, *ticket_ids: str) -> None:
        await self._run("release", object, ids=ticket_ids)

    async def owner(self, ticket_id: str) -> str | None:
        answer = await self._run("owner", dict[str, str], id=ticket_id)
        if "error" in answer:
            raise StoreError(answer["error"])
        return answer["owner"] or None

    async def calls_of(self, key: str | None) -> list[str]:
        return list(filter(None, (await self._run("calls", dict[str, str], key=key)).values()))

    async def adopters(self, own: Adopter, adopts: bool) -> list[Adopter]:
        """The other gateways that take calls. Say as often as a ticket is renewed whether this one does."""
        others = await self._run("adopters", dict[str, bool], own=" ".join(own), adopts=adopts)
        return [Adopter(*each.split(" ", 1)) for each in others]

    async def spend(self, secret_id: str, age_s: float, keep_s: int) -> Use:
        mark = secrets.token_hex(8)  # A request that is repeated finds its own mark.
        return (await self._run("spend", list[Use], id=secret_id, age_s=age_s, keep_s=keep_s, mark=mark))[0]

    async def refund(self, secret_id: str) -> None:
        async with _deadline():
            await self._client.delete(f"{PREFIX}:spent:{secret_id}")

    async def groups(self) -> dict[str, Group]:
        return await self._run("groups", dict[str, Group])

    async def warn_of_eviction(self) -> None:
        with suppress(StoreError):
            async with _deadline():
                memory = await self._client.info("memory")
            if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy")) != "noeviction":
                log.warning(
                    "the store may evict webhooks and used secrets (%s); set maxmemory-policy noeviction",
                    policy,
                )

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _run(self, operation: str, answer: type[T], **fields: Any) -> T:
        times = {"lease_s": LEASE_S, "grace_s": GRACE_S, "silence_s": SILENCE_S}
        request = {"op": operation, **fields, **times} | ({"now": self._clock()} if self._clock else {})
        return msgspec.json.decode(await self._script(msgspec.json.encode(request)), type=answer)


def _for_lua(entry: Listing | Ticket) -> dict[str, Any]:
    """In Lua a JSON null is not nil, so empty fields are left out."""
    return {name: value for name, value in msgspec.structs.asdict(entry).items() if value is not None}


@asynccontextmanager
async def _deadline() -> AsyncIterator[None]:
    try:
        async with peer_timeout(TIMEOUT_S):
            yield
    except (RedisError, OSError) as error:
        raise StoreError(str(error) or "it did not answer in time") from error
