"""With `backend_tools`, the caller can neither see the tools, their calls and results, nor answer them."""

from msgspec import UNSET
from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Turn
from duplex.conversation import Conversation, no_such_item
from duplex.errors import CallError

_TOOL_UPDATES = (
    fx.McpListing
    | fx.McpCall
    | fx.Approved
    | fx.Delegated
    | fx.ToolCallStarted
    | fx.ToolArguments
    | fx.ToolCallEnded
    | fx.ToolsIssued
    | fx.ToolsCancelled
)


def allowed_part(event: ev.ClientEvent, conversation: Conversation) -> ev.ClientEvent:
    """Raises `CallError` if no part of it is."""
    match event:
        case ev.AddItem() if event.turn.tool_call:
            raise _refusal()
        case ev.Approve():
            raise _refusal()
        case ev.AddItem(after=str(item_id)) | ev.RetrieveItem(item_id) | ev.DeleteItem(item_id):
            if item_id in conversation.tool_item_ids:
                raise no_such_item(item_id)
        case ev.Respond(input=tuple(given)) if any(
            isinstance(each, Turn) and each.tool_call for each in given
        ):
            raise _refusal()
        case ev.Configure() | ev.Respond():
            persona = {name: value for name, value in event.persona.items() if not name.startswith("tool")}
            # A replacement would go back to the secret's tools, and undo what the backend has set since.
            more = {"keeps_tools": True, "mcp": UNSET} if isinstance(event, ev.Configure) else {}
            return replace(event, persona=persona, **more)
    return event


def visible_part(update: fx.ClientUpdate) -> fx.ClientUpdate | None:
    match update:
        case fx.ItemAdded() | fx.ItemRetrieved() if update.turn.tool_call:
            return None
        case fx.Opened() | fx.Updated():
            persona = replace(update.config.persona, tools=None, tool_choice=None)
            return replace(update, config=replace(update.config, persona=persona, mcp=()))
        case fx.Recap():
            return replace(update, open_calls=(), cancelled_calls=())
        case fx.Notice(code="tool_timeout" | "mcp_unavailable"):
            return None
    return None if isinstance(update, _TOOL_UPDATES) else update


def _refusal() -> CallError:
    return CallError("locked", "this call's tools are run by its backend", "item.type")
