"""The links to other people's servers, against strict stand-ins."""

import asyncio
import base64
from contextlib import asynccontextmanager

import httpx
import pytest

from duplex_codecs import pcm
from gateway.links import upstream
from gateway.models import completions
from gateway.models.echo import Echo
from tests.support import stand_ins
from tests.support.clients import b64, client, said
from tests.support.media import DATA, level, silence, solid, speech
from tests.support.models import Answerer
from tests.support.servers import gateway, until, worker

VOICE = DATA / "q_see.wav"
duplex_servers = pytest.mark.parametrize("kind", [stand_ins.VllmOmni, stand_ins.MiniCpm])


@asynccontextmanager
async def calling(stand_in, query="", voice=VOICE):
    async with (
        stand_in.running(),
        gateway(stand_in.url + query, reference_audio=voice) as server,
        client(server) as call,
    ):
        call.server = server
        yield call


async def test_the_persona_reaches_vllm_omni_in_its_form():
    async with calling(model := stand_ins.VllmOmni(), "?model=openbmb/MiniCPM-o-4_5", voice=None) as call:
        reference = f"data:audio/wav;base64,{b64(pcm.to_wav(level(5), 16_000))}"
        await call.configure(instructions="Be kind.", temperature=0.2, gateway={"reference_audio": reference})
        await until(lambda: model.openings)
    assert (
        model.openings[0].items()
        >= {
            "model": "openbmb/MiniCPM-o-4_5",
            "instructions": "Be kind.",
            "temperature": 0.2,
            "ref_audio": reference,
        }.items()
    )


async def test_the_persona_reaches_minicpm_in_its_form_and_the_slot_is_closed_over_http():
    async with calling(model := stand_ins.MiniCpm()) as call:
        await call.configure(instructions="Be kind.", temperature=0.2, gateway={"sampling": {"top_k": 5}})
        await call.finish()
        await until(lambda: model.received == ["/sessions/s1/close"])
    (opening,) = model.openings
    assert (opening["system_prompt"], opening["config"]) == ("Be kind.", {"top_k": 5, "temperature": 0.2})
    assert base64.b64decode(opening["voice"]["ref_audio_base64"]) == pcm.encode(speech("see"), "float32")


@pytest.mark.parametrize(
    ("kind", "session"),
    [
        (stand_ins.VllmOmni, {"gateway": {"reference_audio": "file:///etc/passwd"}}),
        (
            stand_ins.VllmOmni,
            {"gateway": {"reference_audio": b64(b"#EXTM3U\n#EXTINF:1,\nhttp://127.0.0.1:9/a.wav\n")}},
        ),
        (stand_ins.VllmOmni, {"audio": {"output": {"voice": "/srv/voice.wav"}}}),
        (stand_ins.MiniCpm, {"gateway": {"sampling": {"ref_audio_path": "voice"}}}),
        (stand_ins.MiniCpm, {"gateway": {"sampling": {"decode_mode": "../voice.wav"}}}),
    ],
)
async def test_no_path_or_url_of_a_clients_reaches_a_server(kind, session):
    async with calling(model := kind()) as call:
        await call.send("session.update", session=session)
        await call.next("error")
    assert not any(word in str(model.openings) for word in ("passwd", "voice.wav", "ref_audio_path"))


@duplex_servers
async def test_an_interrupt_forces_a_listen_and_keeps_the_session(kind):
    async with calling(model := kind()) as call:
        await call.configure(rate=24_000)
        await call.append(level(1000, 1.5))
        await call.next("response.output_audio.delta")
        await call.send("response.cancel")
        await call.append(level(2000, 1.5) + level(3000, 1.5) + silence(3))
        await call.finish()
    assert [forced for _, _, forced in model.units] == [False, True, False, False, False] and len(
        model.openings
    ) == 1
    assert [event["response"]["status"] for event in call.all("response.done")] == ["cancelled", "completed"]
    assert kind is stand_ins.MiniCpm or {"playback.ack", "session.event_ack"} <= set(model.received)


@duplex_servers
async def test_new_instructions_reopen_the_model_with_the_transcript(kind):
    async with calling(model := kind()) as call:
        await call.configure(instructions="One.")
        await call.append(level(1000) + silence(1))
        await call.next("response.done")
        await call.configure(instructions="Two.")
        await call.append(silence(1))
        await call.finish()
    prompts = [opening.get("instructions") or opening["system_prompt"] for opening in model.openings]
    assert prompts == ["One.", "Two.\n\nThe conversation so far:\nassistant: word "]


@duplex_servers
async def test_units_that_get_no_answer_still_flow(kind, monkeypatch):
    monkeypatch.setattr(upstream, "UNANSWERED_S", 0.05)
    model = kind()
    model.quiet = True
    async with calling(model) as call:
        await call.configure()
        await call.append(silence(6))
        await call.finish()
    assert len(model.units) == 6 and not call.errors()


@duplex_servers
async def test_a_busy_server_is_a_named_error(kind):
    async with calling(model := kind(), "?slots=2") as first:
        await first.configure()
        await until(lambda: model.openings)
        async with client(first.server, first=None) as second:
            await second.send("session.update", session={})
            await second.rest()
    assert second.errors() == ["worker_busy"] and second.socket.close_code == 1013


