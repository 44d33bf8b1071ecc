"""What a pool asks of wherever its slots and queues are kept."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

# A listing or a ticket that is not renewed for this long is gone.
LEASE_S = 6.0
RENEW_S = 1.0

# Of a client secret. It is "unknown" if the store may have lost its data since the secret was made.
Use = Literal["first", "again", "unknown"]


class Listing(Struct, frozen=True):
    """A worker that can serve. Workers that name the same model form a group, with one queue."""

    url: str
    group: str
    slots: int
    # If set, it takes only callers who have waited this long because all other workers were full.
    overflow_after_s: float | None = None
    # If set, the lowest is filled first. Otherwise calls go to whichever has the smallest share in use.
    fill_order: int | None = None


class Ticket(Struct, frozen=True):
    """A call's claim on a slot.

    It has its place in the queue and its worker, so a restarted store can learn them.
    """

    id: str
    group: str
    max_waiting: int
    key: str = ""
    key_limit: int = 0
    order: int | None = None
    worker: str | None = None
    owner: str = ""  # the URL of the process that has the call
    priority: int = 0
    about: str = ""  # What a list of calls shows, as JSON.
    # Each attempt to hand the call to another gateway raises it. Only the highest may renew the ticket.
    moves: int = 0

    @property
    def rank(self) -> int:
        """The lowest is at the head of the queue."""
        return (self.order or 0) - self.priority * 10**12


class TicketStatus(Struct, frozen=True):
    order: int = 0
    worker: str | None = None
    position: int = 0
    length: int = 0
    refusal: Literal["queue_full", "too_many_calls", "store_unavailable", "moved"] | None = None


class Group(Struct, frozen=True):
    slots: int = 0
    busy: int = 0
    waiting: int = 0


def holders_first(tickets: Sequence[Ticket]) -> list[Ticket]:
    """A store that has forgotten a slot's holder must learn of it before it gives the slot away."""
    return sorted(tickets, key=lambda ticket: ticket.worker is None)


class StoreError(Exception):
    """The store cannot be reached."""


class Store(Protocol):
    async def register_workers(self, listings: Sequence[Listing]) -> None: ...

    async def withdraw(self, url: str) -> None:
        """Place no more calls on this worker. Those it has keep their slots."""

    async def sync(self, tickets: Sequence[Ticket]) -> list[TicketStatus]:
        """Enter or renew each ticket, fill free slots from the queues' heads, and say where each stands."""

    async def release(self, *ticket_ids: str) -> None: ...

    async def owner(self, ticket_id: str) -> str | None: ...

    async def calls_of(self, key: str | None) -> list[str]:
        """The `about` of each ticket with that key, or of all."""

    async def spend(self, secret_id: str, age_s: float, keep_s: int) -> Use:
        """Note a use of a secret that was made `age_s` ago."""

    async def refund(self, secret_id: str) -> None:
        """Its use came to nothing, so the next one is the first again."""

    async def groups(self) -> dict[str, Group]: ...

    async def aclose(self) -> None: ...
