"""What was said in a call, turn by turn: from a server's events, or from a recording."""

import hashlib
import math
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from msgspec import Struct

from gateway.client.dialects import Message
from gateway.client.recorded_tools import canonical
from gateway.client.script import AudioStep, ControlStep, Step, read_script
from gateway.recording.reader import read_recording
from gateway.recording.records import Control, Event, OutputSpeech

# Turns and replies of one call, and characters in each.
MAX_ENTRIES = 200_000
MAX_CHARACTERS = 256_000


class ToolUse(Struct):
    name: str
    arguments: str
    recorded: bool = True


class Turn(Struct):
    """What the user said, and all that the model did until the user spoke again."""

    said: str = ""
    answer: str = ""
    tools: list[ToolUse] = []
    first_audio_ms: float | None = None


class CallTurns(Struct):
    """`input` and `span` are the call's `fingerprint`. Early reports have no `span`."""

    source: str
    input: str
    turns: list[Turn]
    span: int | None = None


def fingerprint(steps: Iterable[Step]) -> tuple[str, int]:
    """A digest of the audio and typed text, and the samples from the first sound to the last.

    Padding with silence changes neither. The length of a pause changes only the second.
    """
    digest, position, first, last = hashlib.sha256(), 0, None, 0
    for step in steps:
        if isinstance(step, AudioStep):
            digest.update(step.pcm.replace(b"\0", b""))
            if len(sounding := np.flatnonzero(np.frombuffer(step.pcm, "<i2"))):
                first, last = position + sounding[0] if first is None else first, position + sounding[-1]
            position += len(step.pcm) // 2
        elif isinstance(step, ControlStep) and step.kind == "item" and step.fields["role"] == "user":
            digest.update(step.fields["text"].encode())
    return digest.hexdigest()[:16], int(last - (first or 0))


class _Entry(Turn, eq=False):
    """Either one turn of the user's, or one reply."""

    is_user: bool = False


class Dialogue:
    def __init__(self) -> None:
        self.is_cut = False
        self._entries = [_Entry()]  # The first takes whatever comes before the user has spoken.
        self._by_id: dict[str | None, _Entry] = {"": self._entries[0]}

    @property
    def turns(self) -> list[Turn]:
        groups: list[list[_Entry]] = []
        for entry in self._entries:
            if entry.is_user or not groups:
                groups.append([])
            groups[-1].append(entry)
        turns = [
            Turn(
                group[0].said,
                " ".join(entry.answer for entry in group if entry.answer),
                [use for entry in group for use in entry.tools],
                next((entry.first_audio_ms for entry in group if entry.first_audio_ms is not None), None),
            )
            for group in groups
        ]
        return turns[turns[0] == Turn() :]

    def user(self, item_id: str, text: str = "", after: str | None = None) -> None:
        """A duplex model may answer before the turn is captioned, so `after` says where it belongs."""
        entry = self._by_id.get(item_id) or self._add(item_id, _Entry(is_user=True), after)
        entry.said = self._bounded(text) or entry.said

    def reply(self, reply_id: str | None) -> Turn:
        """With no id, the latest."""
        if reply_id is None:
            return self._entries[-1]
        return self._by_id.get(reply_id) or self._add(reply_id, _Entry(), None)

    def add_text(self, reply_id: str | None, text: str) -> None:
        reply = self.reply(reply_id)
        reply.answer = self._bounded(reply.answer + text)

    def tool(self, name: str, arguments: str) -> None:
        if len(tools := self.reply(None).tools) < MAX_ENTRIES:
            tools.append(ToolUse(name, self._bounded(canonical(arguments))))

    def first_audio(self, seconds: float) -> None:
        reply = self.reply(None)
        reply.first_audio_ms = reply.first_audio_ms or round(1000 * seconds, 1)

    def follow(self, event: Message) -> None:
        match event.get("type", "").replace("output_", ""):
            case "input_audio_buffer.speech_started" if "item_id" in event:
                self.user(event["item_id"])
            case "input_audio_buffer.committed" if "item_id" in event:
                self.user(event["item_id"], after=_previous(event))
            case "conversation.item.added" | "conversation.item.created":
                if (item := event["item"]).get("role") == "user":
                    text = "".join(part.get("text") or "" for part in item["content"])
                    self.user(item["id"], text, _previous(event))
                elif not self.is_cut:
                    self._by_id.setdefault(item["id"], self._entries[-1])
            case "conversation.item.input_audio_transcription.completed":
                self.user(event["item_id"], event["transcript"])
            case "response.created":
                self.reply(event.get("response", {}).get("id"))
            case "response.audio_transcript.delta" | "response.text.delta":
                self.add_text(event.get("response_id"), event.get("delta") or "")
            case "response.item.done" if event["item"].get("type") == "function_call":
                self.tool(event["item"]["name"], event["item"]["arguments"])

    def _add(self, entry_id: str, entry: _Entry, after: str | None) -> _Entry:
        if len(self._entries) >= MAX_ENTRIES:
            self.is_cut = True
            return entry
        at, earlier = len(self._entries), self._by_id.get(after)
        while earlier and not (self._entries[at - 1] is earlier or self._entries[at - 1].is_user):
            at -= 1
        self._entries.insert(at, self._by_id.setdefault(entry_id, entry))
        return entry

    def _bounded(self, text: str) -> str:
        self.is_cut |= len(text) > MAX_CHARACTERS
        return text[:MAX_CHARACTERS]


def _previous(event: Message) -> str | None:
    """The empty id stands for the start of the call."""
    return (event["previous_item_id"] or "") if "previous_item_id" in event else None


def recorded_turns(path: Path) -> CallTurns:
    dialogue, spoken, asked_at = Dialogue(), set(), None
    unnamed: deque[str] = deque()
    reply_starts = {"": -1}  # In microphone samples.
    for number, (time_s, record) in enumerate(read_recording(path)):
        match record:
            case Event("speech_started", {"item": item}):
                dialogue.user(item)
                spoken.add(item)
            case Control("commit"):  # Its item's id is first seen with the transcript.
                dialogue.user(str(number))
                unnamed.append(str(number))
                asked_at = time_s
            case Event("transcript", {"item": item, "text": text}):
                start = record.fields.get("start", math.inf)
                after = next(reply for reply, at in reversed(reply_starts.items()) if at < start)
                dialogue.user(unnamed.popleft() if unnamed and item not in spoken else item, text, after)
            case Control("item", {"role": "user", "text": text}):
                dialogue.user(str(number), text)
                asked_at = time_s
            case OutputSpeech(reply, pcm, _, text, at):
                reply_starts.setdefault(reply, at or -1)
                dialogue.add_text(reply, text)
                if pcm and asked_at is not None:
                    dialogue.first_audio(time_s - asked_at)
                    asked_at = None
            case Event("turn", {"outcome": "answered", "total_ms": ms}):
                dialogue.first_audio(ms / 1000)
            case Event("tool_call", {"tool_call": call}):
                dialogue.tool(call["name"], call.get("arguments", ""))
    digest, span = fingerprint(read_script(path))
    return CallTurns(path.name, digest, dialogue.turns, span)
