"""Downloads from the real hub, into an empty cache."""

import os
import subprocess
import sys

from tests.support.servers import free_port

LOAD = """
from gateway.base.logs import start_logging
from gateway.models import hub
from transformers import GenerationConfig, WhisperProcessor, AutoConfig

start_logging()
source = hub.pretrained("openai/whisper-tiny", "preprocessor_config.json")
for part in (AutoConfig, GenerationConfig, WhisperProcessor):
    part.from_pretrained(source)
print(source)
"""


def test_a_download_is_reported_and_a_later_start_needs_no_hub(tmp_path):
    def load(**variables):
        env = os.environ | {"HF_HUB_CACHE": str(tmp_path)} | variables
        return subprocess.run(
            [sys.executable, "-c", LOAD], env=env, capture_output=True, text=True, timeout=300, check=True
        )

    first = load()
    assert " of 151 MB" in first.stderr and first.stdout == "openai/whisper-tiny\n"
    later = load(HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    assert later.stdout.startswith(str(tmp_path)) and not later.stderr
