"""The cascade around OpenAI-compatible servers."""

import asyncio
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from huggingface_hub import snapshot_download

from tests.support import stand_ins
from tests.support.clients import client, run_tools, said
from tests.support.media import rms, shape, silence, speech
from tests.support.models import WEATHER
from tests.support.servers import command, free_port, gateway

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = pytest.mark.timeout(900)


@contextmanager
def transformers_serve(model):
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"]
    with subprocess.Popen(
        [Path(sys.executable).with_name("transformers"), "serve", model, *options]
    ) as server:
        try:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health")
                    break
                assert server.poll() is None
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                server.wait(15)
            server.kill()


async def test_a_spoken_question_is_answered_by_a_real_remote_model(tmp_path):
    # A copy that reads a picture whole. The default cuts it in 17, which takes a CPU a minute.
    (folder := tmp_path / "vlm").mkdir()
    for file in Path(snapshot_download(VLM, allow_patterns=["*.json", "*.txt", "*.safetensors"])).glob("*.*"):
        if file.suffix == ".json":
            (folder / file.name).write_bytes(
                file.read_bytes().replace(b'"do_image_splitting": true', b'"do_image_splitting": false')
            )
        else:
            (folder / file.name).symlink_to(file.resolve())
    flags = ["--worker", "cascade?stt=openai/whisper-tiny", "--llm-model", folder, "--llm-url"]
    with transformers_serve(folder) as url, command(tmp_path, "serve", *flags, url, timeout_s=600) as server:
        async with client(server) as call:
            await call.configure(max_output_tokens=12)
            await call.frame(shape("red"))
            await call.append(speech("colour") + silence(1))
            done = await call.next("response.done", timeout_s=120)
    assert "red" in said(done).lower() and rms(call.audio()) > 1000, call.events[-8:]


async def test_three_servers_need_no_torch_and_can_call_tools():
    with transformers_serve("openai/whisper-tiny") as stt_url:
        async with stand_ins.ToolChatWithSpeech().running() as model:
            url = model.url.removeprefix("chat+")
            spec = f"cascade?stt_url={stt_url}&stt_model=openai/whisper-tiny&llm_url={url}&tts_url={url}"
            async with gateway(spec) as server, client(server) as call:
                await call.configure(tools=[WEATHER])
                await call.send("session.update", session={"audio": {"output": {"voice": "marin"}}})
                await call.append(speech("france") + silence(1))
                _, done = await run_tools(call, "sunny", "wet")
                (child,) = (each for each in psutil.Process().children() if spec[:7] in each.cmdline())
                libraries = await asyncio.to_thread(Path(f"/proc/{child.pid}/maps").read_text)
    assert "capital of france" in model.openings[1]["messages"][-1]["content"].lower()
    assert said(done) == model.spoken["input"] == "It is sunny and wet." and model.spoken["voice"] == "marin"
    assert len(call.audio()) == pytest.approx(32_000, abs=100) and "libtorch" not in libraries
