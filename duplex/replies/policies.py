"""How a reply is started for each kind of model.

A turn-based model is prompted, and its reply is over when it says so. A duplex model can be prompted only
with text. To answer speech, its clock must keep running while the client waits, so it is given silent units,
called fillers, until it has spoken.
"""

from typing import TYPE_CHECKING

from duplex import effects as fx
from duplex.events import Respond
from duplex.preferences import lacks
from duplex.replies import lifecycle

if TYPE_CHECKING:
    from duplex.state import CallState

# The most seconds of fillers that a duplex model gets to start speaking, and to finish.
FILL_TO_START_S = 8
FILL_TO_FINISH_S = 64


def start(call: "CallState", request: Respond, has_news: bool, shows_camera: bool) -> None:
    if not call.profile.speaks_by_itself:
        if shows_camera:
            call.user.show_camera()
        lifecycle.prompt(call, request)
        return
    floor, takes_prompts = call.floor, not call.capabilities.features.isdisjoint({"text_input", "tools"})
    was_answered, floor.answered_early = floor.answered_early, False
    if request.input is not None and not takes_prompts:
        call.effects.append(fx.Unsupported("input", lacks(call.capabilities, "text_input")))
    if takes_prompts and (has_news or request.input is not None):
        floor.reply_is_owed = not call.profile.marks_replies
        lifecycle.prompt(call, request)
    elif not was_answered and not request.note:
        floor.reply_is_owed = True


def keep_duplex_model_going(call: "CallState") -> None:
    """Call this at every tick."""
    user, is_owed, is_speaking = call.user, call.floor.reply_is_owed, call.playback.active is not None
    if not ((user.waits or is_owed) and call.dispatcher.idle and user.microphone_is_off):
        return
    if user.filled_s < (FILL_TO_FINISH_S if is_speaking else FILL_TO_START_S):
        user.send_filler()
        return
    if is_owed and not is_speaking:
        call.effects.append(
            fx.Notice("model_kept_listening", "This model decides when to speak, and did not.")
        )
        lifecycle.begin(call, Respond(), call.config.persona, call.dispatcher.context_tokens)
    lifecycle.end(call, "completed")
