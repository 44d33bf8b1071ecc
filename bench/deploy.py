"""Two gateways are restarted in turn, behind nginx, under resumable calls that are billed."""

import asyncio
import json
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from gateway.base.tasks import in_background
from gateway.reporting.queue import LEASE_S
from tests.pool.test_scale_out import nginx
from tests.support.backends import Receiver, hooked
from tests.support.clients import b64
from tests.support.media import tone
from tests.support.network import Relay
from tests.support.servers import free_port, started, until
from tests.support.stores import StoreServer

CALLS, PROCESSES, STORE_S = 200, 4, 0.1
KEY = "shop-key"
APPEND = json.dumps({"type": "input_audio_buffer.append", "audio": b64(tone(0.2, 24_000))})
RETRY_S = 0.2  # As the page waits.


class Caller:
    """It streams to an echo with steps of 200 ms, and resumes whenever its socket closes."""

    def __init__(self):
        self.heard_at, self.resumes, self._seq, self._resume = [], 0, 0, None
        self.hangs_up = self._has_closed = False

    @property
    def id(self):
        return self._resume["session_id"]

    async def run(self, url):
        while not self._has_closed:
            query = f"token={KEY}&" + ("resume_call=1" if self._resume else "resumable=1")
            with suppress(WebSocketException, OSError):
                async with connect(f"{url}/v1/realtime?{query}", compression=None) as socket:
                    await self._talk(socket)
            await asyncio.sleep(RETRY_S)

    async def _talk(self, socket):
        async def speak():
            while not self.hangs_up:
                await socket.send(APPEND)
                await socket.send(json.dumps({"type": "session.event_ack", "server_event_seq": self._seq}))
                await asyncio.sleep(0.2)
            await socket.send(json.dumps({"type": "session.close"}))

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
                self._has_closed |= event["type"] == "session.closed"


async def deploy():
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        enter, store = stack.enter_async_context, stack.enter_context(StoreServer())
        address, hooks = f"127.0.0.1:{store.port}", await enter(Receiver().running())
        slow = store.url.replace(address, (await enter(Relay(address, delay_s=STORE_S / 2))).address)
        flags = ["--store", slow, "--tenants", hooked(folder, hooks.url), "--processes", PROCESSES]

        def start(port):
            return enter(
                started(folder, "serve", *flags, "--port", port, "--drain-timeout", 20, timeout_s=120)
            )

        await enter(started(folder, "worker", "--model", "echo", "--option", "step_ms=200", "--store", slow))
        gateways = {port: await start(port) for port in (free_port(), free_port())}
        front, callers = (
            stack.enter_context(nginx(folder, *gateways.values())),
            [Caller() for _ in range(CALLS)],
        )
        async with in_background(*(caller.run(front.url) for caller in callers)):
            await until(lambda: all(caller.heard_at for caller in callers), 60)
            await asyncio.sleep(5)
            for port, old in gateways.items():
                old.terminate()
                await asyncio.to_thread(old.wait)
                await start(port)
                await asyncio.sleep(5)
            ended_at = time.monotonic()
            for caller in callers:
                caller.hangs_up = True
            await asyncio.sleep(LEASE_S + 15)  # Until any checkpoint that was left behind has been sent.
    lost = sum(caller.heard_at[-1] < ended_at - 2 for caller in callers)
    gaps = [max(after - before for before, after in pairwise(caller.heard_at)) for caller in callers]
    resumes, (median, p99) = sum(caller.resumes for caller in callers), np.percentile(gaps, [50, 99])
    bills = Counter(bill["id"] for bill in hooks.bills)
    missing = sum(caller.id not in bills for caller in callers)
    reasons = dict(Counter(bill["reason"] for bill in hooks.bills))
    print(
        f"Two gateways of {PROCESSES} processes restarted in turn, with a store that answers in {STORE_S} s"
    )
    print(f"  calls: {lost} of {CALLS} lost, {resumes} resumes")
    print(f"  bills: {missing} missing, {bills.total() - len(bills)} doubled, {reasons}")
    print(f"  each call's longest gap in its audio: median {median:.2f} s, p99 {p99:.2f} s")
