"""What a transcript says about whose turn it is. The word lists are English; the punctuation is general."""

import re
from typing import Literal

Ending = Literal["open", "question", "dictated", "plain"]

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
# A number, a letter, a code, or a part of an address.
_DICTATED = re.compile(
    r"(\d|\b([a-z]|zero|oh|one|two|three|four|five|six|seven|eight|nine|dot|dash|slash|underscore)|\w[@.]\w+)\W*$"
)
_TRAILING_OFF = (",", "...", "\u2026", "-", "\u2014", ":", "\uff0c", "\u3001")
_NAMED_NOISE = r"[(\[*][^)\]*]*[)\]*]"  # Such as (coughs), [music] or *laughs*.
_UNNAMED_NOISE = "you|thank you|thanks|ahem|cough"  # What Whisper hears in a noise that it cannot name.
_ASSENT = (
    "yeah?|ya|yah|yay|yep|yup|yes|ok|okay|right|all right|alright|sure|i see|got it|cool|nice|great|good|wow"
    "|really|true|exactly|indeed|interesting"
)
_HUM = "b?[aehmou]*h[aehmou]*|him|u?m+|o+|ugh"  # Such as hmm, uh, haha or ooo.
# Any number of those, with only spaces and punctuation between them.
_BACKCHANNEL = re.compile(rf"(?:\W*?(?:{_NAMED_NOISE}|\b(?:{_ASSENT}|{_UNNAMED_NOISE}|{_HUM})\b))*+\W*")
# Whisper mishears a lone "yeah" as any other word, so one word interrupts only if it is one of these.
_OBJECTION = re.compile(
    r"\?|\b(stop+|wait|no(pe|w)?|enough|why|what|pardon|sorry|quiet|cancel|wrong|actually|but|hey|hello"
    r"|louder|slower|repeat|next|skip|(good)?bye|halt|nein|warte|non|arr[eê]tez?|attend(s|ez)|par[ae]"
    r"|espera|alto|basta|aspetta|não|nee|nie|нет|стоп|хватит)\b|[停等不别待]|やめ|ストップ|그만|잠깐"
)
# A word of a script with spaces, or up to three signs of one without.
_ONE_WORD = re.compile(r"\W*(?:(?:mm+\W+)?[0-9a-z\u00c0-\u052f'-]{1,12}|\w{1,3})\W*")


def ending(text: str) -> Ending:
    """Whisper puts a full stop after anything, and a question mark after the mere start of a question."""
    text = text[-100:].strip().lower()
    if text.endswith(_TRAILING_OFF) or _DANGLING.search(text):
        return "open"
    if text.endswith(("?", "\uff1f")):
        return "question"
    return "open" if _USUALLY_DANGLING.search(text) else "dictated" if _DICTATED.search(text) else "plain"


def is_backchannel(text: str) -> bool:
    """Whether it only shows that the user is listening, or is no speech at all."""
    if len(text := text.lower()) >= 200:
        return False
    return bool(_BACKCHANNEL.fullmatch(text) or (_ONE_WORD.fullmatch(text) and not _OBJECTION.search(text)))
