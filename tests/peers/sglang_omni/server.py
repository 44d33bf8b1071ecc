"""SGLang-Omni's own realtime server on a CPU, with its adapter for MiniCPM-o or for Nemotron VoiceChat.

Only the engine is scripted. After a loud caller falls quiet, it answers with a tone of --reply seconds, and
nothing stops it. `GET /sessions` tells what each call's model got.
"""

import argparse
import ast
import asyncio
import importlib.machinery
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import uvicorn

for name in ("torchaudio", "sglang", "sglang.utils"):
    sys.modules[name] = MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))

import sglang_omni
from sglang_omni.proto.session import OutputChunk, SessionIdentity
from sglang_omni.serve.openai_api import create_app

LIGHT = ("__future__", "collections", *(f"sglang_omni.{name}" for name in ("serve", "proto", "client")))


def definitions(file, wanted, **names):
    """Those classes and functions of a file, without its imports that need a GPU."""
    path = Path(sglang_omni.__file__).parent / "models" / file
    tree = ast.parse(path.read_text())
    tree.body = [
        node
        for node in tree.body
        if (
            isinstance(node, ast.ImportFrom)
            and (node.module.startswith(LIGHT) or node.module.endswith("native_config"))
        )
        or getattr(node, "name", "") in wanted
    ]
    exec(compile(tree, str(path), "exec"), names)
    return names


class Engine:
    def __init__(self, options):
        self.options, self.outputs, self.sessions = options, {}, {}

    def health(self):
        return {"running": True}

    async def open_session(self, request, limits, session_id):
        self.outputs[session_id], params = asyncio.Queue(), request.params or {}
        told = {name: params.get(name) for name in ("instructions", "temperature", "top_k")}
        self.sessions[session_id] = {
            **told,
            "has_voice": "reference_audio" in params,
            "pictures": [],
            "quiet": None,
            "left": 0,
        }
        return SessionIdentity(session_id)

    async def append_session(self, session, unit, **_):
        seen, has_images = self.sessions[session.id], isinstance(unit.payload, dict)
        seen["pictures"].append(len(unit.payload["images"]) if has_images else 0)
        heard = np.frombuffer(unit.payload["pcm"] if has_images else unit.payload, "<i2").astype(float)
        if heard.std() > 600:
            seen["quiet"] = 0
        elif seen["quiet"] is not None:
            seen["quiet"] += unit.duration_ms
            if seen["quiet"] >= 400:
                seen["quiet"], seen["left"] = None, round(1000 * self.options.reply / unit.duration_ms)
        speaks, seen["left"], rate = (
            seen["left"] > 0,
            max(0, seen["left"] - 1),
            22_050 if self.options.nemotron else 24_000,
        )
        times = np.arange(round(rate * unit.duration_ms / 1000) * (speaks or self.options.nemotron))
        sound = 8000 * np.sin(times * 2 * np.pi * 500 / rate) * speaks + np.random.normal(0, 60, len(times))
        payload = {
            "text": "hi " * speaks,
            "pcm": sound.astype("<i2").tobytes(),
            "end_of_turn": speaks and not seen["left"],
            "eos": False,
        }
        for kind in ("data", "input_done"):
            place = unit.seq, unit.seq, "audio", unit.t_start_ms, unit.duration_ms
            self.outputs[session.id].put_nowait(OutputChunk(session, *place, payload, kind=kind))

    async def session_outputs(self, session):
        while True:
            yield await self.outputs[session.id].get()

    async def close_session(self, session):
        pass


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--reply", type=float, default=3.6)
parser.add_argument("--nemotron", action="store_true")
engine = Engine(options := parser.parse_args())
if options.nemotron:
    wanted = "VoiceChatOutput", "make_adapter", "deployment"
    names = definitions(
        "nemotron_voicechat/realtime.py",
        wanted,
        INPUT_SAMPLE_RATE=16_000,
        OUTPUT_SAMPLE_RATE=22_050,
        PipelineConfig=object,
    )
    deployment = names["deployment"](engine)
else:
    wanted = "OutputConverter", "build_realtime_deployment"
    names = definitions("minicpm_o/session_adapters.py", wanted, UNIT_MS=1000, SAMPLE_RATE=16_000)
    deployment = names["build_realtime_deployment"](
        engine, names["MiniCPMODuplexPipelineConfig"](model_path="none")
    )
app = create_app(
    engine, model_name="nemotron" if options.nemotron else "minicpm-o", realtime_deployment=deployment
)
app.get("/sessions")(lambda: list(engine.sessions.values()))
uvicorn.run(app, host="127.0.0.1", port=options.port, log_level="warning")
