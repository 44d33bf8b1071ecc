"""The whole path with real speech and real models."""

import asyncio
from pathlib import Path

import pytest

from duplex_codecs.resample import resample
from tests.support.clients import client, said
from tests.support.frameworks import framework
from tests.support.media import noise, pieces, rms, shape, silence, speech
from tests.support.servers import SMALLEST_CASCADE, command, run

pytestmark = pytest.mark.timeout(900)
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"


async def show_and_say(call, picture, pcm):
    for piece in pieces(pcm, 6400):
        await call.frame(picture)
        await call.append(piece)


async def reply(call):
    return await call.next("response.done", timeout_s=120)


async def test_a_spoken_question_about_a_red_and_then_a_blue_shape(cascade):
    async with client(cascade) as call:
        await call.configure()
        for colour, other in (("red", "blue"), ("blue", "red")):
            await show_and_say(call, shape(colour), silence(0.4) + speech("colour") + silence(1))
            done = await reply(call)
            audio = call.audio(done["response"]["id"])
            assert colour in said(done).lower() and other not in said(done).lower()
            assert len(audio) > 10_000 and rms(audio) > 1000
            assert "shape" in call.all(TRANSCRIBED)[-1]["transcript"]
            await asyncio.sleep(len(audio) / 32_000)
        # What was spoken really says the colour: the model's own ears confirm it.
        await call.append(audio + silence(1))
        assert "blue" in (await call.next(TRANSCRIBED))["transcript"].lower()
    assert not call.errors()


async def test_speaking_over_a_long_reply_stops_it_and_the_next_question_is_answered(cascade):
    async with client(cascade) as call:
        await call.configure()
        await call.append(speech("story") + silence(1))
        await call.next("response.output_audio.delta", timeout_s=120)
        await call.append(speech("stop") + silence(1))
        stopped = await reply(call)
        assert stopped["response"]["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
        heard = call.audio(stopped["response"]["id"])
        await reply(call)
        assert "stop" in call.all(TRANSCRIBED)[-1]["transcript"].lower()
        await call.append(speech("france") + silence(1))
        assert "Paris" in said(await reply(call))
    assert call.audio(stopped["response"]["id"]) == heard


async def test_typed_text_is_answered_from_the_history_and_the_camera(cascade):
    async with client(cascade) as call:
        await call.frame(shape("green"))
        await call.type("What color is the shape?")
        assert "green" in said(await reply(call)).lower()
        await call.send(
            "conversation.item.create",
            item={"role": "user", "content": [{"type": "input_text", "text": "My name is Zelda."}]},
        )
        await call.send(
            "conversation.item.create",
            item={"role": "assistant", "content": [{"type": "output_text", "text": "Hello."}]},
        )
        await call.type("What is my name?")
        assert "Zelda" in said(await reply(call))


async def test_committed_noise_is_not_heard_as_words(cascade):
    async with client(cascade) as call:
        await call.configure(turn_detection=None)
        await call.append(noise(1) + silence(1))
        await call.send("input_audio_buffer.commit")
        await call.send("response.create")
        assert said(await reply(call)) == "" and call.all(TRANSCRIBED)[0]["transcript"] == ""


async def test_googles_client_asks_about_a_picture(tmp_path):
    flags = ["--worker", SMALLEST_CASCADE, "--self-signed", "--tls-cert", tmp_path / "gateway.pem"]
    (tmp_path / "question.pcm").write_bytes(resample(speech("colour"), 16_000, 24_000))
    variables = {"SSL_CERT_FILE": str(tmp_path / "gateway.pem"), "AWAITED": "."}
    with command(tmp_path, "serve", *flags, timeout_s=600) as server:
        async with framework(
            "google_genai", server.address, "none", "gemini", tmp_path, **variables
        ) as converse:
            user = await converse()
    assert "red" in user["text"].lower() and user["heard_s"] > 0.3 and not user["errors"]
    assert b"PRIVATE" not in (tmp_path / "gateway.pem").read_bytes()


def test_the_call_command_prints_both_sides(cascade, tmp_path):
    result = run("call", Path(__file__).parents[1] / "data/q_france.wav", "--url", cascade.url)
    you, model = result.stdout.splitlines()
    assert "capital of france" in you.lower() and model.startswith("model: ") and "Paris" in model


@pytest.mark.skipif(not Path("/proc").exists(), reason="reads /proc")
def test_the_gateway_process_never_loads_torch(cascade):
    libraries = Path(f"/proc/{cascade.pid}/maps").read_text()
    assert "onnxruntime" in libraries and "libtorch" not in libraries
