"""Groups a stream of text into pieces worth speaking."""

import math
import re

import sentencex

# After a digit, a full stop may be a decimal point or number a list.
_FULL_STOP = r"(?<!\d)\.|(?<=\d\d)\."
# Of Chinese and Japanese, Indic scripts, Arabic and Urdu, Ethiopic, Armenian, Khmer, Burmese and Tibetan.
_OTHER_STOPS = "\u3002\uff01\uff1f\u0964\u0965\u061f\u06d4\u1362\u1367\u0589\u17d4\u104b\u0f0d"
_CLOSING = "[\"'\u201d\u2019\u00bb)\u300d\u300f]*"
# A Latin mark counts only once a space follows, because it may be inside an address or a number.
_SENTENCE_END = re.compile(rf"(?:{_FULL_STOP}|[!?]){_CLOSING}(?=\s)|[{_OTHER_STOPS}]{_CLOSING}|\n")
_CLAUSE_END = re.compile(r"(?<!\d)[,;:](?=\s)|[\uff0c\u3001\uff1b\u060c\u061b]")
# The first piece is cut short, because the listener is waiting for it.
FIRST_PIECE_WORDS = 6
PIECE_WORDS = 14
# In characters. A shorter phrase may come twice for good reason.
SHORTEST_REPEAT = 12


class Clauses:
    """The pieces join up to the text. With `max_sentences` they end there, or at a repeat."""

    def __init__(self, max_sentences: int | None = None, language: str | None = None) -> None:
        self._language = language or "en"
        self._sentences_left = max_sentences or math.inf
        self._most_words = FIRST_PIECE_WORDS
        self._pending = ""
        self._said: str | None = "" if max_sentences else None

    @property
    def finished(self) -> bool:
        return not self._sentences_left

    def feed(self, text: str) -> list[str]:
        self._pending += text
        pieces = []
        while not self.finished and (cut := _cut(self._pending, self._most_words, self._language)):
            end, ends_sentence = cut
            if self._repeats(self._pending[:end]):
                self._sentences_left = 0
                break
            pieces.append(self._pending[:end])
            self._pending, self._most_words = self._pending[end:], PIECE_WORDS
            self._sentences_left -= ends_sentence
        return pieces

    def flush(self) -> list[str]:
        rest, self._pending = self._pending, ""
        return [rest] if rest.strip() and not self.finished and not self._repeats(rest) else []

    def _repeats(self, piece: str) -> bool:
        if self._said is None:
            return False
        words = re.findall(r"\w+", piece.lower())
        phrase, earlier = f" {' '.join(words)} ", f"{self._said} "
        self._said += phrase.rstrip()
        return len(phrase) > SHORTEST_REPEAT and phrase in earlier


def _is_abbreviation(text: str, language: str) -> bool:
    """The next word has not come yet, so the library is shown one that could begin a sentence."""
    # An initial or the French for Mr, and a day of the month in German.
    if re.search(r"\b[A-Z]\.$", text) or (language == "de" and re.search(r"\b\d\d\.$", text)):
        return True
    counts = (len(list(sentencex.segment(language, text[-40:] + more))) for more in ("", " Lee is here."))
    return len(set(counts)) == 1


def _cut(text: str, most_words: int, language: str) -> tuple[int, bool] | None:
    words = list(re.finditer(r"\S*\w\S*", text))
    if not words:
        return None
    for mark in _SENTENCE_END.finditer(text, words[0].start()):
        if not (mark[0] == "." and _is_abbreviation(text[: mark.end()], language)):
            return mark.end(), True
    if comma := _CLAUSE_END.search(text, words[0].start()):
        return comma.end(), False
    return (words[most_words - 1].end(), False) if len(words) > most_words else None
