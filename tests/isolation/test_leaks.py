"""What one caller, or anyone else on the machine, must not learn of another's call or do to it."""

import asyncio
import os
import signal

import httpx
import psutil
import pytest

from tests.support import stand_ins
from tests.support.backends import as_caller, id_of, secret, tenants_file
from tests.support.clients import client
from tests.support.models import WEATHER, Agent
from tests.support.servers import command, gateway_for, started, until
from tests.support.stores import StoreServer, two_gateways


async def test_a_gateway_without_keys_lists_no_calls(echo):
    async with client(echo) as call, httpx.AsyncClient() as http:
        answer = await http.get(f"{echo.http}/v1/realtime/calls")
    assert answer.status_code == 401 and call.events[0]["session"]["id"] not in answer.text


async def test_a_schema_that_could_not_be_saved_is_refused_at_once_and_the_call_still_moves():
    tool = WEATHER | {"parameters": {"type": "integer", "maximum": 10**20}}
    async with two_gateways(Agent()) as (old, new), client(old, "/v1/realtime?resumable=1") as call:
        await call.send("session.update", session={"tools": [tool]})
        assert "64 bits" in (await call.next("error"))["error"]["message"]
        await old.app.drain(4)
        assert list(new.registry.calls) == [id_of(call)]


async def test_a_servers_key_reaches_a_child_worker_and_is_on_no_command_line(tmp_path):
    async with stand_ins.Chat().running() as chat, stand_ins.Speech().running() as speech:
        urls = {
            "STT": speech.url,
            "TTS": speech.url,
            "LLM": chat.url.replace("chat+http://", "http://:hush@"),
        }
        variables = os.environ | {f"DUPLEX_{stage}_URL": url for stage, url in urls.items()}
        async with started(tmp_path, "serve", env=variables) as server:
            lines = [each.cmdline() for each in psutil.Process(server.pid).children(recursive=True)]
    assert chat.authorization == "Bearer hush" and "cascade" in str(lines) and "hush" not in str(lines)


async def first_event(server, token):
    async with as_caller(server, token, first=None) as call:
        return await call.next("session.created", "error")


async def test_a_secret_for_one_call_stays_used_when_its_gateway_restarts():
    async with gateway_for(Agent(), api_keys=["key"]) as server:
        token = await secret(server, "key", one_call=True)
        assert (await first_event(server, token))["type"] == "session.created"
    async with gateway_for(Agent(), api_keys=["key"]) as server:
        assert (await first_event(server, token))["error"]["param"] == "used"
        fresh = await secret(server, "key", one_call=True)
        assert (await first_event(server, fresh))["type"] == "session.created"


@pytest.mark.logs_error("the store is unreachable")
async def test_a_secret_for_one_call_stays_used_when_the_store_restarts():
    with StoreServer() as store:
        async with gateway_for(Agent(), api_keys=["key"], store=store.url) as server:
            token = await secret(server, "key", one_call=True)
            assert (await first_event(server, token))["type"] == "session.created"
            store.kill()
            await until(lambda: not server.app.ready)
            store.start()
            await until(lambda: server.app.ready)
            assert (await first_event(server, token))["error"]["param"] == "used"
            fresh = await secret(server, "key", one_call=True)
            assert (await first_event(server, fresh))["type"] == "session.created"


@pytest.mark.parametrize("processes", [1, 2])
async def test_sighup_without_a_tenants_file_ends_nothing(tmp_path, processes):
    with command(tmp_path, "serve", "--worker", "echo", "--processes", processes) as server:
        async with client(server) as call:
            server.send_signal(signal.SIGHUP)
            await until(lambda: "no --tenants file" in server.log.read_text())
            await call.configure()


async def test_calls_go_on_while_the_tenants_are_being_read(tmp_path):
    file = tenants_file(tmp_path, shop={})
    with command(tmp_path, "serve", "--worker", "echo", "--tenants", file) as server:
        async with as_caller(server, "shop-key") as call:
            text = file.read_text()
            file.unlink()
            os.mkfifo(file)  # Reading it takes as long as the test likes.
            server.send_signal(signal.SIGHUP)
            with await asyncio.to_thread(file.open, "w") as pipe:
                await call.configure()
                pipe.write(text + "".join(f'[tenants.t{n}]\nkeys = ["key{n}"]\n' for n in range(10_000)))
            await until(lambda: "tenants again" in server.log.read_text())
        async with as_caller(server, "key9999") as call:
            await call.configure()
