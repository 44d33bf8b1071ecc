"""Who is recorded, who is told, and how a recording goes away."""

import os
import time

import httpx
import pytest

from gateway import Settings, read_call
from gateway.base.errors import UserError
from gateway.base.tenants import Tenants
from gateway.client.dialects import CLIENT_DIALECTS
from gateway.client.transport import websocket_transport
from gateway.models.echo import Echo
from tests.support.clients import client
from tests.support.media import level
from tests.support.servers import gateway_for, until

TENANTS = """
[tenants.plain]
keys = ["plain"]
[tenants.always]
keys = ["always"]
record = true
[tenants.never]
keys = ["never"]
record = false
"""


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "tenants.toml").write_text(TENANTS)
    return {"tenants": tmp_path / "tenants.toml", "record": tmp_path / "calls", "api_keys": ["operator"]}


async def request(server, method, path, key, **options):
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {key}"} if key else {}) as http:
        return await http.request(method, f"{server.http}/v1/realtime/{path}", **options)


async def short_call(server, key, **terms):
    if terms:
        key = (await request(server, "POST", "client_secrets", key, json={"gateway": terms})).json()["value"]
    async with client(server, f"/v1/realtime?token={key}") as call:
        await call.append(level(1))
        await call.finish()
    return call.events[0]["session"]


@pytest.mark.parametrize("opt_in", [False, True])
async def test_the_secret_goes_before_the_tenant_and_the_session_says_what_holds(settings, opt_in):
    async with gateway_for(Echo(), record_opt_in=opt_in, **settings) as server:
        sessions = [await short_call(server, key) for key in ("plain", "always", "never")]
        sessions.append(await short_call(server, "always", record=False))
        sessions.append(await short_call(server, "never", record=True, metadata={"run": "7"}))
    assert [each["recorded"] for each in sessions] == [not opt_in, True, False, False, True]
    files = {path.stem.partition("Z_")[2]: path for path in settings["record"].iterdir()}
    assert files.keys() == {each["id"] for each in sessions if each["recorded"]}
    with read_call(files[sessions[-1]["id"]]) as call:
        assert [call.details[name] for name in ("model_group", "tenant", "metadata")] == [
            "echo",
            "never",
            {"run": "7"},
        ]


@pytest.mark.parametrize("name", CLIENT_DIALECTS)
async def test_every_dialect_says_so(tmp_path, name):
    dialect, messages = CLIENT_DIALECTS[name](), []
    async with (
        gateway_for(Echo(), record=tmp_path) as server,
        websocket_transport(server.url, None, dialect) as socket,
    ):
        await socket.send(dialect.opening())
        while not messages or dialect.understood(messages[-1])["type"] != dialect.ready:
            messages.append(await socket.receive())
    assert "'recorded': True" in str(messages[-1])


async def test_a_wish_to_record_is_refused_where_nothing_records(settings):
    with pytest.raises(UserError, match=r"tenants\.always: record needs --record"):
        Tenants(Settings(tenants=settings["tenants"]))
    with pytest.raises(UserError, match="need --record"):
        Settings(record_max_days=30)
    async with gateway_for(Echo(), api_keys=["key"]) as server:
        answer = await request(server, "POST", "client_secrets", "key", json={"gateway": {"record": True}})
        assert "without --record" in answer.text and not (await short_call(server, "key"))["recorded"]


async def test_the_operator_deletes_any_recording_and_a_tenant_only_its_own(settings):
    async def delete(session, key):
        return (await request(server, "DELETE", f"calls/{session['id']}/recording", key)).status_code

    async with gateway_for(Echo(), **settings) as server:
        first, second, kept = [await short_call(server, "plain") for _ in range(3)]
        assert [await delete(first, key) for key in ("always", "", "plain", "plain")] == [404, 401, 200, 404]
        assert (await delete(second, "operator"), await delete({"id": "call_*"}, "operator")) == (200, 404)
        async with client(server, "/v1/realtime?token=plain") as live:
            assert await delete(live.events[0]["session"], "plain") == 200
            await live.append(level(1))
            await live.finish()
    assert [path.stem.partition("Z_")[2] for path in settings["record"].iterdir()] == [kept["id"]]


async def test_without_keys_a_caller_cannot_delete_its_recording(tmp_path):
    async with gateway_for(Echo(), record=tmp_path) as server:
        session = await short_call(server, "")
        assert (await request(server, "DELETE", f"calls/{session['id']}/recording", "")).status_code == 401


async def test_old_recordings_go_only_if_that_is_asked_for(tmp_path):
    old, recent = (tmp_path / f"2020-01-01T00-00-00Z_call_{number}.mcap" for number in (0, 1))
    for path, days in ((old, 31), (recent, 29), (tmp_path / "mine.mcap", 31)):
        path.touch()
        os.utime(path, (time.time() - days * 86_400,) * 2)
    async with gateway_for(Echo(), record=tmp_path):
        pass
    assert old.exists()
    async with gateway_for(Echo(), record=tmp_path, record_max_days=30):
        await until(lambda: not old.exists())
    assert len(list(tmp_path.iterdir())) == 2
