"""Moshi's own WebSocket handler on a CPU. Only the neural codec and the language model are scripted.

After 0.4 s of quiet that follows a loud caller, it answers with a tone of --reply seconds and some words, and
nothing stops it. Between answers it sends noise. `GET /sessions` tells what each call's model got.

PersonaPlex has no package. With --personaplex this is a stand-in for its server: Moshi's handler behind that
server's reading of the query, which drops the socket unless both prompts are there and the voice is known.
"""

import argparse
import ast
import asyncio
import importlib.util
import itertools
import re
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from aiohttp import web

WORD, NO_WORD = 9, 3
FRAME = 1920


def server_module():
    """Importing `moshi.server` would run its `main()`, which is its last statement."""
    spec = importlib.util.find_spec("moshi.server")
    tree = ast.parse(Path(spec.origin).read_text())
    tree.body.pop()
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(tree, spec.origin, "exec"), module.__dict__)
    return module


class Model:
    """Both the codec and the language model."""

    sample_rate, frame_rate, lm_model = 24_000, 12.5, SimpleNamespace(dep_q=8)

    def reset_streaming(self):
        self.steps, self.quiet, self.left = 0, None, 0

    def encode(self, samples):
        self.heard = samples
        return torch.zeros(1, 8, 1, dtype=torch.long)

    def step(self, _):
        self.steps += 1
        time.sleep(options.step_s)  # The real step blocks the server's loop too.
        sessions[-1]["steps"] = self.steps
        if self.heard.abs().max() > 0.1:
            self.quiet = 0
        elif self.quiet is not None:
            self.quiet += 1
            if self.quiet == round(options.answers_after * self.frame_rate):
                self.quiet, self.left = None, round(options.reply * self.frame_rate)
        # The real model has nothing to say at its first step either.
        if self.steps == 1 and not options.echo:
            return None
        tokens = torch.zeros(1, 9, 1, dtype=torch.long)
        tokens[0, 0, 0] = WORD if self.left and self.left % 5 == 0 and not options.echo else NO_WORD
        return tokens

    def decode(self, _):
        if options.echo:
            return self.heard
        is_pause = options.pauses and self.left % 15 < 4
        sound = 0.002 * torch.randn(FRAME) + 0.3 * torch.sin(torch.arange(FRAME) * torch.pi / 24) * (
            self.left > 0 and not is_pause
        )
        self.left = max(0, self.left - 1)
        return sound[None, None]


async def chat(state, request):
    if options.personaplex and not (
        "text_prompt" in request.query
        and re.fullmatch(r"(NAT[FM][0-3]|VAR[FM][0-4])\.pt", request.query.get("voice_prompt", ""))
    ):
        await (socket := web.WebSocketResponse()).prepare(request)
        request.transport.abort()
        return socket
    sessions.append(dict(request.query))
    # PersonaPlex takes a step for each token of its prompt before it sends the handshake.
    reading_s = options.step_s * len(request.query.get("text_prompt", "")) / 4
    if reading_s:
        await state.lock.acquire()
        asyncio.get_running_loop().call_later(reading_s, state.lock.release)
    return await state.handle_chat(request)


async def list_sessions(_):
    return web.json_response(sessions)


async def serve():
    for port in range(options.port, options.port + options.copies):
        state = object.__new__(moshi.ServerState)
        state.mimi = state.lm_gen = Model()
        state.device, state.frame_size, state.lock = "cpu", FRAME, asyncio.Lock()
        state.text_tokenizer = SimpleNamespace(
            id_to_piece=partial(next, itertools.cycle(options.pieces.split()))
        )
        app = web.Application()
        app.add_routes([web.get("/api/chat", partial(chat, state)), web.get("/sessions", list_sessions)])
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Future()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8998)
parser.add_argument("--reply", type=float, default=3.6)
parser.add_argument("--step-s", type=float, default=0)
parser.add_argument("--answers-after", type=float, default=0.4)
parser.add_argument("--pauses", action="store_true", help="for 0.3 s between sentences")
parser.add_argument("--pieces", default="\u2581word", help="its words, over and over")
parser.add_argument("--personaplex", action="store_true")
parser.add_argument("--echo", action="store_true", help="say each frame back at once")
parser.add_argument("--copies", type=int, default=1, help="as many servers, on the ports that follow")
options, sessions = parser.parse_args(), []
torch.set_num_threads(1)
moshi = server_module()
moshi.log = lambda *_: None
asyncio.run(serve())
