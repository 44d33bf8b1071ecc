"""A companion and an MCP server that answer by themselves, unless a step has stalled or killed them."""

import asyncio
from contextlib import asynccontextmanager

from duplex import Capabilities, Cue, Prompt, Tool, ToolCall, Unit
from duplex.abilities import COMPANION_FEATURES
from duplex.contract import Done, ListedTool, Output, Stop, Summary, Transcript
from gateway.base.logs import current_call
from gateway.links.base import LinkError
from tests.support.accompanied import SPEECH_ONLY

OFFERS = {"speech": SPEECH_ONLY, "full": COMPANION_FEATURES}
MCP_TOOLS = (ListedTool(Tool("read"), True, False), ListedTool(Tool("write"), False, True))


class CompanionWorker:
    def __init__(self, kind, judge):
        self.capabilities, self.judge = Capabilities(duplex=False, features=OFFERS[kind]), judge
        self.link = self._first_call = None
        self.is_dead = self.is_stalled = False
        self.answers_silence = True  # As long as it does, idle prompts keep a call from settling.
        self.wanted_tools = []  # It calls these for the next turn that it reads.

    def loading_progress(self):
        return ""

    async def probe(self):
        return self.capabilities

    @asynccontextmanager
    async def connect(self):
        self._first_call = self._first_call or current_call.get()
        if self.is_dead or current_call.get() != self._first_call:  # It is full for the second caller.
            raise LinkError("companion", "it cannot be reached")
        self.link = Link(self)
        yield self.link

    def change(self, **state):
        vars(self).update(state)
        if self.link:
            self.link.changed.set()


class Link:
    def __init__(self, worker):
        self.capabilities, self._worker, self._judge = worker.capabilities, worker, worker.judge
        self.changed, self._requests, self._pcm = asyncio.Event(), [], b""

    async def send(self, request):
        if isinstance(request, Prompt) and request.task != "summarise":
            self._judge.check_history(request.history)
        elif isinstance(request, Prompt):
            self._judge.was_summarised(request.history, request.note)
        elif isinstance(request, Stop):
            self._requests = [
                each for each in self._requests if getattr(each, "task", "summarise") == "summarise"
            ]
        self._requests.append(request)
        self.changed.set()

    async def receive(self):
        while not self._worker.is_dead:
            if self._worker.is_stalled or not self._requests:
                self.changed.clear()
                await self.changed.wait()
            elif answer := self._answer(self._requests.pop(0)):
                return answer
        raise LinkError("companion", "killed")

    def _answer(self, request):
        judge, worker = self._judge, self._worker
        match request:
            case Unit():
                self._pcm = request.pcm
                return Done(request.index)
            case Cue():
                ends = self._pcm[:200], self._pcm[-200:]
                judge.check(
                    all(each in judge.sound for each in ends), "3: the companion got the wrong samples"
                )
                return Transcript(request.item_id, judge.token("usr"))
            case Prompt(task="summarise"):
                judge.summarised |= {turn.id for turn in request.history}
                return Summary("A summary.")
            case Prompt(task="choose_tools"):
                offered = [tool.name for tool in request.persona.tools]
                names, worker.wanted_tools = [name for name in worker.wanted_tools if name in offered], []
                calls = tuple(ToolCall(judge.token("id"), name, "{}") for name in names)
                return Output(request.epoch, tool_calls=calls, end_of_turn=True)
            case Prompt() if not worker.answers_silence and "said nothing" in str(request.history[-1:]):
                return Output(request.epoch, end_of_turn=True)
            case Prompt():
                text, sound = judge.new_second_word(judge.token("wrd"), 0.6) if request.speaks else ("", b"")
                return Output(request.epoch, sound, text=text, end_of_turn=True)
        return None


class McpServer:
    def __init__(self, judge):
        self.judge = judge
        self.approvals = 0

    async def list_tools(self, server, token):
        return MCP_TOOLS

    async def call_tool(self, server, token, name, arguments):
        self.approvals -= name == "write"
        self.judge.check(self.approvals >= 0, "13: a tool ran without its approval")
        await asyncio.sleep(0.7)
        return self.judge.token("res")
