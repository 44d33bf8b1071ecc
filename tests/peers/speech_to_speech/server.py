"""Hugging Face's speech-to-speech, whole, with its own voice detection and realtime server.

Its three stages call OpenAI-compatible routes, which are scripted here: every turn is "A question?", and
every answer a tone of --reply seconds. Offered tools, it first calls one. `GET /sessions` on the port after
--port lists the chat requests.
"""

import argparse
import importlib.util
import io
import json
import os
import re
import sys
import threading
from pathlib import Path

import nltk
import numpy as np
import soundfile
import torch
import uvicorn
from fastapi import FastAPI, Request, Response

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8765)
parser.add_argument("--reply", type=float, default=3.6)
options, stages, requests = parser.parse_args(), FastAPI(), []
stages.get("/sessions")(lambda: requests)
stages.post("/v1/audio/transcriptions")(lambda: {"text": "A question?"})


@stages.post("/v1/audio/speech")
async def speech(request: Request):
    sound = (8000 * np.sin(np.arange(round(24_000 * options.reply)) * np.pi / 24)).astype("<i2")
    if (await request.json()).get("response_format") == "pcm":
        return Response(sound.tobytes(), media_type="audio/pcm")
    soundfile.write(file := io.BytesIO(), sound, 24_000, format="WAV")
    return Response(file.getvalue(), media_type="audio/wav")


@stages.post("/v1/chat/completions")
async def chat(request: Request):
    requests.append(body := await request.json())
    message = {"role": "assistant", "content": "One two three four five six."}
    if body.get("tools") and body["messages"][-1]["role"] != "tool":
        function = {"name": body["tools"][0]["function"]["name"], "arguments": "{}"}
        message = {
            "role": "assistant",
            "tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": function}],
        }
    head = {"id": "1", "created": 0, "model": "m"}
    if not body.get("stream"):
        return head | {
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        }
    chunk = head | {
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": message, "finish_reason": "stop"}],
    }
    return Response(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")


address = {"host": "127.0.0.1", "port": options.port + 1, "log_level": "warning"}
threading.Thread(target=uvicorn.run, args=(stages,), kwargs=address, daemon=True).start()

# These would download their data.
nltk.download = lambda *_, **__: True
nltk.sent_tokenize = lambda text, *_, **__: re.split(r"(?<=[.!?])\s+", text)
silero = Path(importlib.util.find_spec("silero_vad").origin).parent / "data/silero_vad.jit"
torch.hub.load = lambda *_, **__: (torch.jit.load(silero), None)
torch.set_num_threads(1)
os.environ["OPENAI_API_KEY"] = "x"

from speech_to_speech.pipeline import language_detection

language_detection.warm_language_detector = lambda *_, **__: None  # It takes a minute.

from speech_to_speech.cli import main

url = f"http://127.0.0.1:{options.port + 1}/v1"
sys.argv[1:] = (
    f"serve --host 127.0.0.1 --port {options.port} --device cpu --no_smart_turn --stt openai --tts openai "
    "--llm_backend chat-completions --model_name m --responses_api_api_key x --log_level warning "
    f"--openai_stt_base_url {url} --openai_tts_base_url {url} --responses_api_base_url {url}"
).split()
main()
