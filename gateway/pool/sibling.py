"""The store that the processes of one machine share: a ledger in their parent."""

import asyncio
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.managers import BaseManager
from typing import Any

from gateway.pool.ledger import Ledger
from gateway.pool.store import Group, Listing, StoreError, Ticket, TicketStatus, Use

SIBLING_SCHEME = "sibling://"


class _Manager(BaseManager):
    pass


class _LockedLedger:
    def __init__(self) -> None:
        self._ledger, self._lock = Ledger(time.monotonic()), threading.Lock()

    def call(self, method: str, arguments: tuple[object, ...], timed: bool) -> object:
        with self._lock:
            return getattr(self._ledger, method)(*arguments, *[time.monotonic()] * timed)


def serve_ledger() -> str:
    """On a thread, for as long as this process lives. Returns a store URL that only its children can use."""
    ledger = _LockedLedger()
    _Manager.register("ledger", lambda: ledger)
    server = _Manager().get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"{SIBLING_SCHEME}{server.address!s}"


class SiblingStore:
    def __init__(self, address: str) -> None:
        _Manager.register("ledger")
        manager: Any = _Manager(address)
        manager.connect()
        self._ledger = manager.ledger()
        # A thread of its own, so that a claim on a slot never waits behind image work.
        self._thread = ThreadPoolExecutor(1, "store")

    async def register_workers(self, listings: Sequence[Listing]) -> None:
        await self._call("register_workers", listings, timed=True)

    async def withdraw(self, url: str) -> None:
        await self._call("withdraw", url)

    async def sync(self, tickets: Sequence[Ticket]) -> list[TicketStatus]:
        return list(await self._call("sync", tickets, timed=True))

    async def release(self, *ticket_ids: str) -> None:
        for ticket_id in ticket_ids:
            await self._call("release", ticket_id)

    async def owner(self, ticket_id: str) -> str | None:
        return await self._call("owner", ticket_id) or None

    async def calls_of(self, key: str | None) -> list[str]:
        return list(await self._call("calls_of", key, timed=True))

    async def spend(self, secret_id: str, age_s: float, keep_s: int) -> Use:
        use: Use = await self._call("spend", secret_id, age_s, keep_s, timed=True)
        return use

    async def refund(self, secret_id: str) -> None:
        await self._call("refund", secret_id)

    async def groups(self) -> dict[str, Group]:
        return dict(await self._call("groups", timed=True))

    async def aclose(self) -> None:
        self._thread.shutdown(wait=False)

    async def _call(self, method: str, *arguments: object, timed: bool = False) -> Any:
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._thread, self._ledger.call, method, arguments, timed
            )
        except (OSError, EOFError) as error:
            raise StoreError("the parent process is gone") from error
