"""A real gateway on a stepped clock, from its routes down, with sockets and workers in memory."""

import asyncio
import copy
import dataclasses
import json
import time
from collections import defaultdict
from contextlib import ExitStack
from unittest import mock

import msgspec

from duplex.session import Session
from gateway import Settings
from gateway.access.credentials import Permit
from gateway.access.keys import Access
from gateway.base.metrics import Metrics
from gateway.base.tasks import in_background
from gateway.base.tenants import ANYONE, Tenants, id_of_key
from gateway.base.worker_spec import parse_spec
from gateway.calls.registry import CallRegistry
from gateway.links.base import LinkOptions
from gateway.links.companion import Companion
from gateway.pool.memory import MemoryStore
from gateway.pool.pool import Pool
from gateway.recording.records import InputAudio
from gateway.server.routes import Routes
from tests.support.stepped import loudness_meter, restored
from tests.support.virtual_time import stepped_runner

KEY = "key"
SETTINGS = Settings(
    workers=["ws://main?model=main", "ws://other?model=other"],
    api_keys=[KEY],
    turn_model="",
    idle_timeout_s=0,
)
METRICS = Metrics()
# Small enough for a short run to reach them.
LIMITS = {
    "duplex.conversation.MAX_ITEMS": 6,
    "duplex.companion.memory.MAX_ITEMS": 6,
    "duplex.replies.playback.MAX_QUEUED_S": 3,
    "gateway.calls.outbox.MAX_BYTES": 500_000,
}


class Twin(Session):
    """After `fork`, a restored copy gets every event too, and must have the same effects."""

    copy = on_effects = None

    def fork(self):
        self.copy = restored(self, self.started_at)

    def handle(self, *arguments, **options):
        effects = super().handle(*arguments, **options)
        if self.copy:
            assert _plain(self.copy.handle(*arguments, **options)) == _plain(effects), "9: the copy differs"
        self.on_effects(effects)
        return effects


def _plain(effects):
    return msgspec.to_builtins(
        [(type(effect).__name__, effect) for effect in effects],
        builtin_types=[bytes],
        enc_hook=lambda picture: picture.data,
        order="deterministic",
    )


def _outside_session(held):
    """`Twin` checks the session itself."""
    state, dialect = (
        held.call.state,
        msgspec.structs.replace(held.dialect, encoder=held.dialect.encoder.target),
    )
    account = msgspec.structs.replace(state.account, away_s=None)
    return copy.deepcopy((account, state.rights, held.journal, msgspec.structs.asdict(dialect)))


class Socket:
    """The client's end of an ASGI WebSocket. `tap` sees all that the server sends, even into a dead link."""

    def __init__(self, tap, deliver):
        self.close_code = None
        self.is_cut = False
        self.reading = asyncio.Event()
        self.reading.set()
        self.inbox = asyncio.Queue()
        self.inbox.put_nowait({"type": "websocket.connect"})
        self._tap, self._deliver = tap, deliver

    @property
    def is_open(self):
        return self.close_code is None and not self.is_cut

    def write(self, message):
        self.inbox.put_nowait({"type": "websocket.receive", "text": msgspec.json.encode(message).decode()})

    def cut(self, noticed):
        self.is_cut = True
        self.reading.set()
        if noticed:
            self.inbox.put_nowait({"type": "websocket.disconnect", "code": 1006})

    async def from_server(self, message):
        if message["type"] == "websocket.close":
            self.close_code = message.get("code")
        elif message["type"] == "websocket.send":
            self._tap(event := json.loads(message["text"]))
            if not self.is_cut:
                self._deliver(event)
            if event.get("kind") != "text":  # MiniCPM-o's words come before their sound, in one write.
                await self.reading.wait()


class Archive:
    """It keeps the microphone's audio of each call, through all its files."""

    def __init__(self):
        self.audio = defaultdict(bytes)

    def open(self, call_id):
        return call_id

    def write(self, call_id, record, size):
        if isinstance(record, InputAudio):
            self.audio[call_id] += record.pcm

    def finish(self, call_id):
        pass


