"""What the cascade needs from each of its three stages, whether that runs here or on a server."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from duplex import Persona, Turn
from gateway.base.errors import UserError
from gateway.protocols.chat_completions import Piece


def question_about(thing: str) -> str:
    return f"Is there {thing} in the picture? Answer yes or no."


class Recognition(NamedTuple):
    text: str
    language: str | None = None


class Speech(NamedTuple):
    pcm: bytes
    rate: int
    warning: str = ""


class Transcriber(Protocol):
    languages: frozenset[str] | None

    def transcribe(self, pcm: bytes, language: str | None, likely: str | None = None) -> Recognition:
        """With no `language`, it is detected, and in doubt it is the `likely` one."""


class Chat(Protocol):
    """One call's use of a language model."""

    def prepare(self, turns: Sequence[Turn]) -> None:
        """The next `reply` will probably begin with these turns; work ahead on them."""

    def reply(self, turns: Sequence[Turn], persona: Persona) -> Generator[Piece, None, None]: ...

    def sees(self, picture: bytes, thing: str) -> bool: ...

    def expects_more(self, text: str) -> bool: ...


class LanguageModel(Protocol):
    # Small models ramble, and a prompt that asks for brevity makes their answers worse. So they are cut off.
    max_sentences: int | None
    is_large: bool  # It can make sense of several images, of composites, and of what it is told.

    @property
    def takes_tools(self) -> bool: ...

    def new_chat(self) -> Chat: ...


class Synthesiser(Protocol):
    voices: frozenset[str] | None

    def for_call(self) -> "Synthesiser":
        """One whose memory, if it has any, belongs to a single call."""

    def speaks(self, language: str) -> bool: ...

    def speak(self, text: str, persona: Persona, language: str | None) -> Speech: ...


@contextmanager
def fetching(name: str, option: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot load {name} ({type(error).__name__}): check the name and the connection to "
            f"huggingface.co, or point the option {option}= at a local copy"
        ) from error
