"""Clients that come by other paths, with other kinds of key, or with no SDK at all."""

import asyncio
import json
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from openai import AsyncAzureOpenAI
from websockets.exceptions import InvalidStatus

from tests.support.clients import SdkClient, client
from tests.support.frameworks import PEERS, ROOT
from tests.support.media import level, near, opened, rms
from tests.support.models import Answerer, Witness
from tests.support.peers import SDP, stock_peer
from tests.support.servers import free_port, gateway, gateway_for, run, until, worker
from tests.support.stores import wait_for_port

PROGRAMS = ROOT / ".venvs/programs/bin"
CAMERA = "-re -f lavfi -i color=red:s=320x240:r=10"
MICROPHONE = "-re -f lavfi -i sine=440"
H264 = "-c:v libx264 -profile:v baseline -tune zerolatency -pix_fmt yuv420p -g 10"


async def test_geminis_ephemeral_token_is_a_locked_secret_for_one_call_and_vertexs_path_works():
    async with gateway_for(model := Answerer(), api_keys=["key"]) as server:
        command = ["node", PEERS / "google_genai_js/call.mjs", server.http, "key"]
        printed = await asyncio.to_thread(subprocess.check_output, command, timeout=60)
    first, again, vertex = json.loads(printed.splitlines()[-1])
    assert first == vertex == "First sentence. Second sentence." and "has been used" in again
    assert [prompt.persona.instructions for prompt in model.prompts] == ["Locked.", "Mine."]


@pytest.mark.parametrize("way", ["endpoint", "v1"])
async def test_azures_paths_and_key_header(way):
    async with (
        worker(Witness()) as one,
        worker(Answerer()) as two,
        gateway(f"{one.url}?model=a", f"{two.url}?model=b", api_keys=["key"]) as server,
    ):
        place = {"websocket_base_url": f"{server.url}/openai{'/v1' * (way == 'v1')}"}
        async with (
            AsyncAzureOpenAI(azure_endpoint=server.http, api_key="key", api_version="1", **place) as sdk,
            sdk.realtime.connect(model="b") as connection,
        ):
            created = await SdkClient(connection).next("session.created")
    assert created["session"]["capabilities"]["worker"] == "answerer"


@pytest.mark.parametrize(("query", "samples", "warnings"), [("", 32_000, 1), ("?pcm_rate=16000", 48_000, 0)])
async def test_a_null_rate_is_the_protocols_with_a_warning_unless_the_url_names_one(query, samples, warnings):
    async with gateway_for(model := Witness()) as server, client(server, f"/v1/realtime{query}") as call:
        await call.configure(rate=None)
        await call.append(level(1000, 3))
        await call.finish()
    assert abs(sum(len(unit.pcm.rstrip(b"\0")) for unit in model.units) / 2 - samples) < 100
    assert ["pcm_rate" in each["message"] for each in call.all("gateway.warning")] == [True] * warnings


async def test_a_path_that_is_not_served_names_those_that_are():
    async with gateway_for(Witness()) as server, httpx.AsyncClient() as http:
        answers = [await http.post(f"{server.http}/v1/realtime/sessions"), await http.get(f"{server.http}/x")]
        with pytest.raises(InvalidStatus) as refused:
            async with client(server, "/realtime"):
                pass
    for answer in (
        *((each.status_code, each.text) for each in answers),
        (refused.value.response.status_code, str(refused.value.response.body)),
    ):
        assert answer[0] == 404 and "/v1/live/sessions" in answer[1]


async def test_an_ice_restart_is_refused_and_a_proxy_can_name_its_prefix():
    async with gateway_for(Witness()) as server, stock_peer() as peer, httpx.AsyncClient() as http:
        headers = SDP | {"X-Forwarded-Prefix": "/voice/"}
        made = await http.post(
            f"{server.http}/v1/realtime/calls", content=peer.localDescription.sdp, headers=headers
        )
        assert made.headers["Location"].startswith("/voice/v1/realtime/calls/call_")
        url = server.http + made.headers["Location"].removeprefix("/voice")
        assert (await http.patch(url, content="a=ice-ufrag:new\r\na=ice-pwd:new")).status_code == 422


def ffmpeg(arguments):
    return [PROGRAMS / "ffmpeg", "-nostdin", "-loglevel", "error", *arguments.split()]


def has_red(model):
    return any(unit.base and near(opened(unit.base).getpixel((9, 9)), (255, 0, 0)) for unit in model.units)


async def test_ffmpeg_publishes_over_whip_and_its_end_frees_the_slot():
    async with gateway_for(model := Witness(), api_keys=["key"]) as server:
        output = (
            f"-c:a libopus -ar 48000 -ac 2 -t 4 -f whip -authorization key {server.http}/v1/realtime/calls"
        )
        command = ffmpeg(f"{CAMERA} {MICROPHONE} {H264} {output}")
        result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)
        await until(lambda: not server.registry.calls, 5)
    # FFmpeg 9.0 takes the status line of any answer to its DELETE for the size of a chunk.
    complaints = [line for line in result.stderr.splitlines() if "read response from DELETE" not in line]
    assert (result.returncode, complaints) == (0, [])
    assert has_red(model) and any(unit.composite for unit in model.units) and rms(model.units[1].pcm) > 1000


@contextmanager
def running(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("has_audio", [True, False])
async def test_call_lets_a_model_watch_an_rtsp_camera(tmp_path, has_audio):
    port, api = free_port(), free_port()
    settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {"paths": {"all_others": None}}
    settings |= {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["udp", "tcp"],
        "rtpAddress": f"127.0.0.1:{(rtp := (free_port(socket.SOCK_DGRAM, run=3) + 1) // 2 * 2)}",
        "rtcpAddress": f"127.0.0.1:{rtp + 1}",
        "logDestinations": ["file"],
        "logFile": str(tmp_path / "log"),
        "api": True,
        "apiAddress": f"127.0.0.1:{api}",
    }
    (tmp_path / "mediamtx.yml").write_text(json.dumps(settings))
    url = f"rtsp://127.0.0.1:{port}/door"
    with running([PROGRAMS / "mediamtx", tmp_path / "mediamtx.yml"]):
        wait_for_port(port)
        wait_for_port(api)
        missing = run("call", f"rtsp://me:hunter2@127.0.0.1:{port}/none")
        assert missing.returncode and "404" in missing.stderr and "hunter2" not in missing.stderr
        with running(ffmpeg(f"{CAMERA} {MICROPHONE * has_audio} {H264} -f rtsp -rtsp_transport tcp {url}")):
            await until(lambda: httpx.get(f"http://127.0.0.1:{api}/v3/paths/get/door").json().get("ready"))
            async with gateway_for(model := Witness()) as server:
                flags = ["--url", server.url, "--duration", 4, "--text", "Watch."]
                result = await asyncio.to_thread(run, "call", url, *flags)
    assert result.returncode == 0 and "You wrote: Watch." in result.stdout, result.stderr
    assert "is reading from path 'door', with TCP" in (tmp_path / "log").read_text()  # UDP may never arrive.
    assert has_red(model) and (rms(model.units[2].pcm) > 1000) == has_audio and 4 <= len(model.units) < 8
