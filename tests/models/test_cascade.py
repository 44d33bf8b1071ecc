"""The whole path with real speech and real models."""

import asyncio
import re
import subprocess
from datetime import datetime
from pathlib import Path

import pytest

from bench import utterances
from duplex_codecs.files import decode_audio
from duplex_codecs.resample import resample
from gateway.models.cascade.watching import CAMERA_OFF
from tests.support.clients import b64, client, said
from tests.support.frameworks import framework
from tests.support.media import (
    encoded,
    noise,
    pieces,
    rms,
    shape,
    shape_image,
    silence,
    speech,
    with_stop_sign,
)
from tests.support.servers import SMALLEST_CASCADE, command, run

pytestmark = pytest.mark.timeout(900)
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
VOICE = "en_US-ljspeech-medium"


async def show_and_say(call, picture, pcm):
    for piece in pieces(pcm, 6400):
        await call.frame(picture)
        await call.append(piece)


def say(text):
    return utterances.say(text, VOICE)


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


async def test_a_please_after_a_pause_gets_one_answer_to_the_whole_request(cascade):
    async with client(cascade) as call:
        await call.configure()
        await call.append(say("Tell me the capital of France") + silence(0.65) + say("please") + silence(1))
        await call.finish()
    assert ["Paris" in said(done) for done in call.all("response.done")] == [False, True]


async def test_semantic_vad_waits_out_a_hesitation_and_lets_a_yeah_pass(cascade):
    async with client(cascade) as call:
        await call.configure(turn_detection={"type": "semantic_vad"})
        await call.frame(shape("red"))
        await call.append(
            say("Tell me when you see a,") + silence(1.3) + say("large grey elephant.") + silence(2.5)
        )
        assert "elephant" in said(await reply(call))
        await call.append(say("Okay.") + silence(1.2))
        while (await call.next("gateway.ducking"))["soft"]:
            pass
        await call.finish()
    assert len(call.all("input_audio_buffer.speech_started")) == len(call.all("response.done")) == 1
    assert [event["soft"] for event in call.all("gateway.ducking") if not event.get("paused")] == [
        True,
        False,
    ]


async def test_after_a_story_is_cut_off_a_question_is_answered_from_the_camera(cascade):
    async with client(cascade) as call:
        await call.configure()
        await call.append(speech("story") + silence(1))
        await call.next("response.output_audio.delta", timeout_s=120)
        await asyncio.sleep(1.5)  # With no word heard, both requests would get one answer.
        await show_and_say(call, shape("red"), speech("see") + silence(1))
        await reply(call)
        answer = said(await reply(call)).lower()
    assert "red" in answer and "dragon" not in answer


async def test_a_camera_that_is_off_shows_nothing(cascade):
    async with client(cascade) as call:
        await call.configure()
        await show_and_say(call, shape("red"), silence(1))
        await call.append(silence(4) + speech("see") + silence(1))
        assert "camera is off" in said(await reply(call))


async def test_the_language_is_detected_and_a_missing_voice_is_reported(cascade):
    question = "Guten Tag, ich habe eine Frage. Wie ist das Wetter heute in Berlin?"
    command = ["espeak-ng", "-v", "de", "-s", "140", "--stdout", question]
    async with client(cascade) as call:
        await call.configure(turn_detection=None, max_output_tokens=5)
        await call.append(decode_audio(subprocess.check_output(command), 16_000, 10))
        await call.send("input_audio_buffer.commit")
        await call.send("response.create")
        await reply(call)
    assert "eine Frage" in call.all(TRANSCRIBED)[0]["transcript"]
    assert "'de'" in call.all("gateway.warning")[0]["message"]


def test_the_glimpse_in_the_bundled_sample_is_reported_once(cascade):
    result = run("call", Path(__file__).parents[2] / "examples/glimpse.mp4", "--url", cascade.url)
    assert result.stdout.splitlines()[1:] == [
        "model: Okay, I will tell you when I see a stop sign.",
        "model: I see a stop sign.",
    ]


async def test_a_watch_can_be_called_off(cascade):
    async with client(cascade) as call:
        await call.configure(output_modalities=["text"])
        await call.frame(shape("white"))
        for text in ("Watch for a stop sign", "Stop watching"):
            await call.type(text)
            await reply(call)
        await call.frame(encoded(with_stop_sign(shape_image("white"))))
        await call.append(silence(4), real_time=True)
        await call.finish()
    assert said(call.all("response.done")[-1]) == "Okay, I have stopped watching."


async def converse(call, *texts):
    for text in texts:
        await call.type(text)
        await reply(call)
    return [said(done) for done in call.all("response.done")[-len(texts) :]]


async def test_it_chats_and_follows_the_conversation_whatever_the_camera_shows(cascade):
    turns = [
        "Can you hear me?",
        "What is the capital of France?",
        "How many people live there?",
        "Thank you very much.",
    ]
    async with client(cascade) as off, client(cascade) as on:
        await on.frame(shape("red"))
        for call in (off, on):
            await call.configure(output_modalities=["text"])
        hears, capital, people, thanked = answers = await converse(off, *turns)
        assert await converse(on, *turns) == answers
        year, colour = (
            await converse(on, "Which year is it?", "What shape do you see?", "And what colour is it?")
        )[::2]
    assert re.search("yes|listening|can hear", hears, re.I) and "Paris" in capital and "million" in people
    assert "welcome" in thanked and str(datetime.now().year) in year and "red" in colour.lower()


async def test_an_answer_that_was_cut_short_can_be_repeated_and_followed_up(cascade):
    async with client(cascade) as call:
        await converse(call, "What is the capital of France?")
        item_id = call.all("response.output_audio.delta")[-1]["item_id"]
        await call.send("conversation.item.truncate", item_id=item_id, audio_end_ms=900)
        assert "Paris" in (await converse(call, "Sorry, what?"))[0]
        item_id = call.all("response.output_audio.delta")[-1]["item_id"]
        await call.send("conversation.item.truncate", item_id=item_id, audio_end_ms=900)
        assert "million" in (await converse(call, "How many people live there?"))[0]


async def test_a_camera_that_comes_as_image_items_is_looked_at_only_when_asked(cascade):
    part = {"type": "input_image", "image_url": b64(shape("blue"))}
    async with client(cascade) as call:
        await call.configure(output_modalities=["text"])
        for text, expected in (("Thank you very much.", "welcome"), ("What colour is the shape?", "blue")):
            for _ in range(2):
                await call.send("conversation.item.create", item={"role": "user", "content": [part]})
            assert expected in (await converse(call, text))[0].lower()


async def test_with_the_camera_off_it_promises_and_invents_nothing(cascade):
    async with client(cascade) as call:
        await call.configure(output_modalities=["text"])
        answers = await converse(call, "What do you see?", "Tell me when you see a cat", "Was siehst du?")
    assert answers == [CAMERA_OFF] * 3


async def test_stop_and_yeah_get_silence_and_the_watch_goes_on(cascade):
    async with client(cascade) as call:
        await call.configure(output_modalities=["text"], turn_detection=None)
        await call.frame(shape("white"))
        assert "will tell you" in (await converse(call, "Can you watch for a stop sign?"))[0]
        for text in ("Stop.", "Yeah."):
            await call.append(utterances.say_untrimmed(text, VOICE))
            await call.frame(shape("white"))
            await call.send("input_audio_buffer.commit")
            await call.send("response.create")
            assert said(await reply(call)) == ""
        await show_and_say(call, encoded(with_stop_sign(shape_image("white"))), silence(2))
        await call.send("input_audio_buffer.clear")
        assert said(await reply(call)) == "I see a stop sign."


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
