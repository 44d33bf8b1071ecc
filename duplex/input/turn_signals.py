"""What a transcript says about whose turn it is. With no language given, it may be any that has lists."""

import re
import unicodedata
from functools import lru_cache
from typing import Literal

from duplex.languages import LANGUAGES, Language

Ending = Literal["open", "question", "dictated", "plain"]

_TRAILING_OFF = (",", "...", "\u2026", "-", "\u2014", ":", "\uff0c", "\u3001")
QUESTION_MARKS = ("?", "\uff1f", "\u061f")
# A number, a single letter, or a part of an address.
_DICTATED = re.compile(r"(\d|(?<![\w'])[a-z]|\w[@.]\w+)\W*$")
_NAMED_NOISE = re.compile(r"[(\[*][^)\]*]*[)\]*]")  # Such as (coughs), [music] or *laughs*.
_HUM = r"(?:h?m+|m+h+m+|u+[hm]+(?:huh)?|huh|a+h+a*|o+h+|oo+|(?:h[ae])+h?)"
LONGEST_BACKCHANNEL = 200


def ending(text: str, language: str | None = None) -> Ending:
    """Whisper puts a full stop after anything, and a question mark after the mere start of a question."""
    text = text[-100:].strip().lower()
    # The lists of two languages contradict each other, so only one can apply.
    lists, bare = LANGUAGES.get(language or "en", Language()), f" {_bare(text)}"
    space = " " * lists.has_spaces

    def ends_with(entries: str) -> bool:
        return bare.endswith(tuple(space + each for each in entries.split("|") if each))

    if text.endswith(_TRAILING_OFF) or ends_with(lists.dangling):
        return "open"
    if text.endswith(QUESTION_MARKS):
        return "question"
    is_half = bare.startswith(tuple(f" {each}{space}" for each in lists.subordinating.split("|") if each))
    if ends_with(lists.usually_dangling) or (is_half and not re.search("[,.\uff0c\u3001\u3002]", text[:-1])):
        return "open"
    return "dictated" if _DICTATED.search(text) or ends_with(lists.dictated) else "plain"


def is_backchannel(text: str, language: str | None = None) -> bool:
    """Whether it is known to show only that the user is listening, or to be no speech at all."""
    return len(text) <= LONGEST_BACKCHANNEL and bool(
        _backchannels(language).fullmatch(_bare(_NAMED_NOISE.sub(" ", text.lower())) + " ")
    )


@lru_cache(maxsize=32)
def _backchannels(language: str | None) -> re.Pattern[str]:
    known = [LANGUAGES.get(language, Language())] if language else LANGUAGES.values()
    words = {
        re.escape(_bare(word)) + (" " if lists.has_spaces else " ?")
        for lists in known
        for word in lists.backchannels.split("|")
        if word
    }
    # The longest match is taken and never given back, so no text makes this slow.
    pattern = "|".join([*sorted(words, key=len, reverse=True), f"{_HUM} "])
    return re.compile(f"(?:{pattern})*+ ?")


def _bare(text: str) -> str:
    """Without punctuation, and with one space between words. Hindi's vowel signs are not `\\w`."""
    kept = (each if unicodedata.category(each)[0] in "LMN" or each == "'" else " " for each in text)
    return " ".join("".join(kept).split())
