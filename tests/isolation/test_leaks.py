"""What one caller, or anyone else on the machine, must not learn of another's call or do to it."""

import os

import httpx
import psutil

from tests.support import stand_ins
from tests.support.backends import as_caller, id_of, secret
from tests.support.clients import client
from tests.support.models import WEATHER, Agent
from tests.support.servers import gateway_for, started, until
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
