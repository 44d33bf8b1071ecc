"""Answers a model's tool calls with the results that a recording holds."""

import asyncio
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gateway.recording.reader import is_recording, read_recording
from gateway.recording.records import Control, Event

Results = dict[tuple[str, str], list[str]]

NOT_RECORDED = '{"error": "The recording has no result for this call."}'
REPLY_TIMEOUT_S = 120
# How long a model may take to begin a reply that calls a tool. For a duplex one, the companion must caption
# and read the turn first.
BEGINS_WITHIN_S, DUPLEX_BEGINS_WITHIN_S = 5, 30


def canonical(arguments: str) -> str:
    """The same for arguments that differ only in order and spacing."""
    try:
        return json.dumps(json.loads(arguments or "{}"), sort_keys=True, ensure_ascii=False)
    except (ValueError, RecursionError):
        return arguments


def recorded_results(path: Path) -> Results:
    """By a call's name and arguments, its results in order."""
    calls: dict[str, tuple[str, str]] = {}
    results: Results = {}
    for _, record in read_recording(path) if is_recording(path) else ():
        match record:
            case Event("tool_call", {"tool_call": call}):
                calls[call["id"]] = call["name"], canonical(call.get("arguments", ""))
            case Control("item", {"role": "tool", "tool_call": {"id": call_id}}) if call_id in calls:
                results.setdefault(calls[call_id], []).append(record.fields["text"])
    return results


class RecordedTools:
    """For one call."""

    def __init__(self, results: Results) -> None:
        self._is_busy = False  # A reply is under way that may call a tool, or that answers one.
        self._calls_to_come = sum(map(len, results.values()))
        self.lacking: list[str] = []  # The names of the latest reply's calls that the recording lacks.
        self._left = {call: list(given) for call, given in results.items()}

    def answers(self, event: dict[str, Any]) -> list[dict[str, Any]]:
        """What to send after this server event."""
        kind, self.lacking = event.get("type"), []
        if kind == "response.created" and self._left:
            self._is_busy = True
        if kind != "response.done":
            return []
        items = []
        for item in event["response"].get("output") or ():
            if item.get("type") == "function_call" and item.get("status") == "completed":
                self._calls_to_come -= 1
                given = self._left.get((item["name"], canonical(item["arguments"])))
                if given:
                    output = given.pop(0) if len(given) > 1 else given[0]  # The last one is repeated.
                else:
                    output = NOT_RECORDED
                    self.lacking.append(item["name"])
                items.append({"type": "function_call_output", "call_id": item["call_id"], "output": output})
        self._is_busy = bool(items) and event["response"]["status"] == "completed"
        answers: list[dict[str, Any]] = [{"type": "conversation.item.create", "item": item} for item in items]
        return answers + [{"type": "response.create"}] * self._is_busy

    async def settled(self, is_duplex: bool, is_behind: Callable[[], bool] = lambda: False) -> bool:
        """Waits for the tool calls that the recording has results for, and for the replies to those.

        A closing call could no longer be given a result. Returns False if a reply never ended.
        """
        started_at = quiet_since = time.monotonic()
        patience_s = DUPLEX_BEGINS_WITHIN_S if is_duplex else BEGINS_WITHIN_S
        while self._is_busy or (self._calls_to_come > 0 and time.monotonic() < quiet_since + patience_s):
            if time.monotonic() > started_at + REPLY_TIMEOUT_S:
                return False
            await asyncio.sleep(0.05)
            if self._is_busy or is_behind():
                quiet_since = time.monotonic()
        return True
