"""Moshi's own server code with the real model's habits, and with a certificate of its own making."""

import asyncio
import json
import ssl
import time
from contextlib import asynccontextmanager

import httpx
import trustme
from websockets.asyncio.server import serve

from gateway.links.base import CONNECT_TIMEOUT_S, LinkOptions
from gateway.links.schemes import make_endpoint
from tests.support.clients import client, microphone, said
from tests.support.media import silence, tone
from tests.support.model_servers import Moshi
from tests.support.servers import gateway, run


async def test_byte_pieces_become_letters():
    async with (
        Moshi(pieces="\u2581caf <0xC3> <0xA9>", reply=1.2).running() as peer,
        gateway(peer.url) as server,
        client(server) as call,
    ):
        await call.configure()
        await call.append(silence(1) + tone(1) + silence(4))
        assert said(await call.next("response.done")) == " caf\xe9"


async def test_a_gateway_that_stalls_does_not_take_personaplex_for_moshi():
    async def drop_after_a_stall(socket):
        await (await socket.ping())  # Now the gateway is waiting for a greeting.
        await asyncio.sleep(0.01)
        time.sleep(CONNECT_TIMEOUT_S + 0.1)
        socket.transport.abort()

    async with serve(drop_after_a_stall, "127.0.0.1", 0) as server:
        endpoint = make_endpoint(f"moshi+ws://127.0.0.1:{server.sockets[0].getsockname()[1]}", LinkOptions())
        assert (await endpoint.identify(httpx.Response(200))).name == "personaplex"


async def test_personaplex_takes_its_time_over_a_long_prompt_and_then_hears_the_present(monkeypatch):
    monkeypatch.setattr("gateway.links.websocket.upstream.OPEN_TIMEOUT_S", 1)
    async with (
        Moshi(personaplex=True, step_s=0.02, reply=0.5).running() as peer,
        gateway(peer.url) as server,
        client(server) as call,
    ):
        await call.configure(instructions="Be kind. " * 120)
        async with microphone(call) as say:
            while "audio_skipped" not in call.warnings():
                await call.next("gateway.warning")
            say(tone(1))
            await call.next("response.done")
        (running,) = server.registry.calls.values()
        heard_s = (await peer.sessions())[-1]["steps"] * 0.08
        assert call.warnings()[0] == "model_starting" and heard_s < running.session.position / 16_000 - 3


@asynccontextmanager
async def tls_in_front_of(port, certificate):
    async def carry(reader, writer):
        try:
            while data := await reader.read(65_536):
                writer.write(data)
        except OSError:
            pass
        writer.close()

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    certificate.configure_cert(context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
    async with await asyncio.start_server(connect, "127.0.0.1", 0, ssl=context) as server:
        yield f"moshi+wss://:very-secret@127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_check_names_a_certificate_and_passes_a_model_that_pauses_once_it_is_trusted(tmp_path):
    own, other = (trustme.CA().issue_cert("elsewhere.example") for _ in range(2))
    for name, each in (("own", own), ("other", other)):
        each.cert_chain_pems[0].write_to_path(tmp_path / name)
    async with Moshi(pauses=True).running() as peer, tls_in_front_of(peer.port, own) as url:
        urls = [url, f"{url}?certificate={tmp_path}/other", f"{url}?certificate={tmp_path}/own"]
        *refused, passed = [await asyncio.to_thread(run, "check", each, "--json") for each in urls]
    for result in refused:
        assert result.returncode == 1 and "certificate is not trusted" in result.stdout
    report = json.loads(passed.stdout)
    texts = " ".join(each["text"] for each in report["findings"])
    assert report["passed"] and report["findings"][0]["seconds"] > 0 and report["versions"]["python"]
    assert "opens a call" in texts and "composite" not in texts and "interrupt" not in texts
    assert not any(
        word in each.stdout for each in (*refused, passed) for word in ("very-secret", "127.0.0.1")
    )
