"""What to watch for: from a call of the tool, or from the words of a request."""

import re
from collections.abc import Sequence

import msgspec

from duplex import Tool, Turn
from gateway.models.cascade.stages import Camera

WATCH = Tool(
    "watch_camera",
    "Keep watching the user's camera, and be told as soon as something appears in it. Use it only when the "
    "user asks to be told of something that can be seen. An empty `thing` stops the watching.",
    {
        "type": "object",
        "properties": {"thing": {"type": "string", "description": "In English, such as 'a cat'."}},
        "required": ["thing"],
    },
)
LONGEST_THING = 200

_ASKING = r"\b(?:tell me|let me know|alert me|notify me|warn me|say something|speak up|shout)"
_WHEN = r"(?:when(?:ever)?|if|as soon as|once)"
_SEEING = r"you(?: can| ever)? (?:see|spot)"
_THING = r"(?P<thing>[\w', -]{1,60}?)"
_IN_VIEW = r"in (?:the|my) (?:picture|video|camera|frame|room)"
_END = rf"(?: {_IN_VIEW})?(?:,? (?:please|okay|thanks)\b|[.!?]|$)"
_REQUESTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_ASKING},? {_WHEN} {_SEEING} {_THING}{_END}",
        rf"{_ASKING},? {_WHEN} {_THING} (?:appears|comes into view){_END}",
        rf"{_ASKING},? {_WHEN} there(?:'s| is) {_THING} {_IN_VIEW}",
        rf"\b{_WHEN} {_SEEING} {_THING},? (?:please )?{_ASKING}",
        rf"^\W*(?:please )?(?:(?:can|could|will) you )?(?:watch|look out|keep an eye out) for {_THING}{_END}",
    )
]
# For a turn that is known to ask for a watch, however it is put.
_ANY_REQUEST = re.compile(
    rf".*\b(?:{_SEEING}|you notice|for|{_WHEN}(?: there(?:'s| is| are))?) (?!me\b|you\b){_THING}"
    rf"(?: (?:appears?|(?:show|turn)s? up|arrives?|(?:comes?|walks?) (?:in|into view|by)|is (?:there|here)))?"
    rf"{_END}",
    re.IGNORECASE,
)
_CANCEL = re.compile(r"\b(stop|quit) (watching|looking)|\bnever ?mind", re.IGNORECASE)
CAMERA_OFF = "The camera is off, so I can't see anything."
STOPPED = "Okay, I have stopped watching."


class _Arguments(msgspec.Struct):
    thing: str | None = None


def thing_in(arguments: str) -> str | None:
    """Of a call of the tool. Raises `ValueError` for bad arguments."""
    thing = msgspec.json.decode(arguments or "{}", type=_Arguments).thing or ""
    return thing.strip()[:LONGEST_THING] or None


def report_turn(report: str) -> Turn:
    """For a model that is to give the report in its own words, and in the call's language."""
    return Turn("", "system", f"What you were watching for has appeared. Tell the user now: {report}")


def requested(text: str, patterns: Sequence[re.Pattern[str]] = _REQUESTS) -> str | None:
    """Only the plainest English requests, for a server's model that takes no tools."""
    text = text[-300:].replace("...", "").strip()  # Whisper marks a hesitation with dots.
    found = next(filter(None, (request.search(text) for request in patterns)), None)
    return re.sub(r"^(the|my|any)\b", "a", found["thing"].strip(", ").lower()) if found else None


def thing_asked_for(text: str) -> str | None:
    return requested(text, [*_REQUESTS, _ANY_REQUEST])


def cancels(text: str) -> bool:
    return _CANCEL.search(text) is not None


def begin(thing: str | None, camera: Camera) -> str:
    """Returns what to tell the user."""
    if not camera.frame:
        return CAMERA_OFF
    if not thing:
        return 'What should I watch for? You can say, "Tell me when you see a cat."'
    camera.watch(thing)
    return f"Okay, I will tell you when I see {thing}."


def report(thing: str) -> str:
    return f"I see {thing}."
