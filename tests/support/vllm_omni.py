"""The real vllm-omni: its server as a process, and its client's modules."""

import asyncio
import importlib
import importlib.util
import subprocess
import sys
import types
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx

from tests.support.servers import free_port

ROOT = Path(__file__).parents[2]


def vllm_omni(module):
    """Imports a part that needs no torch, without running the package's start-up code."""
    if "vllm_omni" not in sys.modules:
        package = types.ModuleType("vllm_omni")
        package.__path__ = importlib.util.find_spec("vllm_omni").submodule_search_locations
        sys.modules["vllm_omni"] = package
    return importlib.import_module(f"vllm_omni.{module}")


class Peer:
    """vLLM-Omni's own server with a scripted model. `tests/peers/vllm_omni/server.py` has the options."""

    def __init__(self, **options):
        self._flags = []
        for name, value in ({"unit_s": 0.02} | options).items():
            self._flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]

    @asynccontextmanager
    async def running(self):
        port = free_port()
        self.url = f"vllm-omni+ws://127.0.0.1:{port}"
        program = [ROOT / ".venvs/vllm_omni/bin/python", ROOT / "tests/peers/vllm_omni/server.py"]
        with subprocess.Popen([*program, "--port", str(port), *self._flags]) as process:
            try:
                async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=30) as self._http:
                    await self._until_up(process)
                    yield self
            finally:
                process.kill()

    async def sessions(self):
        return (await self._http.get("/sessions")).json()

    async def units(self):
        return [unit for session in await self.sessions() for unit in session["units"]]

    async def _until_up(self, process):
        async with asyncio.timeout(60):
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    return await self._http.get("/health")
                await asyncio.sleep(0.1)
        raise AssertionError("the vLLM-Omni peer did not start")
