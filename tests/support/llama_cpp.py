"""llama.cpp's server, on a model that Ollama has converted from the hub's weights."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from tests.support.servers import free_port

PROGRAMS = Path(__file__).parents[2] / ".venvs/programs/bin"


@contextmanager
def serving(arguments, url, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, arguments)), **quiet, **options) as server:
        try:
            for _ in range(600):
                with suppress(httpx.HTTPError):
                    httpx.get(f"{url}/models").raise_for_status()
                    break
                assert server.poll() is None
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


@contextmanager
def ollama_with(name, home):
    """Its URL, and a GGUF file of the model."""
    address = f"127.0.0.1:{free_port()}"
    home.mkdir(exist_ok=True)
    shutil.copytree(
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]), home / "m"
    )
    (home / "Modelfile").write_text("FROM ./m")
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    with serving([PROGRAMS / "ollama", "serve"], f"http://{address}/v1", env=os.environ | own) as url:
        create = [PROGRAMS / "ollama", "create", "tiny"]
        subprocess.run(create, env=os.environ | own, cwd=home, check=True, capture_output=True)
        made = max((home / "blobs").iterdir(), key=lambda file: file.stat().st_size)
        # On a CPU, 8 bits are five times as fast as 16.
        subprocess.run(
            [PROGRAMS / "llama-quantize", made, home / "q8.gguf", "Q8_0"], check=True, capture_output=True
        )
        yield url, home / "q8.gguf"
    shutil.rmtree(home)


def llama_cpp(file, *flags, context=512):
    place = ["--host", "127.0.0.1", "--port", port := free_port(), "--offline", "--alias", "tiny"]
    arguments = [PROGRAMS / "llama-server", "-m", file, "-c", context, "-np", 1, *place, *flags]
    return serving(arguments, f"http://127.0.0.1:{port}/v1")
