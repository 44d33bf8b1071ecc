"""The tool calls of one reply, which a model may write in pieces."""

import msgspec
from msgspec.structs import replace

from duplex import effects as fx
from duplex.contract import ToolCall, Turn
from duplex.conversation import Conversation
from duplex.errors import Refusal

MAX_CALLS = 64
MAX_ARGUMENTS = 256_000


class ToolCalls:
    """A call is complete as soon as its arguments are, so the client can run it while the reply goes on."""

    def __init__(self, reply: fx.ReplyRef, conversation: Conversation, out: list[fx.Effect]) -> None:
        self.count = self.characters = 0
        self._reply = reply
        self._conversation = conversation
        self._out = out
        # By the model's id: the item's id, and the call so far.
        self._open: dict[str, tuple[str, ToolCall]] = {}

    def add(self, piece: ToolCall) -> None:
        if piece.id not in self._open and piece.name:
            self._start(piece)
        if piece.id not in self._open or not piece.arguments:
            return
        item_id, call = self._open[piece.id]
        call = replace(call, arguments=call.arguments + piece.arguments)
        if len(call.arguments) > MAX_ARGUMENTS:
            raise Refusal(
                "invalid_model_output", f"a tool call's arguments are over {MAX_ARGUMENTS} characters"
            )
        self._open[piece.id] = item_id, call
        self.characters += len(piece.arguments)
        self._out.append(fx.ToolArguments(item_id, piece.arguments))
        if _is_json_object(call.arguments):
            self._end(piece.id, complete=True)

    def end(self, complete: bool) -> None:
        for key in list(self._open):
            self._end(key, complete)

    def _start(self, piece: ToolCall) -> None:
        if self.count == MAX_CALLS:
            raise Refusal("invalid_model_output", f"a reply may call at most {MAX_CALLS} tools")
        self.count += 1
        # Servers number their calls anew in each reply, and clients match results by id.
        call = ToolCall(self._conversation.new_id("call"), piece.name)
        item = Turn(self._conversation.new_id("item"), "assistant", tool_call=call)
        self._open[piece.id] = item.id, call
        previous_id = self._conversation.add(item) if self._reply.in_conversation else None
        self._out.append(fx.ToolCallStarted(self._reply, item, previous_id))

    def _end(self, key: str, complete: bool) -> None:
        item_id, call = self._open.pop(key)
        if complete and not call.arguments:
            call = replace(call, arguments="{}")
            self._out.append(fx.ToolArguments(item_id, call.arguments))
        # A call that broke off was never run, so the model must not see it again.
        self._conversation.update(item_id, tool_call=call if complete else None)
        self._out.append(fx.ToolCallEnded(item_id, call, complete))


def _is_json_object(text: str) -> bool:
    try:
        return text.rstrip().endswith("}") and isinstance(msgspec.json.decode(text), dict)
    except (msgspec.DecodeError, RecursionError):
        return False
