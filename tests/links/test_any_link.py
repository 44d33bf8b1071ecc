"""What holds for several links: names, guards, faults and what a worker's URL says."""

import httpx
import pytest

from gateway.base.errors import UserError
from gateway.links.base import LinkOptions
from gateway.links.schemes import make_endpoint
from gateway.links.websocket import upstream
from gateway.models.echo import Echo
from tests.support import stand_ins
from tests.support.clients import b64, client, spoken_turn
from tests.support.media import silence, solid
from tests.support.models import Answerer, Witness
from tests.support.servers import calling, gateway, worker


async def test_the_clients_model_chooses_among_named_workers():
    async with (
        worker(Echo()) as one,
        worker(Answerer()) as two,
        gateway(f"{one.url}?model=a", f"{two.url}?model=b/c") as server,
    ):
        for query, name in (("?model=b/c", "answerer"), ("?model=a", "echo"), ("", "echo")):
            async with client(server, f"/v1/realtime{query}") as call:
                assert call.events[-1]["session"]["capabilities"]["worker"] == name
        async with client(server, "/v1/realtime?model=d", first="error") as call, httpx.AsyncClient() as http:
            assert call.errors() == ["model_not_found"]
            assert [model["id"] for model in (await http.get(f"{server.http}/v1/models")).json()["data"]] == [
                "a",
                "b/c",
            ]


@pytest.mark.parametrize("kind", [stand_ins.MiniCpm, stand_ins.Chat])
async def test_an_unknown_sampling_key_is_left_out_and_the_rest_takes_effect(kind):
    async with calling(model := kind()) as call:
        await call.configure(
            turn_detection=None, gateway={"sampling": {"top_k": 5, "ref_audio_path": "voice"}}
        )
        await spoken_turn(call)
        await call.next("response.output_audio.delta")
    sent = model.openings[0].get("config", model.openings[0])
    assert sent["top_k"] == 5 and "ref_audio_path" not in sent
    assert [warning["param"] for warning in call.all("gateway.warning")] == ["ref_audio_path"]
    assert not call.errors()


@pytest.mark.parametrize(
    ("kind", "fault", "code"),
    [
        (stand_ins.FaultyVllmOmni, "{oops", "upstream_malformed"),
        (
            stand_ins.FaultyVllmOmni,
            '{"type":"response.output_audio.delta","delta":"*"}',
            "upstream_malformed",
        ),
        (
            stand_ins.FaultyVllmOmni,
            '{"type":"error","code":"unsupported","error":"no duplex"}',
            "upstream_refused",
        ),
        (
            stand_ins.MiniCpm,
            '{"type":"response.output.delta","kind":"audio","audio":"AAAA"}',
            "upstream_malformed",
        ),
        (stand_ins.MiniCpm, '{"type":"session.closed","reason":"error"}', "worker_failed"),
    ],
)
async def test_a_servers_fault_is_a_named_error(kind, fault, code):
    model = kind()
    model.fault = fault
    async with calling(model) as call:
        await call.append(silence(1, 24_000))
        await call.rest()
    assert call.errors() == [code]


@pytest.mark.parametrize(
    ("kind", "session"),
    [
        (stand_ins.FaultyVllmOmni, {"gateway": {"reference_audio": "file:///etc/passwd"}}),
        (
            stand_ins.FaultyVllmOmni,
            {"gateway": {"reference_audio": b64(b"#EXTM3U\n#EXTINF:1,\nhttp://127.0.0.1:9/a.wav\n")}},
        ),
        (stand_ins.FaultyVllmOmni, {"audio": {"output": {"voice": "/srv/voice.wav"}}}),
        (stand_ins.MiniCpm, {"gateway": {"sampling": {"ref_audio_path": "voice"}}}),
        (stand_ins.MiniCpm, {"gateway": {"sampling": {"decode_mode": "../voice.wav"}}}),
    ],
)
async def test_no_path_or_url_of_a_clients_reaches_a_server(kind, session):
    async with calling(model := kind()) as call:
        await call.send("session.update", session=session)
        await call.next("error", "gateway.warning")
    assert not any(word in str(model.openings) for word in ("passwd", "voice.wav", "ref_audio_path"))


async def test_a_server_that_opens_no_session_times_out(monkeypatch):
    monkeypatch.setattr(upstream, "OPEN_TIMEOUT_S", 0.1)
    async with calling(stand_ins.FaultyVllmOmni(quiet=True)) as call:
        await call.configure()
        await call.rest()
    assert call.errors() == ["upstream_timeout"]


async def test_a_server_that_answers_nothing_is_lost_as_a_hung_worker_is():
    async with calling(stand_ins.FaultyVllmOmni(), worker_timeout_s=1) as call:
        await call.configure()
        await call.append(silence(2))
        assert (await call.next("gateway.warning"))["code"] == "worker_lost"


async def test_composites_can_be_turned_off_for_a_native_worker_too():
    async with (
        worker(model := Witness()) as served,
        gateway(f"{served.url}?composites=0") as server,
        client(server) as call,
    ):
        await call.configure()
        for at in (0, 400):
            await call.frame(solid("red"), timestamp_ms=at)
        await call.append(silence(1))
        await call.finish()
    assert [len(unit.images) for unit in model.units] == [1]


@pytest.mark.parametrize("query", ["context=many", "context=12", "window=5", "composites=perhaps"])
def test_a_bad_key_in_a_workers_url_is_named(query):
    with pytest.raises(UserError, match=query.partition("=")[0]):
        make_endpoint(f"vllm-omni+ws://127.0.0.1:1?{query}", LinkOptions())
