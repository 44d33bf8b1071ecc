"""What a caller may see and do, by the terms of its client secret."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.config import Origin
from duplex.contract import ToolCall, Turn
from duplex.conversation import Conversation
from duplex.session import Session
from gateway.calls import private_tools
from gateway.calls.lock import Lock, backends_items


class Rights(Struct, frozen=True):
    secret_id: str | None = None
    is_one_call: bool = False  # The secret was spent on this call.
    lock: Lock | None = None
    backend_tools: bool = False

    def allowed_part(
        self,
        event: ev.ClientEvent,
        origin: Origin,
        conversation: Conversation,
        warn: Callable[[fx.Unsupported], None],
    ) -> ev.ClientEvent:
        """Raises `CallError` if no part of it is."""
        if origin != "caller":
            # A tool's answer may be ready while the sentence that fills the wait is still being written.
            return (
                replace(event, waits=True) if self.backend_tools and isinstance(event, ev.Respond) else event
            )
        if self.backend_tools:
            event = private_tools.allowed_part(event, conversation)
        return self.lock.allowed_part(event, conversation, warn) if self.lock else event

    def visible_part(
        self, update: fx.ClientUpdate, asked_by: Origin, session: Session | None
    ) -> fx.ClientUpdate | None:
        if isinstance(update, fx.TurnTimed):
            return None
        is_restricted = self.lock or self.backend_tools
        if is_restricted and asked_by == "backend" and isinstance(update, fx.Problem) and not update.ours:
            return None
        if not session or not (is_restricted or session.state.call.limits.mcp_servers):
            return update
        conversation, shows = session.conversation, session.config.shows_calls_to
        visible = update if shows(_host(update)) else None
        if visible and self.backend_tools:
            visible = private_tools.visible_part(visible)
        if visible and self.lock:
            visible = self.lock.visible_part(visible, conversation)
        if isinstance(visible, fx.ItemAdded | fx.MessageStarted | fx.ToolCallStarted):
            hidden = {item.turn.id for item in conversation.items if not shows(item.host)}
            hidden |= conversation.tool_item_ids if self.backend_tools else set()
            hidden |= backends_items(conversation) if self.lock else set()
            return replace(visible, previous_id=conversation.last_known(visible.previous_id, hidden))
        return visible


def _host(update: fx.ClientUpdate) -> str:
    match update:
        case fx.McpListing(label=host) | fx.McpCall(call=ToolCall(host=host)):
            return host
        case fx.ToolCallStarted(item=Turn(tool_call=ToolCall(host=host))):
            return host
    return ""
