"""The tools that the gateway runs itself: those of the operator's MCP servers, and Live's delegation.

To the model they are ordinary tools, and their calls are open calls like any other.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.config import McpChoice
from duplex.context import Context
from duplex.contract import ListedTool, Tool, ToolCall, Turn
from duplex.conversation import Conversation
from duplex.errors import CallError
from duplex.replies.playback import Playback
from duplex.tools import OpenCall, Tools

CLIENT = "(client)"  # The host of the tool by which a model delegates.
DELEGATE = Tool(
    "delegate",
    "Hands the user's request to a backend that can look things up and take actions. Call it for anything "
    "that you cannot answer or do from the conversation alone.",
    {"type": "object", "properties": {}},
)
DELEGATED = "The backend has the request. Its answer will follow."
REMEMBERED_CALLS = 32
RELIST_S = 30


@dataclass(eq=False)
class HostedTools:
    _listed: dict[str, tuple[ListedTool, ...]] = field(default_factory=dict)  # By the server's name.
    _asked_at: dict[str, float] = field(default_factory=dict)
    _listings: dict[str, fx.McpListing] = field(default_factory=dict)
    _calls: dict[str, fx.McpCall] = field(default_factory=dict)  # By the tool call's id.
    _failures: dict[str, str] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def attach(self, call: Context, conversation: Conversation, playback: Playback, tools: Tools) -> None:
        self._call, self._conversation, self._playback, self._tools = call, conversation, playback, tools

    @property
    def is_used(self) -> bool:
        return bool(self._tools.hosts or self._calls)

    def offered(self) -> tuple[Tool, ...]:
        """The tools that the model is to have under the present settings."""
        call = self._call
        found = {DELEGATE.name: (CLIENT, DELEGATE)} if call.config.delegates_to_client else {}
        for choice, listed in self._allowed():
            if self._call.config.shows_calls_to(choice.label) or not self._needs_approval(choice, listed):
                name = _model_name(choice, listed)
                found[name] = choice.label, replace(listed.tool, name=name)
        own = {tool.name for tool in call.config.persona.tools or ()}
        found = {name: each for name, each in found.items() if name not in own and "tools" in call.features}
        self._tools.set_hosts({name: host for name, (host, _) in found.items()})
        return tuple(tool for _, tool in found.values())

    def list_due(self, named: tuple[McpChoice, ...] = ()) -> None:
        """Lists each server that has not been, and again those that the client has just `named`."""
        call = self._call
        for choice in self._choices() if "tools" in call.features else ():
            is_due = (
                choice.server not in self._listed
                and call.now >= self._asked_at.get(choice.server, -RELIST_S) + RELIST_S
            )
            if is_due or choice in named:
                self._asked_at[choice.server] = call.now
                listing = fx.McpListing(self._conversation.new_id("item"), choice.label, "in_progress")
                self._listings[choice.server] = listing
                call.emit(listing, fx.ListTools(choice.server))

    def listed(self, event: ev.ToolsListed) -> None:
        if not event.failure:
            self._listed[event.server] = event.tools
        tools = tuple(listed for choice, listed in self._allowed() if choice.server == event.server)
        listing = replace(
            self._listings[event.server], state="failed" if event.failure else "completed", tools=tools
        )
        self._listings[event.server] = listing
        self._call.emit(listing)
        self._failures[event.server] = event.failure

    def warn(self) -> None:
        """Call this only once the client has had the chance to give its settings."""
        for server, failure in self._failures.items():
            if failure:
                self._warn_once(f"The tools of {server!r} could not be listed: {failure}.")
        for choice, listed in self._allowed():
            if not self._call.config.shows_calls_to(choice.label) and self._needs_approval(choice, listed):
                self._warn_once(
                    f"Some tools of {choice.label!r} need approval, which this client cannot give."
                )

    def advance(self, has_all_transcripts: bool) -> Iterator[ev.AddItem]:
        """Starts new calls, and yields the results that are known at once."""
        issued = {each.call.id: each for each in self._tools.issued if each.call.host}
        for call_id, state in list(self._calls.items()):
            if call_id not in issued and state.state in ("awaits_approval", "in_progress"):
                self._tell(replace(state, state="failed", output="The call was cancelled or took too long."))
        for each in issued.values():
            if each.call.host != CLIENT and each.call.id not in self._calls:
                yield from self._start(each)
            elif each.call.host == CLIENT and has_all_transcripts:  # The client works its task out from them.
                self._call.emit(fx.Delegated(f"delegation_{each.call.id}"))
                yield ev.AddItem(
                    Turn("", "tool", DELEGATED, tool_call=ToolCall(each.call.id)), origin="model"
                )

    def approve(self, event: ev.Approve) -> Iterator[ev.AddItem]:
        waiting = (each for each in self._calls.values() if each.state == "awaits_approval")
        if not (state := next((each for each in waiting if each.approval_id == event.request_id), None)):
            message = f"no tool call waits for the approval {event.request_id!r}"
            raise CallError("item_not_found", message, "item.approval_request_id")
        self._call.emit(
            fx.Approved(
                event.item_id or self._conversation.new_id("item"), event.request_id, event.is_approved
            )
        )
        if event.is_approved:
            yield from self._run(state)
        else:
            yield from self.ran(
                ev.ToolRan(state.call.id, f"The user did not approve it. {event.reason}".strip(), True)
            )

    def ran(self, event: ev.ToolRan) -> Iterator[ev.AddItem]:
        state = self._calls.get(event.call_id)
        if state and state.state in ("awaits_approval", "in_progress"):
            self._tell(
                replace(state, state="failed" if event.has_failed else "completed", output=event.output)
            )
            text = f"The tool failed: {event.output}" if event.has_failed else event.output
            is_named = any(choice.label == state.call.host for choice in self._call.config.mcp)
            result = Turn("", "tool", text, tool_call=ToolCall(event.call_id))
            yield ev.AddItem(result, then="wait" if is_named else "speak", origin="model")

    def leave(self) -> Iterator[ev.AddItem]:
        """The call moves. A tool that was running is not run again, because it may have taken effect."""
        self._asked_at = {}
        for call_id in [each for each, state in self._calls.items() if state.state == "in_progress"]:
            yield from self.ran(ev.ToolRan(call_id, "It was interrupted, and may or may not have run.", True))

    def retrieve(self, item_id: str) -> bool:
        states: list[fx.McpListing | fx.McpCall] = [*self._listings.values(), *self._calls.values()]
        found = [replace(each, is_retrieved=True) for each in states if each.item_id == item_id]
        self._call.emit(*found)
        return bool(found)

    def _start(self, opened: OpenCall) -> Iterator[ev.AddItem]:
        state = fx.McpCall(opened.item_id, opened.reply_id, opened.call, "awaits_approval")
        finished = [each for each, old in self._calls.items() if old.state in ("completed", "failed")]
        self._calls = {
            each: old for each, old in self._calls.items() if each not in finished[:-REMEMBERED_CALLS]
        }
        if (found := self._find(opened.call)) and self._needs_approval(*found):
            self._tell(replace(state, approval_id=self._conversation.new_id("approval")))
        else:
            self._calls[opened.call.id] = state
            yield from self._run(state)

    def _run(self, state: fx.McpCall) -> Iterator[ev.AddItem]:
        if found := self._find(state.call):
            self._tell(replace(state, state="in_progress"))
            self._call.emit(
                fx.RunTool(state.call.id, found[0].server, found[1].tool.name, state.call.arguments)
            )
        else:
            yield from self.ran(ev.ToolRan(state.call.id, "It is no longer offered.", True))

    def _tell(self, state: fx.McpCall) -> None:
        self._calls[state.call.id] = state
        self._playback.send_after_calls(state)

    def _find(self, made: ToolCall) -> tuple[McpChoice, ListedTool] | None:
        return next(
            (each for each in reversed(list(self._allowed())) if _model_name(*each) == made.name), None
        )

    def _choices(self) -> list[McpChoice]:
        named = {choice.server: choice for choice in self._call.config.mcp}
        return [named.get(server, McpChoice(server, server)) for server in self._call.limits.mcp_servers]

    def _allowed(self) -> Iterator[tuple[McpChoice, ListedTool]]:
        for choice in self._choices():
            for listed in self._listed.get(choice.server, ()):
                if choice.allowed.matches(listed.tool.name, listed.is_read_only):
                    yield choice, listed

    def _needs_approval(self, choice: McpChoice, listed: ListedTool) -> bool:
        """A client can ask for more approvals than the operator does, and never for fewer."""
        facts = listed.tool.name, listed.is_read_only
        is_asked_for = choice.always_ask and choice.always_ask.matches(*facts)
        return listed.needs_approval or bool(
            is_asked_for and not (choice.never_ask and choice.never_ask.matches(*facts))
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < REMEMBERED_CALLS:
            self._warned.add(message)
            self._call.emit(fx.Notice("mcp_unavailable", message))


def _model_name(choice: McpChoice, listed: ListedTool) -> str:
    """Chat servers take only such names."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", f"{choice.server}__{listed.tool.name}")[:64]
