"""A TCP relay on loopback whose connections a test can break."""

import asyncio
import time
from contextlib import suppress


class Relay:
    def __init__(self, address, bits_per_s=None, delay_s=0):
        """`delay_s` is added in each direction."""
        self._delay_s = delay_s
        self._bits_per_s, self._first_bytes = bits_per_s, {}
        self.lead_to(address)
        self._pairs, self._dead, self._tasks = [], set(), set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.url, self.http = f"ws://{self.address}", f"http://{self.address}"
        return self

    async def __aexit__(self, *_):
        self.shut()
        await asyncio.gather(*self._tasks)

    def lead_to(self, address):
        """Where new connections go."""
        self._host, _, self._port = address.rpartition(":")

    def shut(self):
        """As if the server were gone for good."""
        self._server.close()
        self.cut()

    def cut(self, half_open=False):
        """With `half_open`, the server is not told: what it sends goes nowhere."""
        for near, far in self._pairs:
            near.transport.abort()
            self._dead.add(far) if half_open else far.transport.abort()

    def go_silent(self, only=b""):
        """Neither end is told, and what they send goes nowhere. New connections work.

        `only` picks the connections whose first bytes have it.
        """
        for pair in self._pairs:
            if only in self._first_bytes.get(pair[1], b""):
                self._dead.update(pair)

    async def _join(self, near_reader, near):
        self._tasks.add(asyncio.current_task())
        far_reader, far = await asyncio.open_connection(self._host, self._port)
        self._pairs.append((near, far))

        async def pump(reader, writer):
            on_the_way = asyncio.Queue()

            async def deliver():
                while arriving := await on_the_way.get():
                    await asyncio.sleep(arriving[0] - time.monotonic())
                    if not writer.is_closing() and writer not in self._dead:
                        writer.write(arriving[1])

            delivering = asyncio.create_task(deliver())
            with suppress(OSError):
                while data := await reader.read(8192):
                    self._first_bytes.setdefault(writer, data)
                    await asyncio.sleep(8 * len(data) / self._bits_per_s if self._bits_per_s else 0)
                    on_the_way.put_nowait((time.monotonic() + self._delay_s, data))
            on_the_way.put_nowait(None)
            await delivering
            if writer not in self._dead:
                writer.close()

        await asyncio.gather(pump(near_reader, far), pump(far_reader, near))
