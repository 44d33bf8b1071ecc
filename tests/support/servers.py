"""Real servers on loopback: in this process, or as the installed command."""

import asyncio
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from gateway import Gateway, Settings
from gateway.base.network import listen
from gateway.server.runner import serving
from gateway.worker.server import WorkerServer
from tests.support.clients import client
from tests.support.media import DATA

ROOT = Path(__file__).parents[2]
COMMAND = str(Path(sys.executable).with_name("duplex-gateway"))
# Its makers ship it in Pipecat. With this variable, no command that a test starts asks the hub for it.
TURN_MODEL = os.environ["DUPLEX_TURN_MODEL"] = str(
    next(ROOT.glob(".venvs/pipecat/lib/*/site-packages/pipecat/audio/turn/*/data/smart-turn-v3.2-cpu.onnx"))
)
os.environ["DUPLEX_COMPANION"] = "off"  # It would load Whisper in every test of a duplex model.
SMALLEST_CASCADE = "cascade?stt=openai/whisper-tiny&vlm=HuggingFaceTB/SmolVLM-256M-Instruct"


async def until(condition, timeout_s=20):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def worker(model, **options):
    server = WorkerServer(model, **options)
    async with server.listen(host="127.0.0.1", port=0) as listener:
        server.url = f"ws://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield server


@asynccontextmanager
async def gateway(*workers, wait=True, certificate=None, **settings):
    with listen("127.0.0.1", 0) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        usual = {
            "turn_model": TURN_MODEL,
            "companion": "off",
            "own_url": f"http://{address}" if "store" in settings else None,
        }
        running = Gateway(Settings(workers=workers, **usual | settings))
        async with serving(running, [listener], certificate):
            await until(lambda: running.ready or not wait)
            yield SimpleNamespace(
                address=address,
                url=f"{'wss' if certificate else 'ws'}://{address}",
                http=f"http://{address}",
                registry=running._running[0],
                app=running,
            )


@asynccontextmanager
async def gateway_for(model, slots=None, **settings):
    async with worker(model, slots=slots) as served, gateway(served.url, **settings) as running:
        running.worker = served
        yield running


@asynccontextmanager
async def calling(model_server, query="", voice=DATA / "q_see.wav", **settings):
    """A client in a call, through a gateway, with a model server or its stand-in."""
    async with (
        model_server.running(),
        gateway(model_server.url + query, reference_audio=voice, **settings) as server,
        client(server) as call,
    ):
        call.server = server
        yield call


def run(*arguments, timeout=120, **options):
    return subprocess.run(
        [COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )


@contextmanager
def command(folder, *arguments, timeout_s=60, program=COMMAND, **options):
    """`serve` or `worker` on a free port, once it says that it is ready."""
    log = Path(folder) / f"{arguments[0]}-{time.monotonic_ns()}.log"
    with log.open("w") as file:
        port = [] if "--port" in arguments else ["--port", "0"]
        process = subprocess.Popen([program, *map(str, arguments), *port], stderr=file, **options)
    try:
        deadline = time.monotonic() + timeout_s
        while not (ready := re.search(r"ready: (\w+://([\d.]+:\d+))", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        process.address, process.log = ready[2], log
        process.url, process.http = f"ws://{ready[2]}", f"http://{ready[2]}"
        yield process
    finally:
        process.send_signal(signal.SIGCONT)
        process.send_signal(signal.SIGINT)
        try:
            process.wait(15)
        finally:
            process.kill()


@asynccontextmanager
async def started(*arguments, **options):
    """`command`, for a test whose own servers must go on answering while it starts and stops."""
    running = command(*arguments, **options)
    process = await asyncio.to_thread(running.__enter__)
    try:
        yield process
    finally:
        await asyncio.to_thread(running.__exit__, None, None, None)


def free_port(kind=socket.SOCK_STREAM, run=1):
    """The first of `run` free ports, below the range from which the system picks its own."""
    # Each test process has its own, because a port is let go of before it is used.
    lowest = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12)
    for first in random.sample(range(lowest, lowest + 900), 100):
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + run):
                probes.enter_context(socket.socket(type=kind)).bind(("127.0.0.1", port))
            return first
    raise AssertionError("no free port")


def hasty(folder, *arguments):
    return started(folder, "-m", "tests.support.hasty", *arguments, program=sys.executable, cwd=ROOT)
