"""Speech over a reply, with `semantic_vad`. Its length decides first, and its transcript may correct that.

The reply is soft from the first audio, pauses if the speech goes on, and ends if it goes on longer still.
Speech that stops before then is an aside, such as "yeah", and the reply goes on. If an aside's transcript
turns out to mean more, it interrupts after all, however late that comes.
"""

from msgspec import Struct

from duplex.replies.reply import Reply
from duplex.timeline import RATE

# Counted from when speech is noticed, which is about 0.1 s after it begins.
PAUSES_REPLY, ENDS_REPLY = RATE * 12 // 25, RATE * 11 // 10
# A shorter silence may be a comma.
OVER_MS = 250
MAX_ASIDES = 4
# A question whose last words are still to come can already be answered.
ANSWERED_EARLY_S = 2


class Aside(Struct):
    """Its transcript is not known yet."""

    item_id: str
    start: int
    end: int


def awaits_answer(reply: Reply, now: float) -> bool:
    is_question = reply.text.rstrip().endswith(("?", "\uff1f", "\u061f")) and not reply.is_being_written
    return is_question and reply.written_s - reply.played_s(now) < ANSWERED_EARLY_S
