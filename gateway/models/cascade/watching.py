"""How the cascade learns what to watch for: by a tool if its model takes tools, and else by a few phrases."""

import re

import msgspec

from duplex import Tool, Turn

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
        rf"^\W*(?:please )?(?:watch|keep an eye out) for {_THING}{_END}",
    )
]
_CANCEL = re.compile(
    r"\b((stop|quit) (watching|looking)|never ?mind|forget (about )?(it|that))|^\W*(stop|cancel( that)?)\W*$",
    re.IGNORECASE,
)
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
