"""Plain aiortc binds every interface, so this runs in the browser tests' network."""

import asyncio
import subprocess
import sys
from pathlib import Path

from tests.support.media import rms
from tests.support.models import Answerer
from tests.support.servers import gateway_for

EXAMPLES = Path(__file__).parents[2] / "examples"


async def test_the_aiortc_example(tmp_path):
    async with gateway_for(model := Answerer()) as server:
        command = [sys.executable, EXAMPLES / "aiortc_client.py", EXAMPLES / "question.mp4", server.http]
        printed = await asyncio.to_thread(subprocess.check_output, command, cwd=tmp_path, timeout=90)
    assert printed == b"First sentence. Second sentence.\n" and any(unit.base for unit in model.units)
    assert rms((tmp_path / "reply.wav").read_bytes()[100:]) > 1000
