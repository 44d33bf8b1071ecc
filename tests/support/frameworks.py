"""Runs a framework's peer through the call that `tests/peers/user.py` describes."""

import asyncio
import json
import os
import shutil
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from duplex_codecs.resample import resample
from tests.support.media import shape, speech

ROOT = Path(__file__).parents[2]
PEERS, EXAMPLES = ROOT / "tests/peers", ROOT / "examples/frameworks"
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
}


@asynccontextmanager
async def framework(name, address, key, dialect, folder, script="call", **variables):
    """Yields a function that lets the user begin, and returns the user's report."""
    for sound, source in (("question", "france"), ("interruption", "stop")):
        if not (file := folder / f"{sound}.pcm").exists():
            file.write_bytes(resample(speech(source), 16_000, 24_000))
    (folder / "picture.jpg").write_bytes(shape("red"))
    name, script = ("openai_agents", "gemini_call") if name == "google_genai" else (name, script)
    if name.endswith("_js"):
        shutil.copy(EXAMPLES / "openai-agents-session.mjs", folder)
        (folder / "node_modules").symlink_to(PEERS / name / "node_modules")
        program = ["node", PEERS / name / f"{script}.mjs"]
    elif name == "open_webui":
        (packages,) = ROOT.glob(f".venvs/{name}/lib/*/site-packages")
        program, variables = (
            [sys.executable, PEERS / name / f"{script}.py"],
            {"PYTHONPATH": f"{folder}:{packages}"} | variables,
        )
    else:
        program = [ROOT / ".venvs" / name / "bin/python", PEERS / name / f"{script}.py"]
    # The peers' own folders have the names of packages, so only the user's module is put on the path.
    shutil.copy(PEERS / "user.py", folder)
    env = os.environ | NO_TELEMETRY | {"PYTHONPATH": f"{folder}:{EXAMPLES}"} | variables
    with (log := folder / "peer.log").open("w") as errors:
        process = await asyncio.create_subprocess_exec(
            *program, address, key, dialect, folder, stdin=PIPE, stdout=PIPE, stderr=errors, env=env
        )

    async def converse():
        printed, _ = await process.communicate(b"go\n")
        assert process.returncode == 0, log.read_text()[-3000:]
        return json.loads(printed.splitlines()[-1])

    try:
        yield converse
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
