"""Lays the conversation out for a language model."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from msgspec.structs import replace

from duplex import Turn

# Earlier questions keep their images: shown only the newest, a small model repeats its last answer.
ILLUSTRATED_TURNS = 3


def as_shown(
    history: Sequence[Turn], instructions: str | None, camera: Mapping[str, bytes], joins_texts: bool = True
) -> list[Turn]:
    """Alternating turns. One with no image of its own gets what `camera` saw, by the turn's id.

    A server's request joins texts itself, after it has left out those that do not fit its context.
    """
    turns = [Turn("", "system", instructions)] if instructions else []
    for turn in history:
        if turn.tool_call:
            turns.append(turn)
        elif (
            turns
            and turns[-1].role == turn.role
            and not turns[-1].tool_call
            and (joins_texts or not (turn.text and turns[-1].text))
        ):
            text = f"{turns[-1].text} {turn.text}".strip()
            turns[-1] = replace(turn, text=text, images=turns[-1].images + turn.images)
        elif turn.text or turn.images or turn is history[-1]:
            turns.append(turn)
    room = ILLUSTRATED_TURNS
    for place, turn in reversed(list(enumerate(turns))):
        seen = (camera[turn.id],) if turn.role == "user" and turn.id in camera else ()
        turns[place] = replace(turn, images=(turn.images or seen) if room else ())
        room -= bool(turns[place].images)
    return turns


def last_request(history: Sequence[Turn]) -> list[Turn]:
    """A user who went on before hearing any answer has several turns in a row."""
    return list(takewhile(lambda turn: turn.role == "user", reversed(history)))[::-1]
