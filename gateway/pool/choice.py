"""Which store `--store` asks for."""

from gateway.pool.memory import MemoryStore
from gateway.pool.sibling import SIBLING_SCHEME, SiblingStore
from gateway.pool.store import Store
from gateway.pool.valkey import ValkeyStore


def open_store(url: str | None) -> Store:
    if url is None:
        return MemoryStore()
    if url.startswith(SIBLING_SCHEME):
        return SiblingStore(url.removeprefix(SIBLING_SCHEME))
    return ValkeyStore(url)
