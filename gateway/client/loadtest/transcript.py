"""What was said in a call, turn by turn: from a server's events, or from a recording."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from gateway.client.dialects import Message
from gateway.client.recorded_tools import canonical
from gateway.client.script import AudioStep, ControlStep, Step, read_script
from gateway.recording.reader import read_recording
from gateway.recording.records import Control, Event, OutputSpeech

MAX_TURNS = 2000
MAX_CHARACTERS = 10_000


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
    """`input` is the same for every call that was sent the same audio and typed text."""

    source: str
    input: str
    turns: list[Turn]


def fingerprint(steps: Iterable[Step]) -> str:
    digest = hashlib.sha256()
    for step in steps:
        if isinstance(step, AudioStep):
            digest.update(step.pcm.replace(b"\0", b""))  # Padding with silence does not make another call.
        elif isinstance(step, ControlStep) and step.kind == "item" and step.fields["role"] == "user":
            digest.update(step.fields["text"].encode())
    return digest.hexdigest()[:16]


class Dialogue:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._by_id: dict[str | None, Turn] = {}  # By the ids of user items and of replies.

    def user(self, item_id: str, text: str = "") -> None:
        if item_id not in self._by_id and len(self.turns) < MAX_TURNS:
            self.turns.append(self._by_id.setdefault(item_id, Turn()))
        if text and item_id in self._by_id:
            self._by_id[item_id].said = text[:MAX_CHARACTERS]

    def answering(self, reply_id: str | None) -> Turn:
        """The turn that a reply belongs to."""
        if not self.turns:
            self.turns.append(Turn())
        if reply_id not in self._by_id and reply_id and len(self._by_id) < 10 * MAX_TURNS:
            self._by_id[reply_id] = self.turns[-1]
            self.turns[-1].answer += " " * bool(self.turns[-1].answer)
        return self._by_id.get(reply_id, self.turns[-1])

    def add_text(self, reply_id: str | None, text: str) -> None:
        turn = self.answering(reply_id)
        turn.answer = (turn.answer + text)[:MAX_CHARACTERS]

    def tool(self, name: str, arguments: str) -> None:
        if len(tools := self.answering(None).tools) < MAX_TURNS:
            tools.append(ToolUse(name, canonical(arguments)[:MAX_CHARACTERS]))

    def first_audio(self, seconds: float) -> None:
        turn = self.answering(None)
        turn.first_audio_ms = turn.first_audio_ms or round(1000 * seconds, 1)

    def follow(self, event: Message) -> None:
        match event.get("type", "").replace("output_", ""):
            case "input_audio_buffer.speech_started" if "item_id" in event:
                self.user(event["item_id"])
            case "conversation.item.added" | "conversation.item.created":
                if (item := event["item"]).get("role") == "user":
                    self.user(item["id"], "".join(part.get("text") or "" for part in item["content"]))
            case "conversation.item.input_audio_transcription.completed":
                self.user(event["item_id"], event["transcript"])
            case "response.audio_transcript.delta" | "response.text.delta":
                self.add_text(event.get("response_id"), event.get("delta") or "")
            case "response.item.done" if event["item"].get("type") == "function_call":
                self.tool(event["item"]["name"], event["item"]["arguments"])


def recorded_turns(path: Path) -> CallTurns:
    dialogue, spoken, asked_at = Dialogue(), set(), None
    unnamed: list[str] = []
    for number, (time_s, record) in enumerate(read_recording(path)):
        match record:
            case Event("speech_started", {"item": item}):
                dialogue.user(item)
                spoken.add(item)
            case Control("commit"):  # Its item's id is first seen with the transcript.
                dialogue.user(str(number))
                unnamed, asked_at = [*unnamed, str(number)], time_s
            case Event("transcript", {"item": item, "text": text}):
                dialogue.user(unnamed.pop(0) if unnamed and item not in spoken else item, text)
            case Control("item", {"role": "user", "text": text}):
                dialogue.user(str(number), text)
                asked_at = time_s
            case OutputSpeech(reply, pcm, _, text):
                dialogue.add_text(reply, text)
                if pcm and asked_at is not None:
                    dialogue.first_audio(time_s - asked_at)
                    asked_at = None
            case Event("turn", {"outcome": "answered", "total_ms": ms}):
                dialogue.first_audio(ms / 1000)
            case Event("tool_call", {"tool_call": call}):
                dialogue.tool(call["name"], call.get("arguments", ""))
    return CallTurns(path.name, fingerprint(read_script(path)), dialogue.turns)
