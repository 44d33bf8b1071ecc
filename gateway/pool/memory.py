"""The store of a gateway that shares its workers with no other."""

import time
from collections.abc import Callable, Sequence

from gateway.pool.ledger import Ledger
from gateway.pool.store import Group, Listing, Ticket, TicketStatus, Use


class MemoryStore:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._ledger = Ledger(clock())
        self._clock = clock

    async def register_workers(self, listings: Sequence[Listing]) -> None:
        self._ledger.register_workers(listings, self._clock())

    async def withdraw(self, url: str) -> None:
        self._ledger.withdraw(url)

    async def sync(self, tickets: Sequence[Ticket]) -> list[TicketStatus]:
        return self._ledger.sync(tickets, self._clock())

    async def release(self, *ticket_ids: str) -> None:
        for ticket_id in ticket_ids:
            self._ledger.release(ticket_id)

    async def owner(self, ticket_id: str) -> str | None:
        return self._ledger.owner(ticket_id)

    async def calls_of(self, key: str | None) -> list[str]:
        return self._ledger.calls_of(key, self._clock())

    async def spend(self, secret_id: str, age_s: float, keep_s: int) -> Use:
        return self._ledger.spend(secret_id, age_s, keep_s, self._clock())

    async def refund(self, secret_id: str) -> None:
        self._ledger.refund(secret_id)

    async def groups(self) -> dict[str, Group]:
        return self._ledger.groups(self._clock())

    async def aclose(self) -> None:
        pass
