"""Other people's model servers, each on its own code with a scripted model. tests/peers has their options."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx

from tests.support.media import DATA
from tests.support.network import Relay
from tests.support.servers import free_port, gateway, until

ROOT = Path(__file__).parents[2]


class PeerServer:
    folder = scheme = ""

    def __init__(self, **options):
        self._flags, self._ports = [], 1 + options.get("copies", 1)
        for name, value in options.items():
            self._flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]

    def program(self):
        """The interpreter, and the environment whose packages come before its own."""
        return sys.executable, self.folder

    @asynccontextmanager
    async def running(self, **options):
        self.port = free_port(run=self._ports)
        self.url = f"{self.scheme}://127.0.0.1:{self.port}"
        python, packages = self.program()
        (path,) = ROOT.glob(f".venvs/{packages}/lib/*/site-packages")
        env = os.environ | {"PYTHONPATH": str(path), "HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
        program = [
            python,
            ROOT / "tests/peers" / self.folder / "server.py",
            "--port",
            str(self.port),
            *self._flags,
        ]
        with subprocess.Popen(program, env=env, stdout=subprocess.DEVNULL, **options) as self.process:
            try:
                async with httpx.AsyncClient(timeout=30) as self._http:
                    await self._until_up()
                    yield self
            finally:
                self.process.kill()

    async def sessions(self, port=None):
        return (await self._http.get(f"http://127.0.0.1:{port or self.port}/sessions")).json()

    async def _until_up(self):
        async with asyncio.timeout(150):
            while self.process.poll() is None:
                with suppress(httpx.TransportError):
                    return await self._http.get(f"http://127.0.0.1:{self.port}/health")
                await asyncio.sleep(0.1)
        raise AssertionError(f"the {self.folder} peer did not start")


class VllmOmni(PeerServer):
    folder, scheme = "vllm_omni", "vllm-omni+ws"

    def __init__(self, newest=False, **options):
        super().__init__(**{"unit_s": 0.02} | options)
        self._packages = "vllm_omni_newest" if newest else "vllm_omni"

    def program(self):
        return ROOT / ".venvs/vllm_omni/bin/python", self._packages

    async def units(self):
        return [unit for session in await self.sessions() for unit in session["units"]]


class Moshi(PeerServer):
    folder, scheme = "moshi", "moshi+ws"


class SglangOmni(PeerServer):
    folder, scheme = "sglang_omni", "sglang-omni+ws"


class SpeechToSpeech(PeerServer):
    folder, scheme = "speech_to_speech", "realtime+ws"

    async def sessions(self):
        return await super().sessions(self.port + 1)


# One of each kind of link and plugin, besides vLLM-Omni's MiniCPM-o.
EVERY_KIND = {
    "moshi": Moshi,
    "sglang-omni": SglangOmni,
    "speech-to-speech": SpeechToSpeech,
    **{
        plugin: lambda plugin=plugin, **options: VllmOmni(newest=True, plugin=plugin, **options)
        for plugin in ("personaplex", "nemotron", "qwen", "joyai", "aura")
    },
}


@asynccontextmanager
async def one_slot_and_a_spare(peer):
    """A gateway with two ways to one server. The second is used only once `lose_worker` shuts the first."""
    address = f"127.0.0.1:{peer.port}"
    async with Relay(address) as first, Relay(address) as spare:
        urls = [f"{peer.scheme}://{relay.address}?slots=1" for relay in (first, spare)]
        async with gateway(
            urls[0], f"{urls[1]}&overflow_after=600", reference_audio=DATA / "q_see.wav"
        ) as server:
            await until(lambda: server.registry.pool.groups[""].slots == 2, 60)
            server.lose_worker = first.shut
            yield server
