"""Takes out of a model's stream of text what is not to be said, however the stream is cut."""

import re
import unicodedata

_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL)
_OPEN_THOUGHT = re.compile(r"<(t(h(i(n(k(>.*)?)?)?)?)?)?\Z", re.DOTALL)
_LINK = re.compile(r"\[([^][]{0,200})\]\([^)\s]{0,500}\)|https?://\S{0,500}(?=\s)")
_OPEN_LINK = re.compile(r"\[[^][]{0,200}(\](\([^)\s]{0,500})?)?\Z|h(t(t(p(s?(:(/(/\S{0,500})?)?)?)?)?)?)?\Z")
_MARKUP = "*#`~"


class Speakable:
    """Text that is only read keeps its links, emoji and Markdown, and loses just the thoughts."""

    def __init__(self, is_spoken: bool) -> None:
        self._is_spoken = is_spoken
        self._maybe_thought = self._maybe_link = ""

    def feed(self, text: str) -> str:
        text, self._maybe_thought = _split(_OPEN_THOUGHT, _THOUGHT.sub("", self._maybe_thought + text))
        if len(self._maybe_thought) > 100:  # Only a thought's end is of use.
            self._maybe_thought = "<think>" + self._maybe_thought[-len("</think>") :]
        if not self._is_spoken:
            return text
        text = _LINK.sub(lambda link: link[1] or "", self._maybe_link + text)
        text, self._maybe_link = _split(_OPEN_LINK, text)
        return _without_symbols(text)

    def flush(self) -> str:
        rest = self._maybe_link + ("" if self._maybe_thought.startswith("<think>") else self._maybe_thought)
        self._maybe_thought = self._maybe_link = ""
        return _without_symbols(re.sub(r"https?://\S*", "", rest)) if self._is_spoken else rest


def _split(opening: re.Pattern[str], text: str) -> tuple[str, str]:
    """What is certain, and the end that may turn out to be the start of something to take out."""
    found = opening.search(text)
    return (text[: found.start()], found[0]) if found else (text, "")


def _without_symbols(text: str) -> str:
    text = text.replace("_", " ")
    return "".join(letter for letter in text if letter not in _MARKUP and not _is_pictorial(letter))


def _is_pictorial(letter: str) -> bool:
    """Emoji, and the invisible characters that join and colour them. The degree sign lies below them."""
    return letter in "\u200d\ufe0f\u20e3" or (
        letter >= "\u2190" and unicodedata.category(letter) in ("So", "Sk")
    )
