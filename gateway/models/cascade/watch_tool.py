"""A reply of a model that is offered the tool for watching, which the cascade runs and no client sees."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from msgspec.structs import replace

from duplex import Persona, ToolCall, Turn
from gateway.models.cascade.watching import LONGEST_THING, WATCH, thing_in
from gateway.protocols.chat_completions import Piece


def reply(
    complete: Callable[[Sequence[Turn], Persona], Generator[Piece, None, None]],
    turns: Sequence[Turn],
    persona: Persona,
    watch: Callable[[str | None], None],
) -> Generator[Piece, None, None]:
    theirs = () if persona.tool_choice == "none" else persona.tools or ()
    # A client that insists on one of its own tools, or has one of this name, gets its way.
    if persona.tool_choice not in (None, "auto", "none") or WATCH.name in (tool.name for tool in theirs):
        yield from complete(turns, persona)
        return
    own: dict[str, ToolCall] = {}
    has_more = False
    with closing(complete(turns, replace(persona, tools=(*theirs, WATCH), tool_choice=None))) as pieces:
        for piece in pieces:
            if (call := piece.tool_call) and (call.name == WATCH.name or call.id in own):
                known = own.get(call.id, ToolCall("watch0001", WATCH.name))
                arguments = (known.arguments + call.arguments)[: 10 * LONGEST_THING]
                own[call.id] = replace(known, arguments=arguments, extra=call.extra or known.extra)
            else:
                has_more |= bool(piece.tool_call or piece.text.strip())
                yield piece
    if not own:
        return
    made = list(own.values())[-1]
    try:
        watch(thing := thing_in(made.arguments))
        result = "You are now watching, and will be told when it appears." if thing else "You have stopped."
    except ValueError:
        made, result = replace(made, arguments="{}"), "That did not work, so you are not watching."
    if not has_more:  # The user has yet to hear an answer.
        done = [Turn("", "assistant", tool_call=made), Turn("", "tool", result, tool_call=made)]
        yield from complete([*turns, *done], replace(persona, tools=theirs or None))
