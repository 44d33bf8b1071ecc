"""What the cascade needs from each of its three stages, whether that runs here or on a server."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from duplex import Persona, Prompt, Turn, Unit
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


class Camera(NamedTuple):
    """What a reply may use of the camera."""

    seen: list[Unit]  # The units of the turn that have an image. With none, the camera is off.
    frame: bytes | None  # The one that the question is taken to be about.
    watched: str | None
    watch: Callable[[str | None], None]


class Chat(Protocol):
    """One call's use of a language model."""

    def prepare(self, history: Sequence[Turn], persona: Persona, frame: bytes | None) -> None:
        """The user has begun to speak, and the next `reply` will probably be about these."""

    def expects_more(self, history: Sequence[Turn], persona: Persona, text: str) -> bool:
        """Whether the user's sentence is unfinished."""

    def reply(self, prompt: Prompt, camera: Camera, language: str | None) -> Generator[Piece, None, None]:
        """To a history that ends with what is to be answered, or to a prompt with a note."""

    def sees(self, image: bytes, thing: str) -> bool: ...


class LanguageModel(Protocol):
    max_sentences: int | None  # Small models ramble, so they are cut off.
    offers_tools: bool
    history_characters: int | None
    misses_small_things: bool  # So it is also shown each part of a frame.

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