@pytest.mark.parametrize(
    ("kind", "fault", "code"),
    [
        (stand_ins.VllmOmni, "{oops", "upstream_malformed"),
        (stand_ins.VllmOmni, '{"type":"response.output_audio.delta","delta":"*"}', "upstream_malformed"),
        (stand_ins.VllmOmni, '{"type":"error","code":"unsupported","error":"no duplex"}', "upstream_refused"),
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


async def test_missing_reference_audio_says_what_to_do():
    async with calling(stand_ins.VllmOmni(), voice=None) as call:
        await call.configure()
        assert "--reference-audio" in (await call.next("error"))["error"]["message"]


async def test_a_server_that_opens_no_session_times_out(monkeypatch):
    monkeypatch.setattr(upstream, "OPEN_TIMEOUT_S", 0.1)
    model = stand_ins.MiniCpm()

    async def only_read(socket):
        while (await socket.receive_json())["type"] != "session.close":
            pass

    model.stream = only_read
    async with calling(model) as call:
        await call.configure()
        await call.rest()
    assert call.errors() == ["upstream_timeout"]


async def spoken_turn(call, seconds=1):
    for second in range(seconds):
        await call.frame(solid((second * 20, 0, 0)))
        await call.append(level(1000))
    await call.send("input_audio_buffer.commit")
    await call.send("response.create")


@pytest.mark.parametrize("wav", [False, True])
async def test_chat_keeps_a_bounded_history_and_takes_pcm_or_wav(wav):
    async with calling(model := stand_ins.Chat(wav)) as call:
        await call.send(
            "session.update",
            session={"audio": {"output": {"voice": "ethan"}}, "gateway": {"sampling": {"top_p": 0.5}}},
        )
        await call.configure(turn_detection=None, instructions="Be kind.")
        for seconds in (1, 1, 1, 1, 1, 10):
            await spoken_turn(call, seconds)
            done = await call.next("response.done")
    body = model.openings[-1]
    assert (said(done), len(call.audio(done["response"]["id"]))) == ("word ", 320_000)
    assert [message["role"] for message in body["messages"]] == ["system", *["user", "assistant"] * 5, "user"]
    assert (body["voice"], body["top_p"], body["modalities"]) == ("ethan", 0.5, ["text", "audio"])
    assert model.units[-1][1] == [solid((second * 20, 0, 0)) for second in (0, 3, 6, 9)]


async def test_an_interrupt_aborts_the_chat_request():
    model = stand_ins.Chat()
    model.quiet = True
    async with calling(model) as call:
        await call.configure(turn_detection=None)
        await spoken_turn(call)
        await call.next("response.output_audio.delta")
        await call.send("response.cancel")
        await asyncio.wait_for(model.aborted.wait(), 10)


@pytest.mark.parametrize(
    ("trouble", "code"),
    [
        ({"status": 429}, "worker_busy"),
        ({"status": 400}, "upstream_refused"),
        ({"fault": "data: {oops\n\n"}, "upstream_malformed"),
        ({"fault": "\n"}, "upstream_malformed"),
        ({"fault": 'data: {"error": "out of memory"}\n\n'}, "upstream_refused"),
        ({"quiet": True}, "upstream_timeout"),
    ],
)
async def test_a_failed_chat_request_costs_one_reply(trouble, code, monkeypatch):
    async with calling(model := stand_ins.Chat()) as call:
        for state in (trouble, {"status": 200, "fault": None, "quiet": False}):
            vars(model).update(state)
            monkeypatch.setattr(completions, "TIMEOUT", httpx.Timeout(1 if model.quiet else 60))
            await call.type("Hello")
            await call.next("response.done")
    assert call.errors() == [code]
    assert [event["response"]["status"] for event in call.all("response.done")] == ["failed", "completed"]


async def test_a_server_gets_its_own_key_and_never_the_workers_secret(caplog):
    caplog.set_level("INFO", "gateway")
    async with stand_ins.Chat().running() as model:
        for url, expected in ((model.url.replace("//", "//:KEY@"), "Bearer KEY"), (model.url, None)):
            async with gateway(url, worker_secret="ours") as server, client(server) as call:
                await call.type("Hello")
                await call.next("response.done")
            assert model.authorization == expected
    assert "is ready" in caplog.text and "KEY" not in caplog.text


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
async def test_an_unknown_sampling_key_is_refused_and_the_rest_takes_effect(kind):
    async with calling(model := kind()) as call:
        await call.configure(
            turn_detection=None, gateway={"sampling": {"top_k": 5, "ref_audio_path": "voice"}}
        )
        await spoken_turn(call)
        await call.next("response.output_audio.delta")
    sent = model.openings[0].get("config", model.openings[0])
    assert sent["top_k"] == 5 and "ref_audio_path" not in sent
    assert (
        call.errors() == ["unsupported_feature"]
        and "ref_audio_path" in call.all("error")[0]["error"]["message"]
    )
