"""A session's updates as Gemini Live's server messages."""

import logging
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from duplex import effects as fx
from duplex.contract import ToolCall, Turn
from gateway.dialects.base import Dialect, Message, QueueMessages, Resumption, unit_report, warning
from gateway.dialects.gemini import handle, setup, wire
from gateway.protocols.openai import error_fields

log = logging.getLogger(__name__)

MAX_LOGGED_PROBLEMS = 20
AUDIO_TYPE = "audio/pcm;rate=24000"


class MessageWriter:
    def __init__(self, dialect: Dialect) -> None:
        self.setup = wire.Setup()
        self.awaited_calls: dict[str, str] = {}  # By id, the names of the tools that the client is running.
        self.last_problem: fx.Problem | None = None
        self._dialect = dialect
        self._queue = QueueMessages(dialect.call_id)
        self._is_set_up = False
        self._problems = 0
        self._turns: dict[str, Turn] = {}
        self._calls: list[ToolCall] = []
        # From the model's first output to `turnComplete`, which may span several replies with tools between.
        self._in_turn = False
        self._usage = (0, 0)

    def messages(self, update: fx.ClientUpdate) -> Iterator[Message]:
        if self.setup.gateway and (event := self._gateway_event(update)):
            yield {"gatewayEvent": event}
        match update:
            case fx.Speech():
                yield from self._speech(update)
            case fx.ReplyStarted():
                self._in_turn = True
            case fx.ToolCallEnded(complete=True):
                self._calls.append(update.call)
            case fx.ReplyEnded():
                yield from self._end_reply(update)
            case fx.PlayedOut() if not self.awaited_calls:
                yield from self._end_turn()
            case fx.Silenced():
                yield from self._interrupt()
            case fx.SpeechStarted() if self.awaited_calls and setup.interrupts(self.setup):
                yield from self._interrupt()
            case fx.ItemAdded(turn) if not turn.tool_call:
                self._remember(Turn(turn.id, turn.role, turn.text))
            case fx.Transcribed(item_id, text) if text:
                self._remember(Turn(item_id, "user", text))
                if self.setup.input_audio_transcription is not None:
                    yield _content(inputTranscription={"text": text, "finished": True})
            case fx.Updated() if not self._is_set_up:
                yield from self._set_up()
            case Resumption("resumed"):
                yield from self._set_up()
            case fx.Notice(code="server_draining" | "max_duration"):
                yield {"goAway": {"timeLeft": f"{update.ends_in_s:.0f}s"}}
            case fx.Problem():
                self._log(update)

    def _set_up(self) -> Iterator[Message]:
        self._is_set_up = True
        yield {"setupComplete": {"sessionId": self._dialect.call_id}}
        yield from self._new_handle()

    def _speech(self, speech: fx.Speech) -> Iterator[Message]:
        # Each part has a message of its own, because Pipecat reads only the first.
        yield from self._audio(self._dialect.loudspeaker.feed(speech.pcm, speech.rate) if speech.pcm else b"")
        if speech.text and not speech.reply.speaks:
            yield _content(modelTurn={"role": "model", "parts": [{"text": speech.text}]})
        elif speech.text and self.setup.output_audio_transcription is not None:
            yield _content(outputTranscription={"text": speech.text})

    def _audio(self, pcm: bytes) -> Iterator[Message]:
        if pcm:
            part = {"inlineData": {"mimeType": AUDIO_TYPE, "data": pcm}}
            yield _content(modelTurn={"role": "model", "parts": [part]})

    def _end_reply(self, reply: fx.ReplyEnded) -> Iterator[Message]:
        tail, calls, self._calls = self._dialect.loudspeaker.finish(), self._calls, []
        self._remember(Turn(reply.reply.id, "assistant", reply.text))
        if reply.status == "cancelled":
            return
        self._usage = reply.input_tokens, self._usage[1] + reply.output_tokens
        yield from self._audio(tail)
        if not calls:
            yield _content(generationComplete=True)
            return
        # A reply's calls go out together, so that the model goes on only when all have their results.
        self.awaited_calls = {call.id: call.name for call in calls}
        yield {"toolCall": {"functionCalls": [{"id": c.id, "name": c.name, "args": _args(c)} for c in calls]}}

    def _interrupt(self) -> Iterator[Message]:
        if self.awaited_calls:
            yield {"toolCallCancellation": {"ids": list(self.awaited_calls)}}
            self.awaited_calls = {}
        if self._in_turn:
            yield _content(interrupted=True)
            yield from self._end_turn()

    def _end_turn(self) -> Iterator[Message]:
        if self._in_turn:
            (read, written), self._usage, self._in_turn = self._usage, (0, 0), False
            usage = {
                "promptTokenCount": read,
                "responseTokenCount": written,
                "totalTokenCount": read + written,
            }
            yield from self._new_handle()  # First, because the SDK's `receive()` ends with the turn.
            yield _content(turnComplete=True) | {"usageMetadata": usage}

    def _remember(self, turn: Turn) -> None:
        self._turns[turn.id] = replace(turn, text=turn.text[-handle.MAX_CHARACTERS :])
        self._turns = {key: each for key, each in self._turns.items() if each.text or key == turn.id}
        if len(self._turns) > handle.MAX_TURNS:
            del self._turns[next(iter(self._turns))]

    def _new_handle(self) -> Iterator[Message]:
        if token := self._dialect.resume_token:
            new = handle.Handle(self._dialect.call_id, token, handle.recent(list(self._turns.values())))
            yield {"sessionResumptionUpdate": {"newHandle": new.encode(), "resumable": True}}

    def _log(self, problem: fx.Problem) -> None:
        """The protocol has no error event."""
        self.last_problem, self._problems = problem, self._problems + 1
        if self._problems <= MAX_LOGGED_PROBLEMS:
            fields = {"code": problem.code, "why": problem.message[:300]}
            log.warning("a Gemini client's request failed", extra={"fields": fields})

    def _gateway_event(self, update: fx.ClientUpdate) -> Message | None:
        match update:
            case fx.UnitReport() if self.setup.gateway and self.setup.gateway.unit_reports != "none":
                return unit_report(update)
            case fx.Queued():
                return self._queue.message(update)
            case fx.Notice():
                return warning(update.code, update.message)
            case fx.Problem():
                return {"type": "error", "error": error_fields(update)}
            case fx.Ended():
                return {"type": "session.closed", "reason": update.reason}
        return None


def _content(**fields: Any) -> Message:
    return {"serverContent": fields}


def _args(call: ToolCall) -> dict[str, Any]:
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {}  # The tool will say what is missing, and the model can try again.
