"""What a transcript says about whose turn it is. The word lists are English; the punctuation is general."""

import re
from typing import Literal

Ending = Literal["open", "question", "plain"]

# A sentence hardly ever ends with one of these.
_DANGLING = re.compile(
    r"\b(a|an|the|my|your|our|their|and|or|but|because|if|whether|than|very|every|u+[hm]+|erm?|i|i'm"
    r"|of|to|at|with|into|between|as|which)\W*$"
)
# A question may end with one of these, or be a single clause that begins so. A statement hardly does.
_USUALLY_DANGLING = re.compile(
    r"\b(in|for|from|about|by|is|are|was|were|has|have|would|could|should|can|some|any|what|how|when|where"
    r"|who|why|we|they)\W*$|^(if|when|because|although)\b[^,.]*\.?$"
)
_TRAILING_OFF = (",", "...", "\u2026", "-", "\u2014", ":", "\uff0c", "\u3001")
# Whisper names a noise in brackets, and hears "you" or "thank you" in one that it cannot name.
_BACKCHANNEL = re.compile(
    r"(?:\W*?(?:[(\[*][^)\]*]*[)\]*]|\b(?:y(?:eah?|a[hy]?|ep|up|es)|ok(?:ay)?|(?:all )?right|alright|sure"
    r"|i see|got it|cool|nice|great|good|wow|really|true|exactly|indeed|interesting|ahem|cough"
    r"|(?:thank )?you|b?[aehmou]*h[aehmou]*|him|u?m+|o+|ugh)\b))*+\W*"
)


def ending(text: str) -> Ending:
    """Whisper puts a full stop after anything, and a question mark after the mere start of a question."""
    text = text[-100:].strip().lower()
    if text.endswith(_TRAILING_OFF) or _DANGLING.search(text):
        return "open"
    if text.endswith(("?", "\uff1f")):
        return "question"
    return "open" if _USUALLY_DANGLING.search(text) else "plain"


def is_backchannel(text: str) -> bool:
    """Whether it only shows that the user is listening, or is no speech at all."""
    return len(text) < 200 and _BACKCHANNEL.fullmatch(text.lower()) is not None
