"""The cascade around a real OpenAI-compatible server."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from huggingface_hub import snapshot_download

from tests.support.clients import client, said
from tests.support.media import rms, shape, silence, speech
from tests.support.servers import command, free_port

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def llm_url(tmp_path):
    # A copy that reads a picture whole. The default cuts it in 17, which takes a CPU a minute.
    folder = tmp_path / "vlm"
    folder.mkdir()
    for file in Path(snapshot_download(VLM, allow_patterns=["*.json", "*.txt", "*.safetensors"])).glob("*.*"):
        if file.suffix == ".json":
            (folder / file.name).write_bytes(
                file.read_bytes().replace(b'"do_image_splitting": true', b'"do_image_splitting": false')
            )
        else:
            (folder / file.name).symlink_to(file.resolve())
    port = free_port()
    serve = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        folder,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--dtype",
        "float32",
    ]
    with subprocess.Popen(serve) as server:
        try:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health")
                    break
                assert server.poll() is None
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1", folder
        finally:
            server.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                server.wait(15)
            server.kill()


@pytest.mark.timeout(900)
async def test_a_spoken_question_is_answered_by_the_remote_model(llm_url, tmp_path):
    url, name = llm_url
    flags = ["--worker", "cascade?stt=openai/whisper-tiny", "--llm-url", url, "--llm-model", name]
    with command(tmp_path, "serve", *flags, timeout_s=600) as server:
        async with client(server) as call:
            await call.configure(max_output_tokens=12)
            await call.frame(shape("red"))
            await call.append(speech("colour") + silence(1))
            done = await call.next("response.done", timeout_s=120)
    assert "red" in said(done).lower() and rms(call.audio()) > 1000, call.events[-8:]
