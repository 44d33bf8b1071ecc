"""Where webhooks wait for delivery: in the store if there is one, and otherwise in SQLite."""

import asyncio
import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import Protocol

import msgspec

from gateway.pool.store import StoreError
from gateway.pool.valkey import ValkeyStore

# A webhook that was handed out is handed out again after this long, unless its outcome has been written.
LEASE_S = 30
# Each tenant has bounds of its own, so that one dead backend costs the others nothing.
MAX_AT_ONCE = 32
MAX_TENANT_BYTES = 256 << 20
MAX_BATCH_BYTES = 4 << 20


class Webhook(msgspec.Struct, frozen=True):
    id: str
    tenant_id: str
    version: int  # It replaces one of the same id, unless that has a higher version.
    body: str  # Empty once it has been delivered. Until it is due, that keeps older versions out.
    due_at: float = 0
    is_checkpoint: bool = False


class Answer(msgspec.Struct):
    due: list[Webhook]
    refused: list[str]  # The ids of new webhooks whose tenant has too many waiting.


class Queue(Protocol):
    async def exchange(self, writes: Sequence[Webhook], busy: Counter[str], checkpoints: bool) -> Answer:
        """Write those, and hand out what is due: checkpoints too, if asked for.

        `busy` counts the deliveries that each tenant has under way in this process.
        """


class ValkeyQueue:
    def __init__(self, store: ValkeyStore) -> None:
        self._run = store.script(files(__package__).joinpath("queue.lua").read_bytes())

    async def exchange(self, writes: Sequence[Webhook], busy: Counter[str], checkpoints: bool) -> Answer:
        limits = {"lease_s": LEASE_S, "tenant_bytes": MAX_TENANT_BYTES, "batch_bytes": MAX_BATCH_BYTES}
        request = {"writes": writes, "busy": busy, "checkpoints": checkpoints, "now": time.time()}
        reply = await self._run(msgspec.msgpack.encode(request | limits | {"at_once": MAX_AT_ONCE}))
        return msgspec.msgpack.decode(reply, type=Answer)


_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS webhooks (id PRIMARY KEY, tenant_id, version, due_at, is_checkpoint, size, body);
CREATE INDEX IF NOT EXISTS by_time ON webhooks (due_at);
CREATE INDEX IF NOT EXISTS by_tenant ON webhooks (tenant_id, size);
"""


class SqliteQueue:
    """The same rules as in queue.lua. Several processes may share the file."""

    def __init__(self, path: Path) -> None:
        self._path = path

    async def exchange(self, writes: Sequence[Webhook], busy: Counter[str], checkpoints: bool) -> Answer:
        try:
            return await asyncio.to_thread(self._exchange, writes, busy, checkpoints)
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"{self._path}: {getattr(error, 'strerror', None) or error}") from error

    def _exchange(self, writes: Sequence[Webhook], busy: Counter[str], checkpoints: bool) -> Answer:
        if not self._path.exists():  # Touching a database that is open would drop this process's locks on it.
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.touch(0o600)
        with closing(sqlite3.connect(self._path)) as db, db:
            db.executescript(_SCHEMA + "BEGIN IMMEDIATE;")
            db.execute("DELETE FROM webhooks WHERE due_at <= ? AND size = 0", [time.time()])
            refused = [each.id for each in writes if not _write(db, each)]
            return Answer(_take_due(db, busy.copy(), checkpoints), refused)


def _write(db: sqlite3.Connection, new: Webhook) -> bool:
    size = len(new.body.encode())
    known = db.execute("SELECT version FROM webhooks WHERE id = ?", [new.id]).fetchone()
    if size and not known:
        (used,) = db.execute(
            "SELECT total(size) FROM webhooks WHERE tenant_id = ?", [new.tenant_id]
        ).fetchone()
        if used + size > MAX_TENANT_BYTES:
            return False
    if not known or known[0] <= new.version:
        row = new.id, new.tenant_id, new.version, new.due_at, new.is_checkpoint, size, new.body
        db.execute("REPLACE INTO webhooks VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    return True


def _take_due(db: sqlite3.Connection, busy: Counter[str], checkpoints: bool) -> list[Webhook]:
    due, room, now = [], MAX_BATCH_BYTES, time.time()
    query = "SELECT id, tenant_id, version, size FROM webhooks WHERE due_at <= ? AND is_checkpoint <= ?"
    for name, tenant_id, version, size in db.execute(
        f"{query} ORDER BY due_at", [now, checkpoints]
    ).fetchall():
        if size and room > 0 and busy[tenant_id] < MAX_AT_ONCE:
            busy[tenant_id], room = busy[tenant_id] + 1, room - size
            db.execute("UPDATE webhooks SET due_at = ? WHERE id = ?", [now + LEASE_S, name])
            (body,) = db.execute("SELECT body FROM webhooks WHERE id = ?", [name]).fetchone()
            due.append(Webhook(name, tenant_id, version, body))
    return due
