"""The open tool calls. A call is written, perhaps in pieces, then issued, then answered or cancelled."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from duplex import effects as fx
from duplex.context import Context
from duplex.contract import ToolCall, Turn
from duplex.conversation import Conversation
from duplex.errors import CallError
from duplex.history import paired
from duplex.replies.playback import Playback
from duplex.replies.reply import Reply

MAX_CALLS = 64  # In one reply.
MAX_OPEN = 2 * MAX_CALLS  # Beyond this, the oldest is cancelled.
MAX_ARGUMENTS = 256_000


class OpenCall(Struct):
    item_id: str
    call: ToolCall
    blocks: bool  # The conversation waits for its result.
    issued_at: float = 0.0
    reply_id: str = ""


@dataclass(eq=False)
class Tools:
    issued: list[OpenCall] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)  # The ids of the last such calls that got no result.
    hosts: dict[str, str] = field(
        default_factory=dict
    )  # By its name, the host of each tool that the gateway runs.
    _writing: dict[str, OpenCall] = field(default_factory=dict)  # By the model's own id for it.

    def attach(self, call: Context, conversation: Conversation, playback: Playback) -> None:
        self._call, self._conversation, self._playback = call, conversation, playback

    @property
    def are_awaited(self) -> bool:
        return any(each.blocks for each in self.issued)

    @property
    def open_items(self) -> set[str]:
        return {each.item_id for each in self.issued}

    @property
    def unfinished_items(self) -> set[str]:
        return {each.item_id for each in self._writing.values()}

    def paired_history(
        self, turns: Sequence[Turn] | None = None, for_companion: bool = False
    ) -> tuple[Turn, ...]:
        """The conversation, or else those turns, with tool calls as their reader can take them."""
        turns = self._conversation.recent() if turns is None else turns
        if "tools" not in (self._call.companion if for_companion else self._call.capabilities.features):
            return tuple(turn for turn in turns if not turn.tool_call)
        return tuple(paired(turns, {each.call.id for each in self.issued}))

    def set_hosts(self, hosts: dict[str, str]) -> None:
        self.hosts = hosts

    def write(self, reply: Reply, piece: ToolCall) -> None:
        if piece.id not in self._writing and piece.name:
            self._start(reply, piece)
        if not (written := self._writing.get(piece.id)):
            self._add_late_extra(piece)
            return
        if len(written.call.arguments) + len(piece.arguments) + len(piece.extra or "") > MAX_ARGUMENTS:
            raise CallError(
                "invalid_model_output", f"a tool call's arguments are over {MAX_ARGUMENTS} characters"
            )
        arguments, extra = written.call.arguments + piece.arguments, piece.extra or written.call.extra
        written.call = replace(written.call, arguments=arguments, extra=extra)
        if not piece.arguments:
            return
        self._playback.send_ahead(reply, fx.ToolArguments(written.item_id, piece.arguments))
        # The client can run it while the reply goes on, unless it wants a reply's calls together.
        if not self._call.config.auto_tools and _is_json_object(written.call.arguments):
            self._finish(reply, [piece.id], complete=True)

    def reply_ended(self, reply: Reply, complete: bool) -> None:
        self._finish(reply, list(self._writing), complete)

    def answer(self, result: Turn) -> tuple[Turn, OpenCall | None]:
        """The result with its call's id, and that call if it is open. A second result is refused."""
        assert result.tool_call
        named = result.tool_call
        for each in self.issued:
            if each.call.id == named.id or (not named.id and each.call.name == named.name):
                return replace(result, tool_call=ToolCall(each.call.id, host=each.call.host)), each
        turns = (item.turn for item in reversed(self._conversation.items))
        last = next((turn for turn in turns if turn.tool_call and turn.tool_call.id == named.id), None)
        if last and last.role == "tool":
            raise CallError(
                "invalid_tool_call_id", f"the call {named.id!r} has a result already", "item.call_id"
            )
        return result, None

    def adopt(self, item_id: str, made: ToolCall) -> None:
        """Wait for the result of a tool call that was issued in an earlier call."""
        self.issued.append(OpenCall(item_id, made, self._blocks(made), self._call.now))
        self.cancel(self.issued[:-MAX_OPEN])

    def close(self, call_id: str) -> None:
        """Its result is in the conversation."""
        self.issued = [each for each in self.issued if each.call.id != call_id]
        self.cancelled = [each for each in self.cancelled if each != call_id]

    def cancel(self, calls: list[OpenCall]) -> None:
        if calls:
            self.issued = [each for each in self.issued if each not in calls]
            self.cancelled = [*self.cancelled, *(each.call.id for each in calls)][-MAX_OPEN:]
            self._call.emit(fx.ToolsCancelled(tuple(each.call.id for each in calls)))

    def cancel_overdue(self) -> bool:
        call = self._call
        overdue = [e for e in self.issued if e.blocks and call.now - e.issued_at > call.limits.tool_timeout_s]
        self.cancel(overdue)
        for each in overdue:
            message = f"The tool {each.call.name!r} gave no result in {call.limits.tool_timeout_s:g} s."
            call.emit(fx.Notice("tool_timeout", message))
        return bool(overdue)

    def _start(self, reply: Reply, piece: ToolCall) -> None:
        if reply.tool_count == MAX_CALLS:
            raise CallError("invalid_model_output", f"a reply may call at most {MAX_CALLS} tools")
        conversation = self._conversation
        # Servers number their calls anew in each reply, and clients match results by id.
        made, item = (
            ToolCall(
                conversation.new_id("call"),
                piece.name,
                model_id=piece.id,
                host=self.hosts.get(piece.name, ""),
            ),
            Turn(conversation.new_id("item"), "assistant"),
        )
        self._writing[piece.id] = OpenCall(item.id, made, self._blocks(made), reply_id=reply.ref.id)
        # The item stays empty until the call is issued, so no history has a call that was never run.
        previous_id = conversation.store(item, "model", call=made) if reply.ref.in_conversation else None
        self._playback.send_ahead(
            reply, fx.ToolCallStarted(reply.ref, replace(item, tool_call=made), previous_id)
        )

    def _blocks(self, made: ToolCall) -> bool:
        auto = self._call.config.auto_tools
        return not (auto and made.name in auto.non_blocking)

    def _add_late_extra(self, piece: ToolCall) -> None:
        """A call is issued as soon as its arguments are whole, and a signature may come after that."""
        issued = next((each for each in reversed(self.issued) if each.call.model_id == piece.id), None)
        if issued and 0 < len(piece.extra or "") <= MAX_ARGUMENTS:
            issued.call = replace(issued.call, extra=piece.extra)
            self._conversation.update(issued.item_id, tool_call=issued.call)

    def _finish(self, reply: Reply, keys: list[str], complete: bool) -> None:
        call, finished = self._call, [self._writing.pop(key) for key in keys]
        for each in finished:
            if complete and not each.call.arguments:
                each.call = replace(each.call, arguments="{}")
                self._playback.send_ahead(reply, fx.ToolArguments(each.item_id, "{}"))
            self._playback.send_ahead(reply, fx.ToolCallEnded(each.item_id, each.call, complete))
        if finished and complete and reply.ref.in_conversation:
            for each in finished:
                each.issued_at = call.now
                self._conversation.update(each.item_id, tool_call=each.call)
            if calls := tuple(each.call for each in finished if not each.call.host):
                self._playback.send_ahead(reply, fx.ToolsIssued(calls, self._playback.heard_so_far()))
            self.issued += finished
            self.cancel(self.issued[:-MAX_OPEN])


def _is_json_object(text: str) -> bool:
    try:
        return text.rstrip().endswith("}") and isinstance(msgspec.json.decode(text), dict)
    except (msgspec.DecodeError, RecursionError):
        return False
