"""A language model's stream as envelopes of speech, clause by clause."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing

from duplex import Prompt
from duplex.model import Envelope
from gateway.models.cascade.clauses import Clauses
from gateway.models.cascade.speakable import Speakable
from gateway.models.cascade.stages import Synthesiser
from gateway.protocols.chat_completions import Piece


def speak(
    pieces: Generator[Piece, None, None],
    prompt: Prompt,
    synthesiser: Synthesiser,
    language: str | None,
    max_sentences: int | None,
    stages: dict[str, float],
) -> Generator[Envelope, None, None]:
    speakable, splitter = Speakable(prompt.speaks), Clauses(max_sentences, language)
    stages |= {"language_model": 0.0, "speech": 0.0}
    usage: dict[str, int] = {}

    def spoken(clauses: list[str]) -> Iterator[Envelope]:
        for clause in clauses:
            started, metadata = time.monotonic(), {}
            payload: dict[str, object] = {"text": clause}
            # A voice of another language would spell a foreign script out, letter by letter.
            has_voice = not language or synthesiser.speaks(language) or _is_latin(clause)
            if prompt.speaks and has_voice and any(map(str.isalnum, clause)):
                speech = synthesiser.speak(clause.replace("_", " "), prompt.persona, language)
                payload |= {"audio": speech.pcm, "warning": speech.warning}
                metadata["audio"] = {"sample_rate": speech.rate}
            stages["speech"] += time.monotonic() - started
            yield {"payload": payload, "metadata": metadata | {"stages": dict(stages), "usage": usage}}

    def the_rest() -> Iterator[Envelope]:
        return spoken(splitter.feed(speakable.flush()) + splitter.flush())

    started = time.monotonic()
    with closing(pieces):
        for piece in pieces:
            usage = piece.usage or usage
            stages["language_model"] += time.monotonic() - started
            # Even an empty one is needed, because an interrupt can only stop a generator where it yields.
            yield {"warning": piece.warning, "truncated": piece.truncated}
            yield from spoken(splitter.feed(speakable.feed(piece.text)))
            if piece.tool_call:
                yield from the_rest()
                yield {"tool_call": piece.tool_call.public_fields | {"extra": piece.tool_call.extra}}
            if splitter.finished:
                return
            started = time.monotonic()
    yield from the_rest()
    yield {"metadata": {"usage": usage}}


def say(prompt: Prompt, synthesiser: Synthesiser, language: str | None) -> Iterator[Envelope]:
    """A set sentence. It is cut into clauses so that it begins soon, and nothing in it is changed."""
    splitter = Clauses(None, language)
    for clause in splitter.feed(prompt.note) + splitter.flush():
        envelope: dict[str, object] = {"text": clause}
        if prompt.speaks and any(map(str.isalnum, clause)):
            speech = synthesiser.speak(clause, prompt.persona, language)
            rate = {"audio": {"sample_rate": speech.rate}}
            envelope |= {"audio": speech.pcm, "warning": speech.warning, "metadata": rate}
        yield envelope


def _is_latin(text: str) -> bool:
    return all(letter < "\u0250" for letter in text if letter.isalpha())
