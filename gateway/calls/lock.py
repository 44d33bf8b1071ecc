"""What the client of a locked secret may neither change nor read: settings, and what its backend wrote."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.conversation import Conversation, no_such_item
from duplex.errors import CallError

_LOCKED = fx.Unsupported("locked", "this call's settings are locked by its client secret")


class Lock(NamedTuple):
    """The whole persona is locked. Turn detection and the modality are locked if the secret sets them."""

    locks_detection: bool
    locks_modality: bool

    def allowed_part(
        self, event: ev.ClientEvent, conversation: Conversation, warn: Callable[[fx.Unsupported], None]
    ) -> ev.ClientEvent:
        """Raises `CallError` if no part of it is."""
        match event:
            case ev.AddItem() if event.turn.role == "system":
                raise CallError("locked", "a call with locked settings takes no system message", "item.role")
            case ev.AddItem() if event.after and event.after in backends_items(conversation):
                raise no_such_item(event.after)
            case ev.RetrieveItem() if event.item_id in backends_items(conversation):
                raise no_such_item(event.item_id, "retrieve")
            case ev.DeleteItem() if event.item_id in backends_items(conversation):
                raise no_such_item(event.item_id, "delete")
            case ev.DeleteItem() if _has_hidden_result(conversation, event.item_id):
                raise CallError("locked", "the backend has answered this tool call", "item_id")
            case ev.Configure():
                allowed = replace(
                    event,
                    persona={},
                    mcp=UNSET,
                    delegate=event.delegate and {},
                    turn_detection=UNSET if self.locks_detection else event.turn_detection,
                    speaks=UNSET if self.locks_modality else event.speaks,
                )
                return replace(
                    allowed, kind="patch", left_out=event.left_out + (_LOCKED,) * (allowed != event)
                )
            case ev.Respond() if event.is_scripted:
                raise CallError("locked", "only the backend may set what the model says", "response.gateway")
            case ev.Respond():
                hidden = backends_items(conversation) if event.input else set()
                given = event.input and tuple(
                    each
                    for each in event.input
                    if (each not in hidden if isinstance(each, str) else each.role != "system")
                )
                request = replace(
                    event, persona={}, speaks=None if self.locks_modality else event.speaks, input=given
                )
                if request != event:
                    warn(_LOCKED)
                # Its own input must not rid the model of the backend's rules.
                rules = (item.turn.id for item in conversation.items if item.turn.role == "system")
                return request if given is None else replace(request, input=(*rules, *given))
        return event

    def visible_part(self, update: fx.ClientUpdate, conversation: Conversation) -> fx.ClientUpdate | None:
        reply = getattr(update, "reply", None)
        if getattr(update, "origin", None) == "backend" or (
            reply and reply.origin == "backend" and reply.is_background
        ):
            return None
        match update:
            case fx.Opened() | fx.Updated():
                persona = replace(update.config.persona, instructions=None)
                delegate = update.config.delegate and replace(update.config.delegate, instructions=None)
                return replace(update, config=replace(update.config, persona=persona, delegate=delegate))
            case fx.Transcribed() if update.item_id in backends_items(conversation):
                return None
            case fx.ReplyStarted() if update.reply.origin == "backend":
                return replace(update, reply=replace(update.reply, metadata=None))
            case fx.TurnOver() | fx.Recap() | fx.ToolsIssued():
                hidden = backends_items(conversation)
                return replace(update, heard=tuple(turn for turn in update.heard if turn.id not in hidden))
        return update


def backends_items(conversation: Conversation) -> set[str]:
    return {item.turn.id for item in conversation.items if item.origin == "backend"}


def _has_hidden_result(conversation: Conversation, item_id: str) -> bool:
    item = conversation.get(item_id)
    answered = {e.turn.tool_call.id for e in conversation.items if e.origin == "backend" and e.turn.tool_call}
    return bool(item and item.turn.tool_call and item.turn.tool_call.id in answered)
