"""Asks the language model whether a turn needs a tool, and whether a result is still wanted."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing

from msgspec.structs import replace

from duplex import Persona, Prompt, Turn
from duplex.input.turn_signals import is_backchannel
from duplex.model import Envelope
from gateway.models.cascade.remote_chat import SPOKEN_STYLE, RemoteChat
from gateway.models.cascade.speakable import Speakable
from gateway.prompts.record import quoted

CHOOSE = "If that needs a tool, call it. If not, answer NONE."
# Some models say a sentence before they call a tool. More text than this is an answer.
LONGEST_PREAMBLE = 160
WANTED = (
    "A user asked for something, and then said more while waiting. Decide whether the later words cancel the "
    "request or replace it with another. Answer CANCELLED or STANDS."
)
_EXAMPLES = [
    ("Book a table for two.", "Oh, forget it.", "CANCELLED"),
    ("Book a table for two.", "No rush, I will wait.", "STANDS"),
    ("Find a train to Leeds.", "Sorry, I meant York.", "CANCELLED"),
    ("Find a train to Leeds.", "It has been a long day.", "STANDS"),
]
WITHDRAWN = "The user has withdrawn or changed this request, so do not mention its result."


def choose_tools(chat: RemoteChat, prompt: Prompt) -> Iterator[Envelope]:
    turns = [*conversation(prompt), Turn("", "system", CHOOSE)]
    plain, text, has_called = Speakable(False), "", False
    persona = Persona(temperature=0, tools=prompt.persona.tools, tool_choice=prompt.persona.tool_choice)
    with closing(chat.complete(turns, persona, thinks=False)) as pieces:
        for piece in pieces:
            call = piece.tool_call and piece.tool_call.public_fields | {"extra": piece.tool_call.extra}
            yield {"warning": piece.warning, "tool_call": call}
            text, has_called = text + plain.feed(piece.text), has_called or bool(call)
            if not has_called and (len(text) > LONGEST_PREAMBLE or text.strip().startswith("NONE")):
                return


def still_wanted(chat: RemoteChat, prompt: Prompt) -> Generator[Envelope, None, Prompt | None]:
    """The prompt without the results that are no longer wanted, or None if that leaves nothing to say."""
    history, due, withdrawn = prompt.history, prompt.note.split(), set()
    for place, turn in enumerate(history):
        if turn.role == "assistant" and turn.tool_call and turn.tool_call.id in due:
            asked = next(
                (each.text for each in reversed(history[:place]) if each.role == "user" and each.text), ""
            )
            since = [
                each.text for each in history[place:] if each.role == "user" and not is_backchannel(each.text)
            ]
            if since and (yield from _is_cancelled(chat, asked, " ".join(since))):
                withdrawn.add(turn.tool_call.id)
    if withdrawn and withdrawn.issuperset(due):
        yield {"warning": "A tool's result was not spoken: the user had withdrawn or changed the request."}
        return None
    marked = (
        replace(turn, text=WITHDRAWN)
        if turn.role == "tool" and turn.tool_call and turn.tool_call.id in withdrawn
        else turn
        for turn in history
    )
    return replace(prompt, history=tuple(marked))


def conversation(prompt: Prompt) -> list[Turn]:
    """Every request of a call begins with this, so that the server need not read the tools again."""
    told = "\n\n".join(filter(None, [prompt.persona.instructions, SPOKEN_STYLE]))
    return [Turn("", "system", told), *(turn for turn in prompt.history if turn.text or turn.tool_call)]


def _is_cancelled(chat: RemoteChat, asked: str, since: str) -> Generator[Envelope, None, bool]:
    """In doubt it is, because a wrong answer is worse than none."""
    turns = [Turn("", "system", WANTED)]
    for request, later, verdict in [*_EXAMPLES, (asked, since, "")]:
        turns.append(Turn("", "user", f"Request: {quoted(request)}\nLater words: {quoted(later)}"))
        turns += [Turn("", "assistant", verdict)] * bool(verdict)
    plain, text = Speakable(False), ""
    with closing(
        chat.complete(turns, Persona(temperature=0, max_output_tokens=2048), thinks=False)
    ) as pieces:
        for piece in pieces:
            yield {}
            if (
                re.search("STANDS|CANCEL", text := text + plain.feed(piece.text).upper())
                or len(text) > LONGEST_PREAMBLE
            ):
                break
    return "STANDS" not in text + plain.flush().upper()
