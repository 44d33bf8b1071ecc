"""Shortens a list of turns without breaking it up. Whatever has to fit a history into less room uses this."""

from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from duplex.contract import ToolCall, Turn

# Rules outlast the other turns, but leave them some of the room.
SYSTEM_SHARE = 0.75
# An endless run of tool calls is forgotten in stretches of this many turns.
LONGEST_EXCHANGE = 100
NO_RESULT = "The tool gave no result: its call was cancelled or took too long."


def has_text(turn: Turn) -> bool:
    """The user's speech counts before it is transcribed."""
    return bool(turn.text or turn.tool_call or (turn.spoken and turn.role == "user"))


def fitting(
    turns: Sequence[Turn],
    room: float,
    size: Callable[[Turn], float] = lambda turn: len(turn.text),
    pinned: Collection[str] = (),
) -> list[Turn]:
    """Without the oldest exchanges. The newest always stays, as does any that holds a `pinned` id."""
    exchanges = _exchanges(turns)
    kept = {
        at
        for each in exchanges
        if each is exchanges[-1] or any(turns[at].id in pinned for at in each)
        for at in each
    }
    left = SYSTEM_SHARE * room
    for place, turn in reversed(list(enumerate(turns))):
        if turn.is_rule and size(turn) <= left:
            kept.add(place)
            left -= size(turn)
    room -= sum(size(turns[place]) for place in kept)
    for exchange in reversed(exchanges):
        room -= sum(size(turns[place]) for place in exchange if place not in kept)
        if room < 0:
            break
        kept.update(exchange)
    return [turns[place] for place in sorted(kept)]


def clipped(turns: Sequence[Turn], characters: int) -> list[Turn]:
    """`fitting`, for a strict limit. If that leaves too much, the longest texts lose their starts."""
    turns = fitting(turns, characters)
    lengths = sorted(len(turn.text) for turn in turns)
    for place, length in enumerate(lengths):
        if length > (most := characters // (len(lengths) - place)):
            return [replace(turn, text=turn.text[max(0, len(turn.text) - most) :]) for turn in turns]
        characters -= length
    return turns


def newest_notes(turns: Sequence[Turn], characters: int) -> list[Turn]:
    """The rules that fit. The oldest of them may lose its end."""
    notes: list[Turn] = []
    for turn in reversed(turns):
        if turn.is_rule and characters > 0:
            notes.insert(0, replace(turn, text=turn.text[:characters]))
            characters -= len(turn.text)
    return notes


def paired(turns: Sequence[Turn], still_open: Collection[str]) -> list[Turn]:
    """Every result follows its call, and every call that is no longer open has a result."""
    found: list[Turn] = []
    unanswered: dict[str, int] = {}
    for turn in turns:
        if turn.tool_call and turn.role != "tool":
            unanswered[turn.tool_call.id] = len(found)
        elif turn.tool_call and unanswered.pop(turn.tool_call.id, None) is None:
            continue
        found.append(turn)
    for call_id, place in sorted(unanswered.items(), key=lambda entry: -entry[1]):
        if call_id not in still_open:
            found.insert(
                place + 1, Turn(f"{found[place].id}_end", "tool", NO_RESULT, tool_call=ToolCall(call_id))
            )
    return found


def _exchanges(turns: Sequence[Turn]) -> list[list[int]]:
    """The places of turns that stay or go together: a question, its tool calls and results, its answer."""
    exchanges: list[list[int]] = []
    by_call: dict[str, list[int]] = {}
    for place, turn in enumerate(turns):
        if turn.role == "tool" and turn.tool_call and turn.tool_call.id in by_call:
            by_call[turn.tool_call.id].append(place)
        elif not turn.is_rule:
            if (
                not exchanges
                or len(exchanges[-1]) >= LONGEST_EXCHANGE
                or _begins(turn, turns[exchanges[-1][-1]])
            ):
                exchanges.append([])
            exchanges[-1].append(place)
            if turn.tool_call:
                by_call[turn.tool_call.id] = exchanges[-1]
    return sorted(exchanges, key=max)


def _begins(turn: Turn, previous: Turn) -> bool:
    if turn.role == "user":  # An image belongs with the question beside it.
        return previous.role != "user" or (has_text(turn) and has_text(previous))
    # A reply that follows another was not asked for.
    return previous.role == "assistant" and (turn.once or (bool(previous.text) and turn.spoken))
