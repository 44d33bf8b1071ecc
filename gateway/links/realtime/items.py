"""Keeps a server's copy of the conversation like the session's, by comparing ids before each prompt."""

import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence

from duplex.contract import ToolCall, Turn
from gateway.links.websocket.upstream import Message
from gateway.protocols.inline import data_url
from gateway.protocols.server_events import ServerItem

MAX_UNCLAIMED_CALLS = 256


class ServerCalls:
    """A server's tool calls, until the session's history shows them under its own ids."""

    def __init__(self) -> None:
        self._unclaimed: dict[str, ServerItem] = {}

    def add(self, item: ServerItem) -> ToolCall:
        # A server's own id may be that of a call from an earlier session of the same conversation.
        model_id = secrets.token_hex(8)
        self._unclaimed = dict([*self._unclaimed.items(), (model_id, item)][-MAX_UNCLAIMED_CALLS:])
        return ToolCall(model_id, item.name or "", item.arguments or "{}")

    def claim(self, call: ToolCall) -> ServerItem | None:
        return self._unclaimed.pop(call.model_id, None)


class ServerItems:
    def __init__(self) -> None:
        self.calls = ServerCalls()
        self.ids: dict[str, str] = {}  # By the session's id for an item, the server's.
        self.assistant_text = "output_text"
        self.takes_history = True  # If not, it takes only the user's text and the results of its own calls.
        # By the session's id for a reply, the milliseconds of audio in each of the server's items for it.
        self._parts: dict[str, dict[str, float]] = {}
        self._call_ids: dict[str, str] = {}
        self._truncated: dict[str, int] = {}
        self._numbers = itertools.count()

    def add_part(self, item_id: str, server_id: str, ms: float) -> None:
        self.ids.setdefault(item_id, server_id)
        parts = self._parts.setdefault(item_id, {})
        parts[server_id] = parts.get(server_id, 0) + ms

    def rename(self, old_id: str, new_id: str) -> None:
        if old_id in self.ids:
            self.ids[new_id], self._parts[new_id] = self.ids.pop(old_id), self._parts.pop(old_id, {})

    def as_input(self, history: Sequence[Turn]) -> list[Message]:
        """For a response outside the conversation."""
        return [
            {"type": "item_reference", "id": self.ids[turn.id]} if turn.id in self.ids else self._item(turn)
            for turn in history
            if turn.id in self.ids or turn.text or turn.images or turn.tool_call
        ]

    def changes(self, history: Sequence[Turn], played_ms: Mapping[str, int]) -> Iterator[Message]:
        wanted = {turn.id for turn in history}
        for gone in [item_id for item_id in self.ids if item_id not in wanted]:
            for server_id in self._parts.pop(gone, None) or [self.ids[gone]]:
                yield from self._edit("delete", item_id=server_id)
            del self.ids[gone]
        for item_id, ms in played_ms.items():
            if item_id in self.ids and self._truncated.get(item_id) != ms:
                left_ms = float(ms)
                for server_id, length_ms in self._parts.get(item_id, {}).items():
                    if left_ms < length_ms:
                        yield from self._edit(
                            "truncate", item_id=server_id, content_index=0, audio_end_ms=int(left_ms)
                        )
                    left_ms = max(0.0, left_ms - length_ms)
        self._truncated = dict(played_ms)
        calls = {turn.tool_call.id for turn in history if turn.tool_call}
        self._call_ids = {ours: theirs for ours, theirs in self._call_ids.items() if ours in calls}
        yield from self.additions(history)

    def additions(self, history: Sequence[Turn]) -> Iterator[Message]:
        for turn in history:
            if (
                turn.tool_call
                and turn.role != "tool"
                and turn.id not in self.ids
                and (made := self.calls.claim(turn.tool_call))
            ):
                self.ids[turn.id], self._call_ids[turn.tool_call.id] = made.id, made.call_id or made.id
        known, previous = set(self.ids), "root"
        for turn in history:
            known.discard(turn.id)
            is_taken = self.takes_history or turn.role == "tool" or (turn.role == "user" and not turn.spoken)
            if turn.id not in self.ids and is_taken and (turn.text or turn.images or turn.tool_call):
                # Not every server can insert, so a place is named only where the end would be the wrong one.
                place = {"previous_item_id": previous} if known else {}
                server_id = f"gateway_{next(self._numbers)}"
                self.ids[turn.id or server_id] = server_id
                yield {
                    "type": "conversation.item.create",
                    **place,
                    "item": {"id": server_id, **self._item(turn)},
                }
            previous = self.ids.get(turn.id) or previous

    def _edit(self, kind: str, **fields: object) -> list[Message]:
        return [{"type": f"conversation.item.{kind}", **fields}] * self.takes_history

    def _item(self, turn: Turn) -> Message:
        if call := turn.tool_call:
            call_id = self._call_ids.get(call.id, call.id)
            if turn.role == "tool":
                return {"type": "function_call_output", "call_id": call_id, "output": turn.text}
            return {
                "type": "function_call",
                "call_id": call_id,
                "name": call.name,
                "arguments": call.arguments,
            }
        content = [
            {"type": "input_image", "image_url": data_url("image/jpeg", image)} for image in turn.images
        ]
        if turn.text:
            content.append(
                {"type": self.assistant_text if turn.role == "assistant" else "input_text", "text": turn.text}
            )
        return {"type": "message", "role": turn.role, "content": content}
