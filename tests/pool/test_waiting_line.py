"""The waiting line and clients that do not keep up, on the wire."""

import asyncio
import threading
from contextlib import AsyncExitStack

import psutil
import pytest
from websockets.asyncio.client import connect

from duplex import Capabilities, Model
from gateway.links.websocket import connection
from gateway.models.echo import Echo
from gateway.server import connections, runner
from gateway.transports.websocket import sockets as client_sockets
from gateway.worker import server as worker_server
from tests.support.clients import client
from tests.support.media import level, noise
from tests.support.models import Witness
from tests.support.servers import gateway, gateway_for, until, worker


async def test_callers_wait_in_order_and_get_their_session_only_with_a_slot():
    async with gateway_for(Echo(), slots=1, max_waiting=3) as server, AsyncExitStack() as stack:
        first = await stack.enter_async_context(client(server))
        line = [await stack.enter_async_context(client(server, first="session.queued")) for _ in range(3)]
        assert [call.events[0]["position"] for call in line] == [1, 2, 3]
        async with client(server, first=None) as refused:
            await refused.rest()
        assert (refused.errors(), refused.socket.close_code) == (["queue_full"], 1013)
        await line[2].send("session.update", session={"instructions": "early"})
        line[1].socket.transport.abort()
        await first.finish()
        await line[0].next("session.created")
        while (update := await line[2].next("session.queue_update"))["position"] > 1:
            pass
        assert update["estimated_wait_s"] is not None and not line[2].all("session.updated")
        line[0].socket.transport.abort()  # It cannot resume, so it holds nothing.
        assert (await line[2].next("session.updated"))["session"]["instructions"] == "early"


async def test_a_wait_has_a_deadline():
    async with (
        gateway_for(Echo(), slots=1, max_wait_s=0.2) as server,
        client(server),
        client(server, first=None) as late,
    ):
        await late.rest()
    assert late.errors() == ["queue_timeout"]


async def test_a_slot_is_reused_only_when_the_model_has_really_finished():
    entered, leave = threading.Event(), threading.Event()

    class Busy(Model):
        def listen(self, unit):
            entered.set()
            leave.wait(20)

    async with gateway_for(Busy()) as server:
        async with client(server) as first:
            await first.append(level(1, 2))
            await until(entered.is_set)
        async with client(server, first="session.queued") as second:
            with pytest.raises(TimeoutError):
                await second.next("session.created", timeout_s=0.7)
            leave.set()
            await second.next("session.created")


async def test_calls_go_to_the_least_loaded_worker():
    async with (
        worker(Echo(), slots=2) as small,
        worker(Echo(), slots=6) as large,
        gateway(small.url, large.url) as server,
        AsyncExitStack() as stack,
    ):
        await until(lambda: server.registry.pool.groups[""].slots == 8)
        for _ in range(4):
            await (await stack.enter_async_context(client(server))).configure()
        await until(lambda: small.calls + large.calls == 4)
        assert (small.calls, large.calls) == (1, 3)


async def test_rollover_keeps_its_only_slot_while_another_caller_waits():
    model, sound = Witness(context_tokens=20 * 13), noise(100)
    async with gateway_for(model, slots=1) as server, client(server) as call:
        await call.configure(instructions="Hi")
        async with client(server, first="session.queued"):
            await call.append(sound)
            await call.finish()
    assert call.audio() == sound and set(call.warnings()) == {"context_rollover"}
    assert (
        len(model.openings) >= 5
        and model.openings[1].history
        and model.openings[1].persona.instructions == "Hi"
    )


class Torrent(Model):
    capabilities = Capabilities(slots=2, sample_rate=24_000)

    async def listen(self, unit):
        for _ in range(1000 if unit.audio.max() > 0.5 else 1):
            yield {"audio": bytes(48_000)}
            await asyncio.sleep(0)


async def test_a_client_that_stops_reading_loses_only_its_own_call(monkeypatch, caplog):
    monkeypatch.setattr(client_sockets, "WRITE_TIMEOUT_S", 1)
    monkeypatch.setattr(connections, "TIMEOUT_S", 1)
    async with gateway_for(Torrent()) as server, client(server) as other:
        await other.configure()
        deaf = await connect(f"{server.url}/v1/realtime", compression=None)
        deaf.transport.pause_reading()
        await type(other)(deaf).append(level(30_000, 2))
        await other.append(level(1))
        await other.next("response.output_audio.delta")
        await until(lambda: len(server.registry.calls) == 1 and server.worker.calls == 1)
        await until(lambda: "read nothing" in caplog.text)
        ends = deaf.remote_address, deaf.local_address
        await until(lambda: all((c.laddr, c.raddr) != ends for c in psutil.Process().net_connections()))
        deaf.transport.abort()
    assert caplog.text.count("read nothing") == 1


async def test_a_hung_model_is_given_no_new_calls_and_its_call_moves_on(monkeypatch):
    monkeypatch.setattr(worker_server, "STUCK_S", 0.1)
    monkeypatch.setattr(connection, "FINISH_TIMEOUT_S", 0.3)
    release = threading.Event()

    class Hung(Model):
        def listen(self, unit):
            release.wait(60)

    async with worker(Hung()) as hung, worker(Echo()) as well:
        well.draining = True
        async with gateway(hung.url, well.url, worker_timeout_s=1) as server, client(server) as call:
            await call.configure()
            well.draining = False
            await call.append(level(3))
            await call.next("response.output_audio.delta")
            await until(lambda: server.registry.pool.groups[""].slots == 1000)
            release.set()
            await until(lambda: server.registry.pool.groups[""].slots == 1001)
    assert call.audio() == level(3)


async def test_a_client_that_is_slowed_down_is_not_taken_for_dead(monkeypatch):
    monkeypatch.setattr(runner, "PING_S", 0.05)
    async with gateway_for(Echo(delay_ms=30)) as server, client(server) as call:
        await call.configure()
        await call.append(noise(60), 32_000)
        await call.finish()
    assert call.audio() == noise(60)
