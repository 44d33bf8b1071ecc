"""OpenAI's `mcp` tool, and the items and events of its calls."""

import re
from collections.abc import Iterator, Sequence

from msgspec import UNSET, UnsetType

from duplex import effects as fx
from duplex.config import McpChoice, ToolFilter
from duplex.contract import ToolCall
from duplex.errors import CallError
from gateway.dialects.base import Message
from gateway.protocols import openai as wire


def choices(tools: Sequence[wire.Tool] | UnsetType | None) -> tuple[McpChoice, ...] | UnsetType:
    return UNSET if tools is UNSET else tuple(_choice(tool) for tool in tools or () if tool.type == "mcp")


def left_out(tool: wire.Tool) -> dict[str, object]:
    others = [name for name in tool.headers or () if name.lower() != "authorization"]
    return {"headers for an MCP server": others, "server_description": tool.server_description}


def describe_choice(choice: McpChoice) -> Message:
    allowed = {
        "tool_names": choice.allowed.names and sorted(choice.allowed.names),
        "read_only": choice.allowed.read_only,
    }
    return {"type": "mcp", "server_label": choice.label, "allowed_tools": allowed}


def call_item(item_id: str, call: ToolCall) -> Message:
    """OpenAI's JavaScript client throws if `output` is missing."""
    named = {"server_label": call.host, "name": call.name.partition("__")[2], "arguments": call.arguments}
    return {"id": item_id, "object": "realtime.item", "type": "mcp_call", **named, "output": None}


def messages(update: fx.McpListing | fx.McpCall | fx.Approved) -> Iterator[Message]:
    if isinstance(update, fx.Approved):
        answer = {"approval_request_id": update.request_id, "approve": update.is_approved}
        yield from _whole({"id": update.item_id, "type": "mcp_approval_response", **answer})
        return
    item = _listing_item(update) if isinstance(update, fx.McpListing) else _finished_item(update)
    if update.is_retrieved:
        yield {"type": "conversation.item.retrieved", "item": item}
    elif isinstance(update, fx.McpListing):
        event = {"type": f"mcp_list_tools.{update.state}", "item_id": update.item_id}
        yield from (
            [_item_event("added", item), event]
            if update.state == "in_progress"
            else [event, _item_event("done", item)]
        )
    elif update.state == "awaits_approval":
        asked = {name: item[name] for name in ("server_label", "name", "arguments")}
        yield from _whole({"id": update.approval_id, "type": "mcp_approval_request", **asked})
    else:
        place = {"item_id": update.item_id, "output_index": 0}
        yield {"type": f"response.mcp_call.{update.state}", **place}
        if update.state != "in_progress":
            yield {
                "type": "response.output_item.done",
                "response_id": update.reply_id,
                "output_index": 0,
                "item": item,
            }
            yield _item_event("done", item)


def _choice(tool: wire.Tool) -> McpChoice:
    header = next(
        (value for name, value in (tool.headers or {}).items() if name.lower() == "authorization"), ""
    )
    token = tool.authorization or header.removeprefix("Bearer ")
    if not tool.server_label or tool.connector_id or not re.fullmatch(r"[!-~]*", token):
        message = "an mcp tool needs a server_label, takes no connector_id, and takes only a bearer token"
        raise CallError("invalid_value", message, "tools")
    asks, allowed = tool.require_approval, tool.allowed_tools
    always: ToolFilter | None
    if isinstance(asks, wire.Approvals):
        always, never = _filter(asks.always) or ToolFilter(), _filter(asks.never)
    else:
        always, never = ToolFilter() if asks == "always" else None, None
    allows = _filter(wire.ToolFilter(allowed) if isinstance(allowed, list) else allowed) or ToolFilter()
    return McpChoice(tool.server_label, "", allows, always, never, tool.server_url, token or None)


def _filter(given: wire.ToolFilter | None) -> ToolFilter | None:
    if not given:
        return None
    return ToolFilter(None if given.tool_names is None else frozenset(given.tool_names), given.read_only)


def _listing_item(listing: fx.McpListing) -> Message:
    tools = [
        {
            "name": each.tool.name,
            "description": each.tool.description,
            "input_schema": each.tool.parameters,
            "annotations": {"read_only": each.is_read_only},
        }
        for each in listing.tools
    ]
    return {"id": listing.item_id, "type": "mcp_list_tools", "server_label": listing.label, "tools": tools}


def _finished_item(state: fx.McpCall) -> Message:
    item = call_item(state.item_id, state.call) | {"approval_request_id": state.approval_id}
    if state.state == "failed":
        return item | {"error": {"type": "tool_execution_error", "message": state.output}}
    return item | {"output": state.output if state.state == "completed" else None}


def _whole(item: Message) -> list[Message]:
    return [_item_event("added", item), _item_event("done", item)]


def _item_event(step: str, item: Message) -> Message:
    return {"type": f"conversation.item.{step}", "previous_item_id": None, "item": item}
