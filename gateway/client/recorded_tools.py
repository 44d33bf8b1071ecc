"""Answers a model's tool calls with the results that a recording holds."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from gateway.recording.reader import is_recording, read_recording
from gateway.recording.records import Control, Event

Results = dict[tuple[str, str], list[str]]

NOT_RECORDED = '{"error": "The recording has no result for this call."}'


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
        self._idle = asyncio.Event()  # No reply is under way that may call a tool, or that answers one.
        self._idle.set()
        self.lacking: list[str] = []  # The names of the latest reply's calls that the recording lacks.
        self._left = {call: list(given) for call, given in results.items()}

    def answers(self, event: dict[str, Any]) -> list[dict[str, Any]]:
        """What to send after this server event."""
        kind, self.lacking = event.get("type"), []
        if kind == "response.created" and self._left:
            self._idle.clear()
        if kind != "response.done":
            return []
        items = []
        for item in event["response"].get("output") or ():
            if item.get("type") == "function_call" and item.get("status") == "completed":
                given = self._left.get((item["name"], canonical(item["arguments"])))
                if given:
                    output = given.pop(0) if len(given) > 1 else given[0]  # The last one is repeated.
                else:
                    output = NOT_RECORDED
                    self.lacking.append(item["name"])
                items.append({"type": "function_call_output", "call_id": item["call_id"], "output": output})
        goes_on = bool(items) and event["response"]["status"] == "completed"
        answers: list[dict[str, Any]] = [{"type": "conversation.item.create", "item": item} for item in items]
        if goes_on:
            self._idle.clear()
            return [*answers, {"type": "response.create"}]
        self._idle.set()
        return answers

    async def settled(self, timeout_s: float) -> None:
        """A model that is slower than the recorded one still gets its results."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._idle.wait()
