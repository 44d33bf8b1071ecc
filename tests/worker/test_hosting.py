import asyncio
import json
import re
import threading
from pathlib import Path

import pytest
import torch

from duplex import Capabilities, Model
from gateway.base.errors import UserError
from gateway.worker.loading import load_model
from tests.support.clients import client, said, spoken_turn
from tests.support.media import level, noise, opened, pieces, rms, samples, shape, silence, tone
from tests.support.models import Answerer
from tests.support.servers import command, gateway, gateway_for, until


class Growing(Answerer):
    capabilities = Capabilities(duplex=False, audio_mode="cumulative", sample_rate=16_000)

    def respond(self, prompt):
        chunks = []
        for chunk in pieces(noise(5), 3200):
            chunks.append(torch.tensor(samples(chunk) / 32768))
            yield {
                "payload": {"audio": chunks},
                "metadata": {"internal": {"key": "SECRET"}, "mine": {"n": len(chunks)}},
            }
        yield {"image": torch.ones(3, 8, 8), "action": torch.zeros(2), "trajectory": "SECRET"}


async def test_a_growing_list_reaches_the_client_once_and_internal_metadata_never(caplog):
    caplog.set_level("DEBUG", "gateway")
    async with gateway_for(Growing()) as server, client(server) as call:
        await call.configure()
        await call.send("response.create")
        await call.next("response.done")
    assert call.audio() == noise(5)
    assert call.all("response.output_audio.delta")[-1]["metadata"] == {"mine": {"n": 50}}
    assert set(call.all("response.output_payload")[0]["payload"]) == {"image", "action"}
    assert "SECRET" not in json.dumps(call.events) + caplog.text


class Fragile(Model):
    capabilities = Capabilities(slots=2, sample_rate=16_000)

    def open(self, call):
        self.heard = 0

    def listen(self, unit):
        self.heard += 1
        if unit.pcm == level(13):
            raise ValueError("SECRET")
        yield {"text": f"{self.heard} ", "audio": "wrong" if unit.pcm == level(14) else unit.audio}


@pytest.mark.parametrize(("poison", "code"), [(13, "model_error"), (14, "invalid_model_output")])
@pytest.mark.logs_error("the model raised", "bad envelope")
async def test_a_model_that_raises_ends_only_its_own_call(poison, code):
    async with gateway_for(Fragile()) as server, client(server) as other, client(server) as victim:
        for call in (other, victim):
            await call.configure()
            await call.append(silence(1))
        await victim.append(level(poison))
        await victim.rest()
        await other.append(silence(1))
        await other.finish()
        await until(lambda: server.worker.calls == 0)
    assert victim.errors() == [code] and victim.socket.close_code == 1011
    assert "SECRET" not in json.dumps(victim.events)
    assert other.text() == "1 2 " and not other.errors()


class Endless(Answerer):
    def __init__(self):
        super().__init__()
        self.stopped = threading.Event()

    def respond(self, prompt):
        try:
            while not self.stopped.wait(0.02):
                yield {"audio": tone(0.1, 24_000)}
        finally:
            self.stopped.set()


async def test_an_interrupt_stops_the_generator_and_units_flow_meanwhile():
    model = Endless()
    async with gateway_for(model) as server, client(server) as call:
        await call.configure()
        await call.send("response.create")
        await call.append(silence(5))
        await until(lambda: len(model.units) == 5)
        await call.send("response.cancel")
        done = await call.next("response.done")
        assert await asyncio.to_thread(model.stopped.wait, 10)
        await call.finish()
    assert done["response"]["status_details"] == {"type": "cancelled", "reason": "client_cancelled"}
    assert [event["type"] for event in call.events[call.events.index(done) + 1 :]] == ["session.closed"]


async def test_the_model_in_the_manual_works_as_written(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    (tmp_path / "light_meter.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    with command(tmp_path, "worker", "--model", "light_meter:LightMeter", cwd=tmp_path) as worker:
        async with gateway(worker.url) as server, client(server) as call:
            await call.frame(shape("black"))
            await call.append(silence(1, 24_000))
            done = await call.next("response.done")
    brightness = sum(opened(shape("black")).convert("L").tobytes()) / (640 * 480 * 255)
    assert said(done) == f"The room is {brightness:.0%} bright." and rms(call.audio()) > 1000


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("whisper", {}, "give echo, cascade"),
        ("no_such_module:Model", {}, "No module named"),
        ("pathlib:Path", {}, "extends duplex.Model"),
        ("echo", {"dealy_ms": "3"}, "it takes: delay_ms"),
        ("echo", {"delay_ms": "soon"}, "delay_ms=soon"),
    ],
)
def test_a_wrong_model_or_option_says_what_to_do(name, options, words):
    with pytest.raises(UserError, match=words):
        load_model(name, options)


async def test_every_hook_may_be_async():
    calls = []

    class Awaiting(Model):
        capabilities = Capabilities(duplex=False, features=frozenset({"text_input", "transcription"}))

        async def open(self, call):
            calls.append("open")

        async def listen(self, unit):
            calls.append("listen")

        async def cue(self, cue):
            return {"transcript": "heard"}

        async def respond(self, prompt):
            return [{"text": prompt.history[-1].text}]

        async def close(self):
            calls.append("close")

    async with gateway_for(Awaiting()) as server, client(server) as call:
        await call.configure(turn_detection=None)
        await spoken_turn(call)
        await call.finish()
        await until(lambda: "close" in calls)
    assert (call.errors(), call.text(), calls) == ([], "heard", ["open", "listen", "close"])


async def test_a_users_own_gateway_py_is_not_run_as_the_worker(tmp_path):
    (tmp_path / "gateway.py").write_text("open('was_run', 'w')")
    with command(tmp_path, "serve", "--worker", "echo", cwd=tmp_path) as server:
        async with client(server) as call:
            await call.type("Hello")
            assert said(await call.next("response.done")) == "You wrote: Hello"
    assert not (tmp_path / "was_run").exists()


async def test_a_transcript_from_a_duplex_models_listen_is_the_users_turn():
    class Scribe(Model):
        capabilities = Capabilities(features=frozenset({"instructions", "transcription"}))

        def __init__(self):
            self.openings = []

        def open(self, call):
            self.openings.append(call)

        def listen(self, unit):
            yield {"transcript": f"Second {unit.index}.", "memo": f"at {unit.index}"}

    async with gateway_for(model := Scribe()) as server, client(server) as call:
        await call.configure()
        await call.append(level(5, 2))
        heard = [await call.next("conversation.item.input_audio_transcription.completed") for _ in range(2)]
        await call.configure(instructions="Listen.")  # This reopens the model.
        await call.append(level(5))
        await call.finish()
    assert [event["transcript"] for event in heard] == ["Second 0.", "Second 1."]
    assert [event["item_id"] for event in heard] == [
        e["item"]["id"] for e in call.all("conversation.item.added")
    ][:2]
    reopened = model.openings[-1]
    assert [(turn.role, turn.text) for turn in reopened.history] == [
        ("user", "Second 0."),
        ("user", "Second 1."),
    ]
    assert reopened.memo == "at 1"
