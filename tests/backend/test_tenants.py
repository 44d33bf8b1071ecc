import asyncio
import signal
from contextlib import AsyncExitStack

import pytest

from gateway import Settings
from gateway.base.errors import UserError
from gateway.base.tenants import Tenants
from gateway.models.echo import Echo
from gateway.recording.reader import read_recording
from tests.support.backends import as_backend, as_caller, ask, id_of, secret, tenants_file
from tests.support.media import level
from tests.support.servers import command, gateway, gateway_for, run, until, worker
from tests.support.stores import StoreServer

CALLS = "/v1/realtime/calls"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('[tenants.a]\nkeys = ["hunter2"\n', "end of document"),
        ('[tenants.a]\nkeys = ["hunter2"]\ncalls = ten', "line 3"),
        ('[tenants.a]\nkeys = ["hunter2"]\nprio = 1', "tenants.a: .*prio"),
        ('[tenants.a]\nkeys = "hunter2"', "tenants.a: .*keys"),
        ("[tenants.a]\ncalls = 1", "tenants.a: .*keys"),
        (
            '[tenants.a]\nkeys = ["hunter2"]\n[tenants.b]\nkeys = ["hunter2"]',
            "tenants.b has a key of tenants.a",
        ),
        ('[tenants.a]\nkeys = ["hunter2"]\nwebhook_url = "https://a"', "webhook_secret"),
        ('[tenant.a]\nkeys = ["hunter2"]', "and has tenant$"),
        ("", "nothing"),
    ],
)
def test_a_bad_file_names_its_line_or_key_and_never_a_secret(tmp_path, text, named):
    (path := tmp_path / "tenants.toml").write_text(text)
    with pytest.raises(UserError, match=named) as refused:
        Tenants(Settings(tenants=path))
    assert "hunter2" not in str(refused.value)


def test_a_file_from_windows_is_read_and_a_missing_one_stops_the_command(tmp_path):
    (path := tmp_path / "tenants.toml").write_bytes(
        '[tenants."café"]\r\nkeys = ["k"]\r\n'.encode("utf-8-sig")
    )
    assert Tenants(Settings(tenants=path)).with_id("tenant:café").keys == ("k",)
    result = run("serve", "--worker", "echo", "--port", 0, "--tenants", tmp_path / "none.toml")
    assert result.returncode and "none.toml: No such file" in result.stderr


async def test_any_key_of_a_tenant_reaches_its_calls_and_no_other_key_does(tmp_path):
    file = tenants_file(tmp_path, shop={"keys": ["old", "new"], "calls": 1, "max_duration_s": 900}, kiosk={})
    async with gateway_for(Echo(), tenants=file, api_keys=["operator"], record=tmp_path / "calls") as server:
        token = await secret(server, "old", metadata={"user": "7"}, max_duration_s=5000)
        async with as_caller(server, token) as call, as_caller(server, "kiosk-key"):
            assert call.events[0]["session"]["capabilities"]["max_duration_s"] == 900
            (listed,) = (await ask(server, "new", CALLS)).json()["data"]
            assert (listed["id"], listed["state"], listed["model"]) == (id_of(call), "live", "echo")
            assert listed["metadata"] == {"user": "7"} and listed["started_at"] >= listed["created_at"]
            assert (await ask(server, token, CALLS)).status_code == 401
            async with as_caller(server, "new", first="error") as second, as_backend(server, "new", call):
                assert second.errors() == ["too_many_calls"]
            async with as_backend(server, "kiosk-key", call, first="error") as stranger:
                assert stranger.errors() == ["call_not_found"]
            own, everything = [(await ask(server, key, "/metrics")).text for key in ("new", "operator")]
            hang_up = f"{CALLS}/{id_of(call)}/hangup"
            assert [(await ask(server, key, hang_up, {})).status_code for key in ("kiosk-key", "new")] == [
                404,
                200,
            ]
    assert 'duplex_tenant_calls{tenant="shop"} 1' in own and "kiosk" not in own and "duplex_slots" not in own
    assert 'tenant="kiosk"' in everything and "duplex_slots" in everything
    recording = next((tmp_path / "calls").glob(f"*{id_of(call)}*"))
    assert next(iter(read_recording(recording)))[1].fields["tenant"] == "shop"


@pytest.mark.parametrize("processes", [1, 2])
async def test_sighup_reads_the_file_again_in_every_process_and_ends_no_call(tmp_path, processes):
    async def statuses(key):
        return {(await ask(server, key, CALLS)).status_code for _ in range(12)}

    file = tenants_file(tmp_path, shop={})
    with command(
        tmp_path, "serve", "--worker", "echo", "--tenants", file, "--processes", processes
    ) as server:
        async with as_caller(server, "shop-key") as call:
            tenants_file(tmp_path, shop={"keys": ["new"]})
            server.send_signal(signal.SIGHUP)
            await until(lambda: server.log.read_text().count("tenants again") == processes + (processes > 1))
            assert (await statuses("new"), await statuses("shop-key")) == ({200}, {401})
            file.write_text("[tenants.shop]\nkeys = [")
            server.send_signal(signal.SIGHUP)
            await until(lambda: "the tenants stay as they were" in server.log.read_text())
            assert len((await ask(server, "new", CALLS)).json()["data"]) == 1
            await call.configure()
            await call.append(level(5))
            await call.finish()
        await until(lambda: "call ended" in server.log.read_text())
    assert call.audio() == level(5) and 'tenant="shop"' in server.log.read_text()
    assert "shop-key" not in server.log.read_text()


async def test_priority_and_the_list_of_calls_hold_across_gateways(tmp_path):
    file = tenants_file(tmp_path, low={}, high={"priority": 1})
    with StoreServer() as store:
        async with worker(Echo(), slots=1) as served, AsyncExitStack() as stack:
            enter = stack.enter_async_context
            one, other = [await enter(gateway(served.url, store=store.url, tenants=file)) for _ in range(2)]
            one.registry.pool.typical_call_s = 30
            first = await enter(as_caller(one, "low-key"))
            low = await enter(as_caller(one, "low-key", first="session.queued"))
            high = await enter(as_caller(other, "high-key", first="session.queued"))
            assert (low.events[0]["estimated_wait_s"], high.events[0]["position"]) == (30, 1)
            news = await low.next("session.queue_update")
            # Others come before it faster than calls end, so no time can be promised.
            assert (news["position"], news["estimated_wait_s"]) == (2, None)
            async with asyncio.timeout(10):
                while (listed := (await ask(other, "low-key", CALLS)).json()["data"])[0]["state"] != "live":
                    await asyncio.sleep(0.1)
            assert [(each["id"], each["state"]) for each in listed] == [
                (id_of(first), "live"),
                (id_of(low), "waiting"),
            ]
            await first.finish()
            await high.next("session.created")
