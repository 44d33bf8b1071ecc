"""Groups a stream of text into pieces worth speaking."""

import math
import re

# A full stop after a digit, an initial or a title may not end a sentence.
_FULL_STOP = r"(?<!\d)(?<!\b[A-Z])(?<!\b[MD]r)(?<!\bMrs)(?<!\bSt)\.|(?<=\d\d)\.(?=\s)"
_SENTENCE_END = re.compile(rf"(?:{_FULL_STOP}|[!?\u3002\uff01\uff1f])[\"\u201d')]*|\n")
_CLAUSE_END = re.compile(r"(?<!\d)[,;:]")
# The first piece is cut short, because the listener is waiting for it.
FIRST_PIECE_WORDS = 6
PIECE_WORDS = 14


class Clauses:
    """The pieces join up to the text, as far as its first `max_sentences` sentences."""

    def __init__(self, max_sentences: int | None = None) -> None:
        self._sentences_left = max_sentences or math.inf
        self._most_words = FIRST_PIECE_WORDS
        self._pending = ""

    @property
    def finished(self) -> bool:
        return not self._sentences_left

    def feed(self, text: str) -> list[str]:
        self._pending += text
        pieces = []
        while not self.finished and (cut := _cut(self._pending, self._most_words)):
            end, ends_sentence = cut
            pieces.append(self._pending[:end])
            self._pending, self._most_words = self._pending[end:], PIECE_WORDS
            self._sentences_left -= ends_sentence
        return pieces

    def flush(self) -> list[str]:
        rest, self._pending = self._pending, ""
        return [rest] if rest.strip() and not self.finished else []


def _cut(text: str, most_words: int) -> tuple[int, bool] | None:
    words = list(re.finditer(r"\S*\w\S*", text))
    if not words:
        return None
    for mark in _SENTENCE_END.finditer(text, words[0].start()):
        if not re.match(r"[A-Za-z0-9]", text[mark.end() :]) or mark[0] == "\n":
            return mark.end(), True
    if comma := _CLAUSE_END.search(text, words[0].start()):
        return comma.end(), False
    return (words[most_words - 1].end(), False) if len(words) > most_words else None
