"""The real link to a chat server, whose HTTP side says only what a step tells it to."""

import asyncio
import base64
import json
import re
from contextlib import asynccontextmanager

import httpx

from duplex import Prompt
from duplex.contract import Failure, Output
from gateway.base.tasks import in_background
from gateway.links.base import LinkOptions
from gateway.links.chat import SPOKEN_TURNS, ChatEndpoint
from tests.machine.judge import tokens
from tests.machine.models import Link, Worker
from tests.machine.neighbour import BAD_TOOL


class ChatWorker(Worker):
    def __init__(self, capabilities, judge):
        super().__init__(capabilities, judge)
        options = LinkOptions()
        http = httpx.AsyncClient(transport=httpx.MockTransport(self._serve))
        options.http = lambda trust: http
        self._real = ChatEndpoint("chat+http://server/v1", options)

    async def probe(self):
        return await self._real.probe()

    @asynccontextmanager
    async def open_link(self):
        async with self._real.connect() as real, in_background((link := TappedLink(self, real)).relay()):
            yield link

    def open_neighbours_link(self):
        return self._real.connect()

    async def _serve(self, request):
        if request.method == "GET":
            return httpx.Response(200, json={"data": [{"id": "omni"}]})
        body, check = json.loads(request.content), self.judge.check
        text = re.sub(r"base64,[^']*|\\n", " ", str(body))
        names = [tool["function"]["name"] for tool in body.get("tools", ())]
        if not self.is_first_call:
            check(not tokens(text), "11: the second caller's request has the first one's text")
            if BAD_TOOL in names:
                return httpx.Response(400, text="Invalid tools[0].function.name")
            return httpx.Response(200, content=_event(content="nbr2") + b"data: [DONE]\n")
        prompt, events = self.link.asked
        # The newest spoken turns go as audio, in place of their captions.
        as_audio = [turn for turn in prompt.history if turn.id in self.link.committed][-SPOKEN_TURNS:]
        said = {word for turn in prompt.history if turn not in as_audio for word in tokens(turn.text)}
        check("nbr" not in text, "11: a request has the second caller's text")
        check(names == [tool.name for tool in prompt.persona.tools or ()], "11: a request lost its tools")
        check(said <= set(tokens(text)), "10: a request lacks some of its prompt")

        async def stream():
            while event := await events.get():
                yield event

        return httpx.Response(200, content=stream())


class TappedLink(Link):
    """The steps and the judge use it like a scripted link, but everything goes through the real one."""

    asked = None  # The last prompt, and the events of its response.

    def __init__(self, worker, real):
        super().__init__(worker)
        self.capabilities, self._real = real.capabilities, real

    async def relay(self):
        while True:
            Link.answer(self, await self._real.receive())

    async def send(self, request):
        self.note(request)
        if isinstance(request, Prompt):
            self.asked = request, asyncio.Queue()
        await self._real.send(request)

    def answer(self, *answers):
        for each in answers or [None]:
            if isinstance(each, Failure):
                self.asked[1].put_nowait(b'data: {"error": "no"}\n')
            elif isinstance(each, Output) and each.epoch == self.epoch and not each.speak_up:
                self._stream(each)
            else:  # What no chat server does.
                super().answer(*filter(None, [each]))

    def _stream(self, output):
        calls = [
            {"index": index, "id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for index, call in enumerate(output.tool_calls)
        ]
        audio = {"data": base64.b64encode(output.pcm).decode(), "transcript": output.text}
        for event in (
            [b"data: [DONE]\n", None] if output.end_of_turn else [_event(audio=audio, tool_calls=calls)]
        ):
            self.asked[1].put_nowait(event)


def _event(**delta):
    return f"data: {json.dumps({'choices': [{'delta': delta}]})}\n".encode()
