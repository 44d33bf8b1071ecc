import asyncio
import re
import socket
import subprocess
from contextlib import ExitStack

import httpx
import pytest
from aioice import mdns
from openai import AsyncOpenAI

from gateway.base.errors import UserError
from gateway.models.echo import Echo
from gateway.rtc.ice import Ice
from tests.support.models import Witness
from tests.support.peers import SDP, accept, stock_peer
from tests.support.servers import free_port, gateway_for, until

CALLS = "/v1/realtime/calls"


def candidates(sdp):
    return set(re.findall(r"a=candidate:\S+ 1 udp \d+ (\S+) (\d+) typ (\w+)", sdp))


async def post(server, body, headers=SDP, path=CALLS, method="POST"):
    async with httpx.AsyncClient(timeout=30) as http:
        return await http.request(method, server.http + path, content=body, headers=headers)


@pytest.mark.parametrize("session", [None, {"type": "realtime", "instructions": "Be kind."}])
async def test_the_official_sdk_makes_and_hangs_up_a_call_with_no_data_channel(session):
    model = Witness()
    async with (
        gateway_for(model) as server,
        stock_peer() as peer,
        AsyncOpenAI(base_url=f"{server.http}/v1", api_key="-") as sdk,
    ):
        created = await sdk.realtime.calls.create(
            sdp=peer.localDescription.sdp, **({"session": session} if session else {})
        )
        response = created.response
        assert (response.status_code, response.headers["content-type"]) == (201, "application/sdp")
        assert {(host, kind) for host, _, kind in candidates(created.text)} == {("127.0.0.1", "host")}
        await accept(peer, created.text)
        await until(lambda: sum(peak > 4000 for peak in peer.heard) > 25)
        await sdk.realtime.calls.hangup(response.headers["location"].removeprefix(f"{CALLS}/"))
        await until(lambda: not server.registry.calls)
    assert model.openings[0].persona.instructions == (session and "Be kind.")


async def test_trickled_candidates_connect_and_delete_hangs_up(echo):
    async with stock_peer() as peer:
        offer = peer.localDescription.sdp
        response = await post(echo, re.sub(r"a=(candidate|end-of-candidates).*\r\n", "", offer))
        location, line = response.headers["location"], re.search(r"a=candidate.*\r\n", offer)[0]
        for fragment, status in (
            (f"a=mid:0\r\n{line}", 204),
            ("a=end-of-candidates\r\n", 204),
            ("", 204),
            ("a=candidate:x", 400),
            (line * 65, 400),
        ):
            assert (await post(echo, fragment, {}, location, "PATCH")).status_code == status
        # With no address of the gateway's, only the trickled candidate can bring the two together.
        await accept(peer, re.sub(r"a=(candidate|end-of-candidates).*\r\n", "", response.text))
        await until(lambda: peer.connectionState == "connected")
        assert (await post(echo, "", {}, location, "DELETE")).status_code == 200
        await until(lambda: peer.connectionState == "closed")
        await until(lambda: not echo.registry.calls)


async def test_an_offer_with_only_local_names_connects_without_resolving_them(echo, monkeypatch):
    monkeypatch.setattr(mdns, "create_mdns_protocol", lambda: pytest.fail("multicast DNS was used"))
    async with stock_peer() as peer:
        offer = re.sub(
            r"(udp \d+) 127.0.0.1",
            r"\1 1f4712db-ea17-4bcf-a596-105139dfd8bf.local",
            peer.localDescription.sdp,
        )
        await accept(peer, (await post(echo, offer)).text)
        await until(lambda: peer.connectionState == "connected")


async def test_ports_come_from_the_range_run_out_clearly_and_are_reused():
    first = free_port(socket.SOCK_DGRAM, run=4)
    async with (
        gateway_for(Echo(), ice_port_range=f"{first}-{first + 3}", ice_public_ip="127.0.0.9") as server,
        stock_peer("video/VP8") as peer,
    ):
        answers = [await post(server, peer.localDescription.sdp) for _ in range(5)]
        offered = [candidates(answer.text) for answer in answers[:4]]
        assert offered == [{("127.0.0.9", str(port), "host")} for port in range(first, first + 4)]
        assert "b=AS:600" in answers[0].text
        assert (answers[4].status_code, answers[4].json()["error"]["code"]) == (503, "no_free_port")
        await post(server, "", {}, answers[1].headers["location"], "DELETE")
        await until(lambda: len(server.registry.calls) == 3)
        await asyncio.sleep(0.2)
        assert candidates((await post(server, peer.localDescription.sdp)).text) == offered[1]


async def test_a_silent_stun_server_does_not_hold_up_the_answer_for_ever():
    with socket.socket(type=socket.SOCK_DGRAM) as stun:
        stun.bind(("127.0.0.1", 0))
        stun.settimeout(1)
        url = f"stun:127.0.0.1:{stun.getsockname()[1]}"
        async with gateway_for(Echo(), ice_servers=[url]) as server, stock_peer() as peer:
            assert (await post(server, peer.localDescription.sdp)).status_code == 201
            assert (await post(server, "", {}, "/v1/realtime/ice_servers")).json() == {
                "ice_servers": [{"urls": url}]
            }
        assert stun.recv(100)[4:8] == bytes.fromhex("2112a442")


