"""Keeps a worker listed in the store, so that gateways find it without being told."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from gateway.pool.store import RENEW_S, Offer, Store, StoreError

log = logging.getLogger(__name__)


async def stay_listed(store: Store, offer: Offer, healthy: Callable[[], bool]) -> None:
    """Until cancelled."""
    reachable = True
    try:
        while True:
            try:
                await (store.offer([offer]) if healthy() else store.withdraw(offer.url))
                reachable = True
            except StoreError as error:
                if reachable:
                    log.error("the store is unreachable (%s); calls go on. Retrying.", error)
                reachable = False
            await asyncio.sleep(RENEW_S)
    finally:
        with suppress(StoreError):  # Then the offer expires by itself.
            await store.withdraw(offer.url)
        await store.aclose()
