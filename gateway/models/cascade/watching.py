"""What the user has asked the cascade to watch for, and what it says about that."""

import re
from collections.abc import Iterable

from duplex import Turn

_ASKING = r"\b(?:tell me|let me know|alert me|notify me|warn me|say something|speak up|shout)"
_WHEN = r"(?:when(?:ever)?|if|as soon as|once)"
_SEEING = r"you(?: can| ever)? (?:see|spot|notice)"
_THING = r"(?P<thing>[\w', -]{1,60}?)"
_APPEARS = r"(?:appears?|shows? up|comes?|arrives?|walks? in|is (?:there|visible))"
_END = r"(?: in (?:the|my) (?:picture|video|camera|frame|room))?(?:,? (?:please|okay|thanks)\b|[.!?]|$)"
_REQUESTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_ASKING},? {_WHEN} (?:{_SEEING}|there(?: is|'s| are)) {_THING}{_END}",
        rf"{_ASKING},? {_WHEN} {_THING} {_APPEARS}\b",
        rf"\b{_WHEN} {_SEEING} {_THING},? (?:please )?{_ASKING}",
        rf"\b(?:watch(?: out)?|look out|keep an eye out|keep watch) for {_THING}{_END}",
    )
]
_CANCEL = re.compile(
    r"\b((stop|quit) (watching|looking)|never ?mind|forget (about )?(it|that))|^\W*(stop|cancel( that)?)\W*$",
    re.IGNORECASE,
)
STOPPED = "Okay, I have stopped watching."


def requested(text: str) -> str | None:
    text = text[-300:].replace("...", "").strip()  # Whisper marks a hesitation with dots.
    found = next(filter(None, (request.search(text) for request in _REQUESTS)), None)
    return re.sub(r"^(the|my|any)\b", "a", found["thing"].strip(", ").lower()) if found else None


def cancels(text: str) -> bool:
    return _CANCEL.search(text) is not None


def acknowledgement(thing: str) -> str:
    return f"Okay, I will tell you when I see {thing}."


def report(thing: str) -> str:
    return f"I see {thing}."


def still_wanted(history: Iterable[Turn]) -> str | None:
    """For a worker that takes a call over."""
    thing = None
    for turn in history:
        if turn.role == "user":
            thing = None if cancels(turn.text) else requested(turn.text) or thing
        elif thing and turn.text == report(thing):
            thing = None
    return thing
