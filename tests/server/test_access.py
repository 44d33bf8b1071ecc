import asyncio
import ssl
import time

import httpx
import openai
import pytest
from websockets.exceptions import InvalidStatus

from gateway.access import keys
from gateway.models.echo import Echo
from gateway.server import connections
from gateway.server.tls import choose_certificate
from gateway.transports import reader
from tests.support.clients import client
from tests.support.media import level, solid
from tests.support.peers import rtc_client
from tests.support.servers import command, gateway, gateway_for, run, until, worker

KEY = {"Authorization": "Bearer sesame"}


async def refusal(server, path="/v1/realtime", **options):
    with pytest.raises(InvalidStatus) as refused:
        async with client(server, path, **options):
            pass
    assert not server.registry.calls
    return refused.value.response.status_code


async def test_every_route_that_costs_or_reveals_needs_the_key():
    async with (
        gateway_for(Echo(), api_keys=["sesame"]) as server,
        httpx.AsyncClient(base_url=server.http) as http,
    ):
        routes = [route for route in server.app._running[1].router.routes if getattr(route, "methods", None)]
        open_to_all = {
            route.path
            for route in routes
            for method in route.methods
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer ek_x.y"})
            if (
                await http.request(method, route.path.format(call_id="x", version="v1alpha"), headers=headers)
            ).status_code
            != 401
        }
        assert open_to_all == {"/healthz", "/readyz"} and len(routes) > 8
        assert [await refusal(server, path) for path in ("/v1/realtime", "/v1/duplex?token=é")] == [401, 401]
        for options in (
            {"additional_headers": KEY},
            {"path": "/v1/realtime?token=sesame"},
            {"subprotocols": ["realtime", "openai-insecure-api-key.sesame"]},
        ):
            async with client(server, **options) as call:
                assert call.all("session.created")


async def test_a_client_secret_opens_calls_until_it_expires_and_nothing_else(monkeypatch):
    async with (
        gateway_for(Echo(), api_keys=["sesame"]) as issuer,
        gateway_for(Echo(), api_keys=["sesame"]) as server,
        openai.AsyncOpenAI(base_url=f"{issuer.http}/v1", api_key="sesame") as sdk,
        httpx.AsyncClient(base_url=server.http) as http,
    ):
        session, expiry = {"type": "realtime", "instructions": "Be kind."}, {"seconds": 60}
        secret = (await sdk.realtime.client_secrets.create(session=session, expires_after=expiry)).value
        assert "sesame" not in secret
        for connection in (client(server, f"/v1/realtime?token={secret}"), rtc_client(server, secret)):
            async with connection as call:
                assert call.all("session.created")[0]["session"]["instructions"] == "Be kind."
        await until(lambda: not server.registry.calls)
        bearer = {"Authorization": f"Bearer {secret}"}
        assert (await http.post("/v1/realtime/client_secrets", headers=bearer)).status_code == 401
        assert (await http.get("/metrics", headers=bearer)).status_code == 401
        assert await refusal(server, f"/v1/realtime?token={secret[:20]}x{secret[21:]}y") == 401
        monkeypatch.setattr(keys, "time", lambda: time.time() + 61)
        assert await refusal(server, f"/v1/realtime?token={secret}") == 401
        async with client(server, f"/v1/realtime?resume_call=1&token={secret}", first=None) as call:
            await call.send("session.update", session={})
            await call.rest()
        assert call.errors() == ["invalid_api_key"] and not server.registry.calls


async def test_each_key_has_its_own_limit():
    async with gateway_for(Echo(), api_keys=["a", "b"], calls_per_key=1) as server:
        async with client(server, "/v1/realtime?token=a") as first, client(server, "/v1/realtime?token=b"):
            async with client(server, "/v1/realtime?token=a", first=None) as third:
                await third.rest()
            assert third.errors() == ["too_many_calls"]
            await first.finish()
        await until(lambda: not server.registry.calls)
        async with client(server, "/v1/realtime?token=a") as again:
            assert not again.errors()


async def test_another_site_cannot_use_a_gateway_on_localhost(echo):
    assert await refusal(echo, origin="https://other.example") == 403
    rebound = {"Origin": "http://other.example", "Host": "other.example"}
    async with httpx.AsyncClient(base_url=echo.http) as http:
        assert (await http.post("/v1/realtime/client_secrets", headers=rebound)).status_code == 403
    async with client(echo, origin=echo.http) as call:
        assert not call.errors()


async def test_the_native_link_needs_its_secret(caplog):
    async with worker(Echo(), secret="shh") as served:
        async with gateway(served.url, worker_secret="wrong", wait=False) as server:
            await until(lambda: "check --worker-secret" in caplog.text)
            assert not server.app.ready
        async with gateway(served.url, worker_secret="shh") as server, client(server) as call:
            assert not call.errors()


@pytest.mark.parametrize("name", ["serve", "worker"])
def test_listening_beyond_loopback_needs_a_key_or_a_flag(name):
    result = run(name, "--host", "192.0.2.1")
    assert result.returncode == 1 and "--allow-anyone" in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize("own_files", [True, False], ids=["files", "self-signed"])
async def test_tls_carries_a_call_and_no_token_reaches_the_log(tmp_path, own_files):
    made, trust = choose_certificate(None, None, tmp_path, "127.0.0.1"), ssl.create_default_context()
    (pem := tmp_path / "both.pem").write_bytes(made.key.read_bytes() + made.chain.read_bytes())
    flags = ["--tls-cert", pem] if own_files else ["--self-signed"]
    with command(tmp_path, "serve", "--worker", "echo", "--api-key", "sesame", *flags) as server:
        host, port = server.address.split(":")
        trust.load_verify_locations(cadata=ssl.get_server_certificate((host, int(port))))
        trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        server.url = f"wss://{server.address}"
        async with client(server, "/v1/realtime?token=sesame", ssl=trust) as call:
            await call.finish()
        assert httpx.get(f"https://{server.address}/v1/models?token=sesame2", verify=trust).status_code == 401
    assert "call ended" in server.log.read_text() and "sesame" not in server.log.read_text()


async def test_connections_that_ask_for_nothing_are_bounded_and_keep_no_caller_out(echo, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 5)
    async with client(echo) as earlier:
        idle = [await asyncio.open_connection(*echo.address.split(":")) for _ in range(8)]
        async with client(echo):
            await until(lambda: idle[3][0].at_eof())
            assert not idle[4][0].at_eof()
        monkeypatch.setattr(connections, "TIMEOUT_S", 0.5)
        idle.append(await asyncio.open_connection(*echo.address.split(":")))
        idle[-1][1].write(b"GET / HTTP/1.1\r\nHost: never finished")
        await until(lambda: idle[-1][0].at_eof() or idle[-1][0].exception())
        await earlier.configure()
    for _, writer in idle:
        writer.close()


async def test_a_flood_of_frames_or_events_is_cut_down_and_the_call_goes_on(echo, monkeypatch):
    monkeypatch.setattr(reader, "BURST_S", 0.1)
    async with client(echo) as call:
        await call.configure()
        for _ in range(400):
            await call.frame(solid("red"))
        await call.append(level(1))
        await call.finish()
    assert call.audio() == level(1) and "rate_limit_exceeded" in call.warnings()
