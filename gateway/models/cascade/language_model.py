"""What the cascade needs from a language model, and how the conversation is laid out for it."""

from collections.abc import Generator, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from duplex import Persona, Turn

# Earlier questions keep their pictures: shown only the newest, a small model repeats its last answer.
ILLUSTRATED_TURNS = 3


class Chat(Protocol):
    """One call's use of a language model."""

    def prepare(self, turns: Sequence[Turn]) -> None:
        """The next `reply` will probably begin with these turns; work ahead on them."""

    def reply(self, turns: Sequence[Turn], persona: Persona) -> Generator[str, None, None]: ...


class LanguageModel(Protocol):
    # Small models ramble, and a prompt that asks for brevity makes their answers worse. So they are cut off.
    max_sentences: int | None

    def new_chat(self) -> Chat: ...


def as_shown(history: Sequence[Turn], instructions: str | None, camera: Mapping[str, bytes]) -> list[Turn]:
    """Alternating turns. One with no picture of its own gets what `camera` saw, by the turn's id."""
    turns = [Turn("", "system", instructions)] if instructions else []
    for turn in history:
        if turns and turns[-1].role == turn.role:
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
