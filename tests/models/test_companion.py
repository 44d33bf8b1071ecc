"""The companion with real models, in front of duplex servers' own code."""

import asyncio
import re

import pytest

from duplex import events as ev
from gateway.models.companion.model import Companion
from tests.support import stand_ins
from tests.support.clients import client
from tests.support.llama_cpp import llama_cpp
from tests.support.media import DATA, silence, speech
from tests.support.model_servers import Moshi, VllmOmni
from tests.support.servers import gateway, started, until, worker

pytestmark = pytest.mark.timeout(600)
CAPTION = "conversation.item.input_audio_transcription.completed"
SMALL_TALK = [
    "The weather has been rather grey all week, and I have hardly been outside.",
    "My sister is coming to visit on the weekend, so I should tidy up the house.",
    "I have been reading a long novel about a lighthouse keeper and his dog.",
    "We might paint the kitchen yellow, although green would be nice as well.",
]


async def test_whisper_and_piper_start_by_themselves_for_vllm_omni_and_moshi(tmp_path):
    async with VllmOmni(reply=0.5).running() as omni, Moshi(reply=0.5).running() as moshi:
        workers = [f"--worker={omni.url}?model=omni", f"--worker={moshi.url}?model=moshi"]
        flags = ["--companion", "auto?stt=openai/whisper-tiny", "--reference-audio", DATA / "q_see.wav"]
        async with started(tmp_path, "serve", *workers, *flags) as server:
            await until(lambda: "step 3 of 3" in server.log.read_text(), 300)
            for model in ("omni", "moshi"):
                async with client(server, f"/v1/realtime?model={model}") as call:
                    await call.configure()
                    await call.append(speech("france") + silence(3))
                    assert "capital of France" in (await call.next(CAPTION, timeout_s=60))["transcript"]
                    asked = {"gateway": {"say": "A supervisor will join us."}, "metadata": {"by": "desk"}}
                    await call.send("response.create", response=asked)
                    while not (done := (await call.next("response.done"))["response"])["metadata"]:
                        pass
                    await call.append(call.audio(done["id"]) + silence(2))  # So Whisper says what Piper said.
                    assert "supervisor will join" in (await call.next(CAPTION))["transcript"]
                    await call.finish()


async def test_a_part_number_from_minute_2_is_given_to_the_model_in_minute_40(ollama, monkeypatch):
    """The user speaks once a minute. It runs faster than real time, so the gateway's pauses are left out."""
    monkeypatch.setattr("duplex.companion.memory.MIN_GAP_S", 0)
    monkeypatch.setattr("duplex.dispatch.news.REFRESH_GAP_S", 0)
    turn = (speech("see") + silence(60))[: len(silence(60))]
    with llama_cpp(ollama[1], "--n-predict", 80, context=4096) as url:
        async with (
            stand_ins.Speech().running() as served,
            worker(
                await asyncio.to_thread(Companion, stt_url=served.url, llm_url=url, only="transcription")
            ) as helper,
            VllmOmni(unit_s=0, reply=0.05).running() as peer,
            gateway(peer.url, companion=helper.url, reference_audio=DATA / "q_see.wav") as server,
            client(server) as call,
        ):
            await call.configure(instructions="Help with spare parts.")
            (running,) = server.registry.calls.values()
            state, summary_ends = running.session.state, set()
            for number in range(40):
                served.transcript = "The part number is XK-4471." if number == 1 else SMALL_TALK[number % 4]
                await call.append(turn, 32_000)
                await call.next(CAPTION)
                running._handle(ev.Tick())
                await until(lambda: state.memory._asked_at is None, 120)
                summary_ends.add(state.conversation.summarised_to)
            await until(lambda: state.dispatcher.idle)
            before = len(sessions := await peer.sessions())
            running._from_worker(ev.WorkerLost("it was killed"))
            await call.next("gateway.worker_back")
            await call.append(silence(1))
            await until(lambda: running.session.position == 2401 * 16_000 and state.dispatcher.idle)
            after = await peer.sessions()
    assert len(after) == before + 1 > 3
    # The number must outlast a rewriting. So small a model may rewrite its notes in the very same words.
    assert len(summary_ends - {-1}) > 1
    for given in (sessions[-1]["instructions"], after[-1]["instructions"]):
        (summary,) = re.findall(r'user: "\(A summary.*', given)
        assert "XK-4471" in summary and given.count("XK-4471") == summary.count("XK-4471")
        assert given.startswith("Help with spare parts.") and len(given) < 6000
