"""Two gateways are restarted in turn, behind nginx, under resumable calls."""

import asyncio
import json
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from gateway.base.tasks import in_background
from tests.pool.test_scale_out import nginx
from tests.support.clients import b64
from tests.support.media import tone
from tests.support.servers import command, free_port
from tests.support.stores import StoreServer

CALLS = 50
APPEND = json.dumps({"type": "input_audio_buffer.append", "audio": b64(tone(0.2, 24_000))})
RETRY_S = 0.2  # As the page waits.


class Caller:
    """It streams to an echo with steps of 200 ms, and resumes whenever its socket closes."""

    def __init__(self):
        self.heard_at, self.resumes, self._seq, self._resume = [], 0, 0, None

    async def run(self, url):
        while True:
            query = "resume_call=1" if self._resume else "resumable=1"
            with suppress(WebSocketException, OSError):
                async with connect(f"{url}/v1/realtime?{query}", compression=None) as socket:
                    await self._talk(socket)
            await asyncio.sleep(RETRY_S)

    async def _talk(self, socket):
        async def speak():
            while True:
                await socket.send(APPEND)
                await socket.send(json.dumps({"type": "session.event_ack", "server_event_seq": self._seq}))
                await asyncio.sleep(0.2)

        if self._resume:
            asked = {"type": "session.resume", "last_received_server_event_seq": self._seq}
            await socket.send(json.dumps(asked | self._resume))
        async with in_background(speak()):
            async for text in socket:
                event = json.loads(text)
                self._seq = event.get("server_event_seq", self._seq)
                if token := event.get("resume_token"):
                    self.resumes += bool(self._resume)
                    self._resume = {"session_id": event["session"]["id"], "resume_token": token}
                elif event["type"] == "response.output_audio.delta":
                    self.heard_at.append(time.monotonic())


async def deploy():
    with tempfile.TemporaryDirectory() as folder, StoreServer() as store, ExitStack() as stack:

        def start(port):
            flags = ["--store", store.url, "--port", port, "--drain-timeout", 10]
            return stack.enter_context(command(folder, "serve", *flags))

        stack.enter_context(
            command(folder, "worker", "--model", "echo", "--option", "step_ms=200", "--store", store.url)
        )
        gateways = {port: start(port) for port in (free_port(), free_port())}
        front, callers = (
            stack.enter_context(nginx(Path(folder), *gateways.values())),
            [Caller() for _ in range(CALLS)],
        )
        async with in_background(*(caller.run(front.url) for caller in callers)):
            await asyncio.sleep(5)
            for port, old in gateways.items():
                old.terminate()
                await asyncio.to_thread(old.wait)
                await asyncio.to_thread(start, port)
                await asyncio.sleep(5)
            ended_at = time.monotonic()
    lost = sum(caller.heard_at[-1] < ended_at - 2 for caller in callers)
    gaps = [max(after - before for before, after in pairwise(caller.heard_at)) for caller in callers]
    resumes, (median, p99) = sum(caller.resumes for caller in callers), np.percentile(gaps, [50, 99])
    print(f"Two gateways restarted in turn under {CALLS} calls: {lost} lost, {resumes} resumes")
    print(f"  each call's longest gap in its sound: median {median:.2f} s, p99 {p99:.2f} s")