async def test_a_call_goes_through_a_real_turn_server(tmp_path):
    port = free_port(socket.SOCK_DGRAM)
    flags = f"-n -L 127.0.0.1 -E 127.0.0.1 -p {port} -a -u me:pw -r test --allow-loopback-peers"
    flags += " --no-cli --no-tls --no-dtls --no-tcp"
    files = ["-l", "stdout", "--pidfile", tmp_path / "pid", "-b", tmp_path / "db"]
    with ExitStack() as stack:
        turn = stack.enter_context(
            subprocess.Popen(["turnserver", *flags.split(), *files], stdout=subprocess.DEVNULL)
        )
        stack.callback(turn.kill)
        await asyncio.sleep(1)
        servers = [f"stun:127.0.0.1:{port}", f"turn:me:pw@127.0.0.1:{port}"]
        async with gateway_for(Echo(), ice_servers=servers) as server, stock_peer() as peer:
            answer = (await post(server, re.sub(r"a=candidate.*\r\n", "", peer.localDescription.sdp))).text
            assert {kind for _, _, kind in candidates(answer)} == {"host", "srflx", "relay"}
            await post(server, "", {}, f"{CALLS}/{next(iter(server.registry.calls))}", "DELETE")
            answer = (await post(server, peer.localDescription.sdp)).text
            await accept(peer, re.sub(r"a=candidate.* typ (host|srflx).*\r\n", "", answer))
            await until(lambda: any(peak > 4000 for peak in peer.heard))


async def test_bad_offers_are_refused_by_name_and_hold_nothing(echo):
    async with stock_peer() as peer:
        offer = peer.localDescription.sdp
        form = {"Content-Type": "multipart/form-data; boundary=x"}
        for body, headers, status, code in [
            ("hello", SDP, 400, "invalid_offer"),
            (offer.replace("opus", "nope"), SDP, 400, "invalid_offer"),
            (re.sub(r"a=ice-.*\r\n", "", offer), SDP, 400, "invalid_offer"),
            (offer + "a=x\r\n" * 20_000, SDP, 413, "body_too_large"),
            (
                offer + "".join(f"a=candidate:1 1 udp 1 127.0.0.1 {n + 1} typ host\r\n" for n in range(70)),
                SDP,
                400,
                "too_many_candidates",
            ),
            (offer, {"Content-Type": "text/plain"}, 415, "unsupported_media_type"),
            ("not a form", form, 400, "invalid_value"),
        ]:
            response = await post(echo, body, headers)
            assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert (await post(echo, "", {}, f"{CALLS}/nothing/hangup")).status_code == 404
    await until(lambda: not echo.registry.calls)


async def test_cors_is_given_to_configured_origins_only():
    async with gateway_for(Echo(), allowed_origins=["https://app.example"]) as server, stock_peer() as peer:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for origin, allowed in (("https://app.example", True), ("https://other.example", False)):
            preflight = await post(server, "", asking | {"Origin": origin}, method="OPTIONS")
            response = await post(server, peer.localDescription.sdp, SDP | {"Origin": origin})
            assert (preflight.status_code, response.status_code) == ((200, 201) if allowed else (400, 403))
            assert preflight.headers.get("access-control-allow-origin") == (origin if allowed else None)
            # Any page may read why it was refused.
            assert response.headers.get("access-control-allow-origin") == (origin if allowed else "*")


@pytest.mark.parametrize(
    "options", [{"port_range": "9-1"}, {"public_ip": "my.host"}, {"servers": ["turn:host:3478"]}]
)
def test_wrong_ice_flags_say_what_they_take(options):
    with pytest.raises(UserError, match="takes"):
        Ice("127.0.0.1", **options)


@pytest.mark.parametrize(("profile", "accepted"), [("4d001f", True), ("640028", True), ("f4001f", False)])
async def test_a_cameras_h264_is_accepted_and_video_is_never_declined_in_silence(
    echo, caplog, profile, accepted
):
    async with stock_peer("video/H264") as peer, httpx.AsyncClient() as http:
        offer = re.sub("profile-level-id=.{6}", f"profile-level-id={profile}", peer.localDescription.sdp)
        answer = (await http.post(f"{echo.http}/v1/realtime/calls", content=offer, headers=SDP)).text
    assert ("m=video 0 " not in answer) == ("has no video" not in caplog.text) == accepted
    assert "useinbandfec=1" in answer


async def test_the_location_holds_behind_a_proxy_that_strips_a_prefix(echo):
    async with stock_peer() as peer, httpx.AsyncClient(headers=SDP | {"Host": "example.test"}) as http:
        response = await http.post(f"{echo.http}/v1/realtime/calls", content=peer.localDescription.sdp)
    location = httpx.URL("https://example.test/voice/v1/realtime/calls").join(response.headers["Location"])
    assert location.path == f"/voice/v1/realtime/calls/{next(iter(echo.registry.calls))}"
