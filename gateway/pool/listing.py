"""Keeps a worker listed in the store, so that gateways find it without being told."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from gateway.pool.store import RENEW_S, Listing, Store, StoreError

log = logging.getLogger(__name__)


async def stay_listed(store: Store, listing: Listing, healthy: Callable[[], bool]) -> None:
    """Until cancelled."""
    reachable = True
    try:
        while True:
            try:
                await (store.register_workers([listing]) if healthy() else store.withdraw(listing.url))
                reachable = True
            except StoreError as error:
                if reachable:
                    log.error("the store is unreachable (%s); calls go on. Retrying.", error)
                reachable = False
            await asyncio.sleep(RENEW_S)
    finally:
        with suppress(StoreError):  # Then the listing expires by itself.
            await store.withdraw(listing.url)
        await store.aclose()
