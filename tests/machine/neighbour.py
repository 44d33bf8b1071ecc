"""Invariant 11: a second caller on the same gateway and worker. Its text starts with `nbr`."""

import asyncio
import re

import numpy as np

from duplex import Prompt, Unit
from duplex.contract import Done, Output
from tests.machine.judge import tokens
from tests.machine.world import KEY
from tests.support.media import solid

LEVEL = -12_000
BAD_TOOL = "get weather"  # Chat servers refuse the space.


class Neighbour:
    def __init__(self, world, judge):
        self._world, self._judge, self._events = world, judge, []
        self.socket = world.connect("/v1/realtime?model=main", KEY, lambda _: None, self._take)

    def talk(self, tool):
        """Whatever trouble the first call is in, this one gets its own answer."""
        self._events.clear()
        audio = {"input": {"format": {"rate": 16_000}, "turn_detection": None}}
        session = {"audio": audio, "instructions": "nbr1", "tools": [{"type": "function", "name": tool}]}
        self._send("session.update", session=session)
        self._send("input_video_frame.append", image=solid((0, 240, 0)))
        self._send("input_audio_buffer.append", audio=np.full(16_000, LEVEL, "<i2").tobytes())
        self._send("input_audio_buffer.commit")
        if not self._judge.model.duplex:
            self._send("response.create")
        for _ in range(30):
            self._world.wait(0.1)
            if any(event.get("delta") == "nbr2" for event in self._events):
                return
        raise AssertionError("11: the second caller got no answer")

    def close(self):
        self.socket.cut(noticed=True)

    def _send(self, type, **fields):
        self.socket.write({"type": type, **fields})

    def _take(self, event):
        self._events.append(event)
        self._judge.check(not tokens(str(event)), "11: the second caller was sent the first one's text")


class NeighbourLink:
    """A scripted model answers the second caller by itself."""

    def __init__(self, worker):
        self.capabilities, self._judge, self._answers = worker.capabilities, worker.judge, asyncio.Queue()

    async def send(self, request):
        text = re.sub(r"b'.*'", "", repr(getattr(request, "history", ())))
        self._judge.check(not tokens(text), "11: the second call's model got the first one's text")
        speech = {"text": "nbr2", "pcm": np.full(2400, LEVEL, "<i2").tobytes()}
        if isinstance(request, Unit):
            samples = set(np.frombuffer(request.pcm, "<i2").tolist())
            self._judge.check(samples <= {0, LEVEL}, "11: the second call's model got the first one's audio")
            if self.capabilities.duplex and LEVEL in samples:
                self._answers.put_nowait(Output(request.epoch, unit=request.index, **speech))
            self._answers.put_nowait(Done(request.index))
        elif isinstance(request, Prompt):
            self._answers.put_nowait(Output(request.epoch, end_of_turn=True, **speech))

    async def receive(self):
        return await self._answers.get()
