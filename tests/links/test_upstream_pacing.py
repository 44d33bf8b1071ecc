"""A model server that does not say which unit it answers, on a stepped clock."""

import asyncio
import json
from types import SimpleNamespace

from duplex import Unit
from duplex.contract import Done, Output
from gateway.links.minicpm import MiniCpmLink
from tests.support.clients import b64
from tests.support.media import level
from tests.support.virtual_time import run_stepped


class SlowServer:
    def __init__(self, seconds_per_unit):
        self.seconds_per_unit, self.units = seconds_per_unit, asyncio.Queue()
        self.free_at = 0

    async def send(self, message, text):
        loop = asyncio.get_running_loop()
        self.free_at = max(self.free_at, loop.time()) + self.seconds_per_unit
        loop.call_at(self.free_at, self.units.put_nowait, message)

    async def recv(self):
        await self.units.get()
        return json.dumps({"type": "response.output.delta", "kind": "audio", "audio": b64(bytes(4 * 24_000))})


def test_a_unit_that_waits_behind_another_is_not_taken_for_unanswered():
    async def converse():
        link, answers = MiniCpmLink(SimpleNamespace(name="server"), SlowServer(0.9)), []
        for index in range(8):
            await link.send(Unit(index, 16_000 * index, level(1)))
            answers += [await link.receive(), await link.receive()] if index else []
        return answers

    answers = run_stepped(converse())
    assert [type(answer) for answer in answers] == [Output, Done] * 7
    assert (
        [answer.unit for answer in answers[::2]] == [answer.index for answer in answers[1::2]] == [*range(7)]
    )
