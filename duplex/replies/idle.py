"""Prompts the model when neither side has spoken for as long as the client has set."""

from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Turn
from duplex.state import CallState
from duplex.timeline import RATE

SILENCE_NOTE = "(The user has said nothing for a while.)"


class IdleTimer:
    def __init__(self, call: CallState) -> None:
        self._call = call
        self._quiet_since = call.now

    def check(self, busy: bool, played_at: float, position: int) -> ev.Respond | None:
        """`played_at` is when the last reply has been played to its end."""
        call, detection = self._call, self._call.config.turn_detection
        if busy or not (detection and detection.idle_ms) or call.conversation.awaits_tool:
            self._quiet_since = call.now
            return None
        quiet_s = call.now - max(self._quiet_since, played_at)
        if 1000 * quiet_s < detection.idle_ms:
            return None
        self._quiet_since = call.now
        history, item = call.history(), Turn(call.conversation.new_id("item"), "user", spoken=True)
        call.effects.append(fx.IdleTimeout(item.id, max(0, position - round(quiet_s * RATE)), position))
        call.effects.append(fx.ItemAdded(item, call.conversation.add(item)))
        # The item is silence, to which a model would have nothing to say.
        return ev.Respond(input=(*history, Turn(item.id, "user", SILENCE_NOTE)))
