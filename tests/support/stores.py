"""A real Redis or Valkey server on loopback."""

import shutil
import signal
import socket
import subprocess
import time
from contextlib import asynccontextmanager, suppress

import redis

from tests.support.servers import free_port, gateway, worker


class StoreServer:
    def __init__(self, *flags):
        self.port, self._flags = free_port(), list(map(str, flags))
        self.url = f"redis://:secret@127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        flags = [flag.format(port=self.port) for flag in self._flags] or ["--port", str(self.port)]
        self._process = subprocess.Popen(
            [program, "--bind", "127.0.0.1", "--save", "", "--requirepass", "secret", *flags],
            stdout=subprocess.DEVNULL,
        )
        wait_for_port(self.port)

    def freeze(self, is_frozen=True):
        self._process.send_signal(signal.SIGSTOP if is_frozen else signal.SIGCONT)

    def fill(self, is_full=True):
        with redis.Redis.from_url(self.url) as client:
            client.config_set("maxmemory", int(is_full))

    def kill(self):
        self._process.kill()
        self._process.wait()


def wait_for_port(port, timeout_s=10):
    for _ in range(50 * timeout_s):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.02)
    raise AssertionError(f"nothing listens on port {port}")


@asynccontextmanager
async def two_gateways(model, slots=None, **settings):
    """They share a store and a worker."""
    with StoreServer() as store:
        async with (
            worker(model, slots=slots) as served,
            gateway(served.url, store=store.url, **settings) as one,
            gateway(served.url, store=store.url, **settings) as other,
        ):
            yield one, other
