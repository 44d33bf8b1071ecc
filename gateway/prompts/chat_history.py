"""A conversation as chat messages, in the shape that the strictest templates insist on.

That is one system message, and then the user and the assistant by turns, with the user first and last. Each
tool call is followed at once by its result.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import msgspec

from duplex import ToolCall, Turn

Message = dict[str, Any]

NO_RESULT = "The tool has not answered yet."
CALL_BEGINS, GO_ON = "(The call begins.)", "(Go on.)"


def messages(turns: Sequence[Turn], parts_of: Callable[[Turn], list[Message]]) -> list[Message]:
    """`parts_of` gives a turn's content."""
    # A system turn at the very end is what the model is to respond to, so it keeps its place.
    notes = len(list(takewhile(lambda turn: turn.role == "system", reversed(turns[1:]))))
    earlier = turns[: len(turns) - notes]
    told = "\n\n".join(turn.text for turn in earlier if turn.role == "system")
    found: list[Message] = []
    for turn, result in _with_results(earlier):
        if turn.tool_call:
            _add_call(found, turn.tool_call, result)
        elif turn.role != "system":
            _add(found, turn.role, parts_of(turn))
    for turn in turns[len(earlier) :]:
        _add(found, "user", [text_part(f"({turn.text})")])
    if not found or found[0]["role"] != "user":
        found.insert(0, {"role": "user", "content": [text_part(CALL_BEGINS)]})
    if found[-1]["role"] == "assistant":
        _add(found, "user", [text_part(GO_ON)])
    return [{"role": "system", "content": told}] * bool(told) + list(map(_plain, found))


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def _with_results(turns: Sequence[Turn]) -> Iterator[tuple[Turn, str]]:
    """A call is moved to the place of its result."""
    made = {turn.tool_call.id: turn for turn in turns if turn.role != "tool" and turn.tool_call}
    answered = {turn.tool_call.id for turn in turns if turn.role == "tool" and turn.tool_call}
    for turn in turns:
        if turn.role == "tool" and turn.tool_call and turn.tool_call.id in made:
            yield made[turn.tool_call.id], turn.text
        elif turn.role != "tool" and not (turn.tool_call and turn.tool_call.id in answered):
            yield turn, NO_RESULT


def _add(found: list[Message], role: str, parts: list[Message]) -> None:
    if found and found[-1]["role"] == role:
        found[-1]["content"] += parts
    elif parts:
        found.append({"role": role, "content": parts})


def _add_call(found: list[Message], call: ToolCall, result: str) -> None:
    """Calls in a row were made together, so they share a message."""
    asking = next((each for each in reversed(found) if each["role"] != "tool"), None)
    if asking is None or asking["role"] != "assistant":
        found.append(asking := {"role": "assistant", "content": []})
    made = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    extra = {} if call.extra is None else {"extra_content": msgspec.json.decode(call.extra)}
    asking.setdefault("tool_calls", []).append(made | extra)
    found.append({"role": "tool", "tool_call_id": call.id, "content": [text_part(result)]})


def _plain(message: Message) -> Message:
    """Templates of models that read only text want a string."""
    if any(part["type"] != "text" for part in message["content"]):
        return message
    return message | {"content": " ".join(part["text"] for part in message["content"])}
