"""Takes out of a model's stream of text what is not to be said, however the stream is cut."""

import re
import unicodedata

_TAGS = "think|thinking|thought|thoughts|reasoning|reflection|analysis|scratchpad"
_THOUGHT = re.compile(rf"<({_TAGS})>.*?</\1>", re.DOTALL | re.IGNORECASE)
_OPEN_THOUGHT = re.compile(rf"<(?:({_TAGS})>.*|[a-z]{{0,10}})\Z", re.DOTALL | re.IGNORECASE)
# An image, a link whose text is kept, a bare address, or a tag.
_LINK = re.compile(
    r"!\[[^][]{0,200}\]\([^)]{0,500}\)"
    r"|\[([^][]{0,200})\]\([^)\s]{0,500}\)"
    r"|https?://\S{0,500}(?=\s)"
    r"|</?[a-z]{1,10} ?/?>"
)
# The start of any of those, at the end of what has come so far.
_OPEN_LINK = re.compile(
    r"(!|!?\[[^][]{0,200}(\](\([^)]{0,500})?)?"
    r"|\b(h|ht|htt|https?(:/?)?|https?://\S{0,500})"
    r"|</?[a-z]{0,10} ?/?)\Z"
)
_EMPHASIS = re.compile(r"(?<![^\W_])_+|_+(?![^\W_])")
_MARKUP = "*#`~"


class Speakable:
    """Text that is only read keeps its links, emoji and Markdown, and loses just the thoughts."""

    def __init__(self, is_spoken: bool) -> None:
        self._is_spoken = is_spoken
        self._last = ""
        self._maybe_thought = self._maybe_link = ""

    def feed(self, text: str) -> str:
        text, self._maybe_thought = _split(_OPEN_THOUGHT, _THOUGHT.sub("", self._maybe_thought + text))
        if len(self._maybe_thought) > 100:  # Only a thought's two tags are of use.
            self._maybe_thought = self._maybe_thought[:20] + " " + self._maybe_thought[-20:]
        if not self._is_spoken:
            return text
        text = _LINK.sub(lambda link: link[1] or "", self._maybe_link + text)
        text, self._maybe_link = _split(_OPEN_LINK, text)
        # An underscore belongs to a name or marks emphasis, and only its neighbours tell which.
        certain = text if self._maybe_link else text.rstrip("_")
        self._maybe_link = self._maybe_link or text[len(certain) :][-8:]
        return self._without_symbols(certain)

    def flush(self) -> str:
        rest = self._maybe_link + ("" if ">" in self._maybe_thought else self._maybe_thought)
        self._maybe_thought = self._maybe_link = ""
        return self._without_symbols(re.sub(r"https?://\S*", "", rest)) if self._is_spoken else rest

    def _without_symbols(self, text: str) -> str:
        before, self._last = self._last, text[-1:] or self._last
        text = _EMPHASIS.sub("", before.replace("_", " ") + text)[len(before) :]
        return "".join(letter for letter in text if letter not in _MARKUP and not _is_pictorial(letter))


def _split(opening: re.Pattern[str], text: str) -> tuple[str, str]:
    """What is certain, and the end that may turn out to be the start of something to take out."""
    found = opening.search(text)
    return (text[: found.start()], found[0]) if found else (text, "")


def _is_pictorial(letter: str) -> bool:
    """Emoji, and the invisible characters that join and colour them. The degree sign lies below them."""
    return letter in "\u200d\ufe0f\u20e3" or (
        letter >= "\u2190" and unicodedata.category(letter) in ("So", "Sk")
    )
