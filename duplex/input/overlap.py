"""Speech over a reply, with `semantic_vad`. Only what is known to be a backchannel is dropped.

The reply is soft from the first audio, pauses if the speech goes on, and ends if it goes on longer still.
Speech that stops before then is an aside. The reply stays quiet until the aside's transcript shows whether it
was a "yeah". If that takes too long the reply goes on, and a late transcript still interrupts it.
"""

from msgspec import Struct

from duplex.context import Context
from duplex.input.turn_signals import QUESTION_MARKS
from duplex.replies.reply import Reply
from duplex.timeline import RATE

# Counted from when speech is noticed, which is about 0.1 s after it begins.
PAUSES_REPLY, ENDS_REPLY = RATE * 12 // 25, RATE * 11 // 10
# A client that may ignore the pause stops playing only when the reply ends. This is counted from
# the last comma, so that "Oh, okay" is still an aside.
ENDS_REPLY_SOONER = RATE * 7 // 10
# A shorter silence may be a comma.
OVER_MS = 250
MAX_ASIDES = 4
# For so long after an aside the reply is quiet. With no transcript after the second, it counts as a turn.
QUIET_S, TRANSCRIPT_TIMEOUT_S = 2, 10
# A question whose last words are still to come can already be answered.
ANSWERED_EARLY_S = 2


class Aside(Struct):
    """Its transcript is not known yet."""

    item_id: str
    start: int
    end: int
    ended_at: float


def ends_reply(call: Context, length: int, unbroken: int) -> bool:
    can_pause = call.config.max_ahead_ms or call.limits.transport_plays
    return length >= ENDS_REPLY or (unbroken >= ENDS_REPLY_SOONER and not can_pause)


def awaits_answer(reply: Reply, now: float) -> bool:
    is_question = reply.text.rstrip().endswith(QUESTION_MARKS) and not reply.is_being_written
    return is_question and reply.written_s - reply.played_s(now) < ANSWERED_EARLY_S
