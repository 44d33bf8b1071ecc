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
    r"|</?(?:[abipu]|br|hr|em|strong|code|pre|span|div|li|[ou]l|h[1-6]) ?/?>"
)
# The start of any of those, at the end of what has come so far.
_OPEN_LINK = re.compile(
    r"(!|!?\[[^][]{0,200}(\](\([^)]{0,500})?)?"
    r"|\b(h|ht|htt|https?(:/?)?|https?://\S{0,500})"
    r"|</?[a-z1-6]{0,10} ?/?)\Z"
)
_GAP = "\0"  # Stands for something that was taken out, until its neighbours are known.
_MARKS = "*_~#`\0"
_PIECE = re.compile(r"([*_~#`\0])\1*|.", re.DOTALL)
_SIGNS = "\u266d\u266e\u2716\u2795\u2796\u2797"  # Flat and natural, and the emoji for arithmetic.


class Speakable:
    """Text that is only read keeps its links, emoji and Markdown, and loses just the thoughts."""

    def __init__(self, is_spoken: bool) -> None:
        self._is_spoken = is_spoken
        self._last = "\n"
        self._open: set[str] = set()  # The marks of emphasis that have been taken out and not yet closed.
        self._marks = ""  # Those at the end of the text so far. Only what follows tells what they are.
        self._maybe_thought = self._maybe_link = ""

    def feed(self, text: str) -> str:
        text, self._maybe_thought = _split(_OPEN_THOUGHT, _THOUGHT.sub("", self._maybe_thought + text))
        if len(self._maybe_thought) > 100:  # Only a thought's two tags are of use.
            self._maybe_thought = self._maybe_thought[:20] + " " + self._maybe_thought[-20:]
        if not self._is_spoken:
            return text
        text = _LINK.sub(lambda link: link[1] or _GAP, self._maybe_link + text)
        text, self._maybe_link = _split(_OPEN_LINK, text)
        return self._without_markup(text)

    def flush(self) -> str:
        rest = self._maybe_link + ("" if ">" in self._maybe_thought else self._maybe_thought)
        self._maybe_thought = self._maybe_link = ""
        return (
            self._without_markup(re.sub(r"https?://\S*", "", rest), is_last=True) if self._is_spoken else rest
        )

    def _without_markup(self, text: str, is_last: bool = False) -> str:
        text = self._marks + "".join(_GAP if _is_pictorial(letter) else letter for letter in text)
        end = len(text) if is_last else max(len(text.rstrip(_MARKS)), len(text) - 20)
        kept, self._marks = "", text[end:]
        for piece in _PIECE.finditer(text, 0, end):
            said = piece[0]
            if piece[1]:
                after = text[piece.end() : piece.end() + 20].lstrip(_MARKS)[:1] or " "
                is_markup = self._is_markup(said, self._last, after)
                # Two numbers must not run together.
                said = " " * (self._last.isdigit() and after.isdigit()) if is_markup else said
            kept += said
            if said and (said not in " \t" or self._last != "\n"):
                self._last = said[-1]
        return kept

    def _is_markup(self, marks: str, before: str, after: str) -> bool:
        """The same signs stand in 3~5, 2*3, C# and snake_case, so in doubt they are kept."""
        kind = marks[0]
        if kind in (_GAP, "`") or (kind in "#*" and before == "\n" and after == " "):
            return True
        is_inside = all(each.isascii() and (each.isalnum() or each in "()") for each in (before, after))
        if kind == "#" or marks == "~" or (is_inside and before != "(" and after != ")" and marks != "**"):
            return False
        if kind in self._open and not before.isspace():
            self._open.remove(kind)
            return True
        if after.isspace() or (before.isascii() and before.isalnum()) or (kind == "_" and before.isalnum()):
            return False
        self._open.add(kind)
        return True


def _split(opening: re.Pattern[str], text: str) -> tuple[str, str]:
    """What is certain, and the end that may turn out to be the start of something to take out."""
    found = opening.search(text)
    return (text[: found.start()], found[0]) if found else (text, "")


def _is_pictorial(letter: str) -> bool:
    """Emoji, and the invisible characters that join and colour them. Units such as the sign for kg stay."""
    is_symbol = letter >= "\u2190" and unicodedata.category(letter) in ("So", "Sk") and letter not in _SIGNS
    return letter in "\u200d\ufe0f\u20e3" or (is_symbol and unicodedata.is_normalized("NFKC", letter))
