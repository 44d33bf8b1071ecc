"""Slots and waiting queues in memory. Time is an argument. ledger.lua has the same rules."""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from gateway.pool.store import LEASE_S, Group, Listing, Ticket, TicketStatus, Use, holders_first


class Ledger:
    def __init__(self, now: float) -> None:
        self._started_at = now
        # Both are in order of expiry.
        self._listings: OrderedDict[str, tuple[Listing, float]] = OrderedDict()
        self._tickets: OrderedDict[str, tuple[Ticket, float]] = OrderedDict()
        self._queues: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        self._waiting_since: dict[str, float] = {}
        # Heaps of (rank, url). Entries go stale; `_least_loaded` skips those.
        self._vacancies: defaultdict[str, list[tuple[float, str]]] = defaultdict(list)
        self._slots: Counter[str] = Counter()
        self._busy: Counter[str] = Counter()
        self._loads: Counter[str] = Counter()
        self._calls_by_key: Counter[str] = Counter()
        self._last_order = 0
        self._spent_until: OrderedDict[str, float] = OrderedDict()

    def register_workers(self, listings: Sequence[Listing], now: float) -> None:
        for listing in listings:
            if self._listings.get(listing.url, (None,))[0] != listing:
                self.withdraw(listing.url)
                self._listings[listing.url] = listing, now
                self._slots[listing.group] += listing.slots
                self._advertise(listing.url)
            self._listings[listing.url] = listing, now + LEASE_S
            self._listings.move_to_end(listing.url)

    def withdraw(self, url: str) -> None:
        if entry := self._listings.pop(url, None):
            self._slots[entry[0].group] -= entry[0].slots

    def sync(self, tickets: Sequence[Ticket], now: float) -> list[TicketStatus]:
        self._expire(now)
        refusals: dict[str, TicketStatus] = {}
        for ticket in holders_first(tickets):
            known = self._tickets.get(ticket.id)
            if known and known[0].moves > ticket.moves:
                refusals[ticket.id] = TicketStatus(refusal="moved")
            elif known and ticket.worker in (None, known[0].worker):
                renewed = replace(known[0], owner=ticket.owner, about=ticket.about, moves=ticket.moves)
                self._tickets[ticket.id] = renewed, now + LEASE_S
                self._tickets.move_to_end(ticket.id)
            elif refusal := self._enter(ticket, now):
                refusals[ticket.id] = refusal
        for group in {ticket.group for ticket in tickets}:
            self._grant(group, now)
        return [refusals.get(ticket.id) or self._status(self._tickets[ticket.id][0]) for ticket in tickets]

    def release(self, ticket_id: str) -> None:
        if not (entry := self._tickets.pop(ticket_id, None)):
            return
        ticket = entry[0]
        _count_down(self._calls_by_key, ticket.key)
        if ticket.worker:
            _count_down(self._loads, ticket.worker)
            self._busy[ticket.group] -= 1
            self._advertise(ticket.worker)
        else:
            del self._queues[ticket.group][self._place(ticket)], self._waiting_since[ticket_id]

    def owner(self, ticket_id: str) -> str | None:
        return self._tickets[ticket_id][0].owner or None if ticket_id in self._tickets else None

    def calls_of(self, key: str | None, now: float) -> list[str]:
        self._expire(now)
        return [
            ticket.about for ticket, _ in self._tickets.values() if key in (None, ticket.key) and ticket.about
        ]

    def spend(self, secret_id: str, age_s: float, keep_s: int, now: float) -> Use:
        if now - age_s < self._started_at:
            return "unknown"
        while self._spent_until and next(iter(self._spent_until.values())) < now:
            self._spent_until.popitem(last=False)
        is_first = secret_id not in self._spent_until
        self._spent_until.setdefault(secret_id, now + keep_s)
        return "first" if is_first else "again"

    def refund(self, secret_id: str) -> None:
        self._spent_until.pop(secret_id, None)

    def groups(self, now: float) -> dict[str, Group]:
        self._expire(now)
        found = {
            name: Group(slots, self._busy[name], len(self._queues[name]))
            for name, slots in self._slots.items()
        }
        return {name: group for name, group in found.items() if group != Group()}

    def _enter(self, ticket: Ticket, now: float) -> TicketStatus | None:
        self.release(ticket.id)
        order = ticket.order
        if order is None:
            self._grant(ticket.group, now)
            if ticket.key_limit and self._calls_by_key[ticket.key] >= ticket.key_limit:
                return TicketStatus(refusal="too_many_calls")
            if len(self._queues[ticket.group]) >= ticket.max_waiting and not self._least_loaded(ticket.group):
                return TicketStatus(refusal="queue_full")
            order = self._last_order + 1
        self._last_order = max(self._last_order, order)
        self._tickets[ticket.id] = replace(ticket, order=order), now + LEASE_S
        self._calls_by_key[ticket.key] += 1
        self._slots[ticket.group] += 0  # A group with callers is listed even while it has no worker.
        if ticket.worker:
            self._occupy(ticket.id, ticket.worker)
        else:
            insort(self._queues[ticket.group], (self._tickets[ticket.id][0].rank, ticket.id))
            # A call that has lost its worker does not wait again for an overflow worker.
            self._waiting_since[ticket.id] = now if ticket.order is None else -math.inf
        return None

    def _grant(self, group: str, now: float) -> None:
        queue = self._queues[group]
        while queue and (url := self._least_loaded(group)):
            if now - self._waiting_since[queue[0][1]] < (self._listings[url][0].overflow_after_s or 0):
                return
            del self._waiting_since[queue[0][1]]
            self._occupy(queue.pop(0)[1], url)

    def _occupy(self, ticket_id: str, url: str) -> None:
        ticket, expires_at = self._tickets[ticket_id]
        self._tickets[ticket_id] = replace(ticket, worker=url), expires_at
        self._loads[url] += 1
        self._busy[ticket.group] += 1
        self._advertise(url)

    def _advertise(self, url: str) -> None:
        if (entry := self._listings.get(url)) and self._loads[url] < entry[0].slots:
            vacancies = self._vacancies[entry[0].group]
            heapq.heappush(vacancies, (self._rank(entry[0]), url))
            if len(vacancies) > 4 * len(self._listings) + 16:
                vacancies[:] = sorted(
                    {vacancy for vacancy in vacancies if self._current(entry[0].group, *vacancy)}
                )

    def _least_loaded(self, group: str) -> str | None:
        vacancies = self._vacancies[group]
        while vacancies and not self._current(group, *vacancies[0]):
            heapq.heappop(vacancies)
        return vacancies[0][1] if vacancies else None

    def _current(self, group: str, rank: float, url: str) -> bool:
        entry = self._listings.get(url)
        if entry is None or self._loads[url] >= entry[0].slots:
            return False
        return entry[0].group == group and rank == self._rank(entry[0])

    def _rank(self, listing: Listing) -> float:
        """Ordinary workers first, then overflow workers by their wait. A fraction orders each kind."""
        after_s, order = listing.overflow_after_s, listing.fill_order
        within = self._loads[listing.url] / listing.slots if order is None else order / 1e6
        return within + (0 if after_s is None else 1 + 1000 * after_s)

    def _expire(self, now: float) -> None:
        for entries, drop in ((self._listings, self.withdraw), (self._tickets, self.release)):
            while entries and entries[oldest := next(iter(entries))][1] <= now:
                drop(oldest)

    def _place(self, ticket: Ticket) -> int:
        return bisect_left(self._queues[ticket.group], (ticket.rank, ticket.id))

    def _status(self, ticket: Ticket) -> TicketStatus:
        if ticket.worker:
            return TicketStatus(ticket.order or 0, ticket.worker)
        return TicketStatus(ticket.order or 0, None, self._place(ticket) + 1, len(self._queues[ticket.group]))


def _count_down(counter: Counter[str], name: str) -> None:
    counter[name] -= 1
    if not counter[name]:
        del counter[name]