class World:
    def __init__(self, endpoint_for, on_effects, companion=None, mcp=None, archive=None):
        self._archive = archive
        self.session, self._on_effects = None, on_effects  # The first call's.
        with ExitStack() as stack:  # A failure here must not leave the stepped clock to later tests.
            self._loop = stack.enter_context(stepped_runner()).get_loop()
            for name, value in LIMITS.items():
                stack.enter_context(mock.patch(name, value))
            stack.enter_context(mock.patch("gateway.calls.registry.packaged_model", lambda: None))
            stack.enter_context(mock.patch("gateway.calls.registry.Session", self._new_session))
            self._companion, self._settings = (
                Companion("ws://companion" if companion else "off", LinkOptions()),
                SETTINGS,
            )
            self._companion.endpoint = companion
            if mcp:
                self._settings = dataclasses.replace(SETTINGS, mcp=["home=http://home"])
                stack.enter_context(
                    mock.patch.multiple(
                        "gateway.mcp.client", list_tools=mcp.list_tools, call_tool=mcp.call_tool
                    )
                )
            self._stop, self._sockets = asyncio.Event(), []
            self._running = self._loop.create_task(self._run(endpoint_for))
            self.wait()
            self._stack = stack.pop_all()

    @property
    def now(self):
        return time.monotonic()

    def wait(self, seconds=0.001):
        """Returns when nothing more can happen before that time."""
        self._loop.run_until_complete(asyncio.sleep(seconds))
        for task in (self._running, *self._sockets):
            if task.done():
                task.result()

    def connect(self, url, token, tap, deliver, headers=()):
        path, _, query = url.partition("?")
        scope = {
            "type": "websocket",
            "path": path,
            "query_string": query.encode(),
            "headers": [(b"host", b"localhost"), (b"authorization", f"Bearer {token}".encode()), *headers],
        }
        socket = Socket(tap, deliver)
        self._sockets.append(
            self._loop.create_task(self._routes.router(scope, socket.inbox.get, socket.from_server))
        )
        return socket

    def secret(self, session, terms):
        permit = Permit(ANYONE, id_of_key(KEY))
        return Access(SETTINGS, self.registry.tenants).client_secret(permit, 2**40, session, terms)

    def move(self, call_id):
        """As a drain does, but to this same gateway."""

        async def move():
            held = self._routes.mover._resumables.by_id[call_id]
            if await held.freeze():
                state, call, before = self._routes.mover.save(held), held.call, _outside_session(held)
                await call.unlinked()
                if not call.ended.is_set():
                    moved = await self._routes.mover.adopt(state, call.lease.ticket.moves + 1, call.tenant)
                    after = _outside_session(moved)
                    call.end("moved")
                    assert after == before, "9: a move lost some of the call's state"

        self._sockets.append(moving := self._loop.create_task(move()))
        return moving

    def busy_slots(self):
        groups = self._loop.run_until_complete(self.registry.pool.store.groups())
        return sum(group.busy + group.waiting for group in groups.values())

    def spare_slots(self):
        """Those that calls hold on another worker while theirs is being drained."""
        return sum(call.lease._spare is not None for call in self.registry.calls.values())

    def close(self):
        with self._stack:
            self._stop.set()
            self._loop.run_until_complete(asyncio.wait([self._running]))

    def _new_session(self, state, *arguments):
        if self.session and self.session.state.call.id != state.call.id:
            return Session(state, *arguments)
        self.session = Twin(state, *arguments)
        self.session.on_effects = self._on_effects
        return self.session

    async def _run(self, endpoint_for):
        pool = Pool(
            MemoryStore(time.monotonic), list(map(parse_spec, SETTINGS.workers)), SETTINGS, endpoint_for
        )
        async with in_background(pool.run()), asyncio.TaskGroup() as tasks:
            await self._companion.probe()
            self.registry = CallRegistry(
                self._settings,
                pool,
                METRICS,
                self._archive,
                tasks,
                Tenants(SETTINGS),
                companion=self._companion,
            )
            self.registry.make_meter = loudness_meter
            self._routes = Routes(self.registry)
            await self._stop.wait()
            await self.registry.drain(0)
