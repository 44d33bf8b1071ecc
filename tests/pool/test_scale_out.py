"""Several processes and several gateways, as real commands."""

import asyncio
import json
import re
import shutil
import subprocess
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import redis
from websockets.exceptions import ConnectionClosed

from gateway.models.echo import Echo
from tests.support.clients import client
from tests.support.media import level
from tests.support.peers import rtc_client
from tests.support.servers import command, free_port, gateway, until, worker
from tests.support.stores import StoreServer, wait_for_port

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def store():
    with StoreServer() as running:
        yield running


@contextmanager
def nginx(folder, *upstreams):
    """With the configuration that the manual gives."""
    port, site = free_port(), (DEPLOY / "nginx.conf").read_text()
    site = re.sub(
        r"(?:    server gateway[^ ;]*(.*;)\n)+",
        "".join(rf"server {each.address}\1" for each in upstreams),
        site,
    )
    paths = "".join(
        f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{ worker_connections 2048; }} "
        f"http {{ {paths} {site.replace('listen 8000', f'listen 127.0.0.1:{port}')} }}"
    )
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with subprocess.Popen([program, "-c", folder / "nginx.conf", "-e", folder / "nginx.log"]) as process:
        try:
            wait_for_port(port)
            yield SimpleNamespace(url=f"ws://127.0.0.1:{port}", http=f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def metric(server, name):
    return float(
        re.search(rf"^{name}(?:{{.*}})? (.+)$", httpx.get(f"{server.http}/metrics", timeout=60).text, re.M)[1]
    )


async def test_20_callers_are_served_in_order_on_4_slots_through_a_kill_and_a_store_restart(tmp_path, store):
    admitted, present, cut_off, most = [], set(), [], 0
    may_leave = [asyncio.Event() for _ in range(20)]
    tickets = iter(range(1000))

    async def caller(number, front, placed, turn):
        nonlocal most
        while True:
            try:
                async with AsyncExitStack() as stack:
                    async with turn:  # One at a time, so that the order of arrival is known.
                        call = await stack.enter_async_context(client(front, first=None))
                        event, order = await call.next("session.created", "session.queued"), next(tickets)
                    placed.set()
                    if event["type"] == "session.queued":
                        await call.next("session.created", timeout_s=120)
                    admitted.append((order, number))
                    present.add(number)
                    most = max(most, len(present))
                    await call.configure()
                    while not may_leave[number].is_set():
                        await call.append(level(number + 1))
                        await call.next("response.output_audio.delta")
                        await asyncio.sleep(0.2)
                    present.remove(number)
                    await call.finish()
                    assert set(call.audio()[::2]) == {number + 1} and not call.errors()
                    return
            except ConnectionClosed:
                present.discard(number)
                cut_off.append(number)
                await asyncio.sleep(0.3)

    async def let_go(count):
        for _ in range(count):
            await until(lambda: any(not may_leave[n].is_set() for n in present), 60)
            await asyncio.sleep(0.3)
            number = next(n for _, n in admitted if n in present and not may_leave[n].is_set())
            may_leave[number].set()

    # The worker has room for more, so only the gateways can keep to 4.
    async with worker(Echo()) as served, AsyncExitStack() as stack:
        flags = ["serve", "--store", store.url, "--worker", f"{served.url}?slots=4"]
        gateways = [await asyncio.to_thread(stack.enter_context, command(tmp_path, *flags)) for _ in range(2)]
        front, turn = stack.enter_context(nginx(tmp_path, *gateways)), asyncio.Lock()
        async with asyncio.TaskGroup() as callers:
            for number in range(20):
                callers.create_task(caller(number, front, placed := asyncio.Event(), turn))
                await placed.wait()
            assert present == {0, 1, 2, 3}
            for count in (5, 6, 7):
                await let_go(1)
                await until(lambda count=count: len(admitted) == count)
            store.kill()
            async with client(front, first=None) as refused:
                await refused.rest()
            assert refused.errors() == ["store_unavailable"]
            store.start()
            await let_go(2)
            await until(lambda: len(admitted) == 9)
            assert not cut_off
            gateways[0].kill()
            await until(lambda: cut_off)
            await asyncio.sleep(1)
            await let_go(15)
    assert most == 4 and {number for _, number in admitted} == set(range(20))
    orders = [order for order, _ in admitted]
    assert orders[:7] == list(range(7))
    # After an outage several slots come free at once, and their callers hear of it in any order.
    assert all(abs(place - sorted(orders).index(order)) < 4 for place, order in enumerate(orders))


async def test_workers_register_and_drain_while_the_gateway_runs(tmp_path, store):
    flags = ["worker", "--model", "echo", "--slots", 3, "--store", store.url, "--name", "parrot"]
    async with gateway(store=store.url, wait=False) as server:
        with ExitStack() as stack:
            first = await asyncio.to_thread(stack.enter_context, command(tmp_path, *flags))
            await until(lambda: server.app.ready)
            async with client(server, "/v1/realtime?model=parrot") as call:
                await call.configure()
                await asyncio.to_thread(stack.enter_context, command(tmp_path, *flags))
                await until(lambda: server.registry.pool.groups["parrot"].slots == 6)
                first.terminate()
                await until(lambda: server.registry.pool.groups["parrot"].slots == 3)
                await call.append(level(5))
                await call.finish()
            await until(lambda: first.poll() == 0)
    assert call.audio() == level(5) and not call.warnings()


async def test_neither_media_nor_keys_enter_the_store(store):
    async with worker(Echo(), secret="hunter2") as served:
        url = served.url.replace("//", "//:hunter2@")
        async with (
            gateway(url, store=store.url, api_keys=["sesame"]) as server,
            client(server, "/v1/realtime?token=sesame") as call,
        ):
            await call.append(level(5, 5))
            await call.next("response.output_audio.delta")
            with redis.Redis.from_url(store.url) as direct:
                everything = repr([direct.hgetall(key) for key in direct.scan_iter(_type="hash")])
                assert direct.info()["total_net_input_bytes"] < 60_000
    assert served.url in everything and "hunter2" not in everything and "sesame" not in everything


async def resume_and_hang_up(there, elsewhere):
    """`elsewhere` gives the place for each next request."""
    async with client(there, "/v1/realtime?resumable=1&token=sesame") as call:
        await call.configure()
    created, seen = call.events[0], call.events[-1]["server_event_seq"]
    fields = {"session_id": created["session"]["id"], "resume_token": created["resume_token"]}
    for number, place in enumerate(elsewhere, 1):
        async with client(place, "/v1/realtime?resume_call=1&token=sesame", first=None) as call:
            await call.send("session.resume", **fields, last_received_server_event_seq=seen)
            fields["resume_token"] = (await call.next("session.resumed"))["resume_token"]
            await call.append(level(number))
            seen = (await call.next("response.output_audio_transcript.delta"))["server_event_seq"]
        assert call.audio() == level(number)
    async with client(elsewhere[0], "/v1/realtime?resume_call=1&token=sesame", first=None) as thief:
        await thief.send("session.resume", **fields | {"resume_token": "wrong"})
        await thief.rest()
    assert thief.errors() == ["invalid_resume_token"]
    async with rtc_client(there, "sesame") as call:
        key, candidate = {"Authorization": "Bearer sesame"}, "a=candidate:1 1 udp 1 127.0.0.1 9 typ host"
        for place in elsewhere:
            assert (
                httpx.patch(place.http + call.transport.location, content=candidate, headers=key).status_code
                == 204
            )
        call_id = call.transport.location.rpartition("/")[2]
        async with client(elsewhere[0], f"/v1/realtime?call_id={call_id}&token=sesame") as backend:
            await backend.type("Hello")
            await call.next("response.created")
        assert (
            httpx.post(f"{elsewhere[0].http}{call.transport.location}/hangup", headers=key).status_code == 200
        )
        assert (await call.next("session.closed"))["reason"] == "hung_up"


async def test_a_request_at_the_wrong_gateway_reaches_the_calls_owner(tmp_path, store):
    flags = ["serve", "--store", store.url, "--api-key", "sesame"]
    with (
        command(tmp_path, "worker", "--model", "echo", "--store", store.url),
        command(tmp_path, *flags) as one,
        command(tmp_path, *flags) as other,
    ):
        await resume_and_hang_up(one, [other, one, other])


async def test_a_request_at_the_wrong_process_reaches_the_calls_owner(tmp_path):
    with command(tmp_path, "serve", "--worker", "echo", "--processes", 3, "--api-key", "sesame") as server:
        await resume_and_hang_up(server, [server] * 8)


async def test_processes_share_their_slots_and_metrics_and_a_killed_one_is_replaced(tmp_path):
    with command(
        tmp_path, "serve", "--worker", "echo?slots=12", "--processes", 2, "--log-format", "json"
    ) as server:
        async with AsyncExitStack() as stack:
            calls = [await stack.enter_async_context(client(server)) for _ in range(12)]
            waiting = await stack.enter_async_context(client(server, first="session.queued"))
            assert [metric(server, "duplex_calls") for _ in range(4)] == [12] * 4
            await until(
                lambda: (metric(server, "duplex_slots"), metric(server, "duplex_waiting_calls")) == (12, 1)
            )
            await calls[0].finish()
            await waiting.next("session.created")
            siblings = [
                child
                for child in psutil.Process(server.pid).children()
                if "spawn_main" in " ".join(child.cmdline())
            ]
            siblings[0].kill()
            await until(lambda: "restarting it" in server.log.read_text())
        await until(lambda: metric(server, "duplex_slots_busy") == metric(server, "duplex_calls") == 0, 30)
    assert len(siblings) == 2 and all(
        json.loads(line)["message"] for line in server.log.read_text().splitlines()
    )


async def test_a_frozen_process_is_replaced(tmp_path):
    with command(tmp_path, "serve", "--worker", "echo", "--processes", 2) as server:
        frozen = next(
            each for each in psutil.Process(server.pid).children() if "spawn_main" in str(each.cmdline())
        )
        frozen.suspend()

        async def call():
            async with client(server, open_timeout=60) as connected:
                return connected.errors()

        assert await asyncio.gather(*(call() for _ in range(12))) == [[]] * 12
        assert not frozen.is_running() and "restarting it" in server.log.read_text()
