"""A session's updates as Gemini Live's server messages."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from duplex import effects as fx
from duplex.contract import ToolCall, Turn
from duplex.tools import MAX_OPEN
from gateway.dialects.base import Dialect, Message, Resumption, unit_report, warning
from gateway.dialects.gemini import handle
from gateway.dialects.gemini.setup import Options
from gateway.protocols.openai import error_fields

log = logging.getLogger(__name__)

MAX_LOGGED_PROBLEMS = 20
AUDIO_TYPE = "audio/pcm;rate=24000"


class MessageWriter(Dialect):
    """The half of the dialect that writes."""

    options: Options = Options()
    awaits_setup: bool = True
    # The ids of the tool calls that this client has been sent, and those calls that it has yet to answer.
    known_calls: list[str] = msgspec.field(default_factory=list)
    running: list[handle.Running] = msgspec.field(default_factory=list)
    last_problem: fx.Problem | None = None
    _is_set_up: bool = False
    _is_recorded: bool = False
    _problems: int = 0
    _has_called: bool = False
    _usage: tuple[int, int] = (0, 0)

    def encode(self, update: fx.ClientUpdate) -> Iterator[Message]:
        if self.options.gateway and (event := self._gateway_event(update)):
            yield {"gatewayEvent": event}
        match update:
            case fx.Speech() if not update.reply.is_background:
                yield from self._speech(update)
            case fx.ToolsIssued():
                self._has_called = True
                yield from self._audio(self.encoder.finish())
                yield from self._tool_call(update.calls, update.heard)
            case fx.ItemAdded(Turn(role="tool", tool_call=ToolCall(id=answered))):
                self.running = [each for each in self.running if each.id != answered]
            case fx.ReplyEnded() if not update.reply.is_background:
                yield from self._end_reply(update)
            case fx.ToolsCancelled():
                yield from self._cancel(update.call_ids)
            case fx.TurnOver():
                yield from self._end_turn(update)
            case fx.Transcribed(text=text) if text and self.options.shows_input_transcript:
                yield _content(inputTranscription={"text": text, "finished": True})
            case fx.Opened():
                self._is_recorded = update.is_recorded
            case fx.Updated() if not self._is_set_up:
                yield self._setup_complete()
            case Resumption("resumed"):
                self.awaits_setup = True
                yield self._setup_complete()
            case fx.Recap():
                yield from self._cancel(update.cancelled_calls)
                yield from self._new_handle(update.heard)
                yield from self._tool_call(update.open_calls, update.heard)
            case fx.Notice(code="server_draining" | "server_moving" | "max_duration"):
                yield {"goAway": {"timeLeft": f"{update.ends_in_s:.0f}s"}}
            case fx.Problem():
                self._log(update)

    def _setup_complete(self) -> Message:
        self._is_set_up = True
        return {
            "setupComplete": {"sessionId": self.call_id} | ({"recorded": True} if self._is_recorded else {})
        }

    def _speech(self, speech: fx.Speech) -> Iterator[Message]:
        # Each part has a message of its own, because Pipecat reads only the first.
        yield from self._audio(self.encoder.feed(speech.pcm, speech.rate) if speech.pcm else b"")
        if speech.text and not speech.reply.speaks:
            yield _content(modelTurn={"role": "model", "parts": [{"text": speech.text}]})
        elif speech.text and self.options.shows_output_transcript:
            yield _content(outputTranscription={"text": speech.text})

    def _audio(self, pcm: bytes) -> Iterator[Message]:
        if pcm:
            part = {"inlineData": {"mimeType": AUDIO_TYPE, "data": pcm}}
            yield _content(modelTurn={"role": "model", "parts": [part]})

    def _tool_call(self, calls: Iterable[ToolCall], heard: Sequence[Turn]) -> Iterator[Message]:
        if new := [call for call in calls if call.id not in self.known_calls]:
            self.known_calls = [*self.known_calls, *(call.id for call in new)][-MAX_OPEN:]
            earlier = (each for each in self.running if all(each.id != call.id for call in new))
            self.running = [*earlier, *map(handle.Running.of, new)][-MAX_OPEN:]
            yield {
                "toolCall": {"functionCalls": [{"id": c.id, "name": c.name, "args": _args(c)} for c in new]}
            }
            yield from self._new_handle(heard)
            # Unless the model's name is Gemini 3's or later, ADK runs no tool before the turn is complete.
            is_for_adk = "google-adk/" in self.query.get("user_agent", "")
            if is_for_adk and not re.search(r"gemini-([3-9]|\d\d).*-live", self.options.model):
                yield _content(turnComplete=True)

    def _cancel(self, call_ids: Sequence[str]) -> Iterator[Message]:
        self.running = [each for each in self.running if each.id not in call_ids]
        if ids := [each for each in call_ids if each in self.known_calls]:
            self.known_calls = [each for each in self.known_calls if each not in ids]
            yield {"toolCallCancellation": {"ids": ids}}

    def _end_reply(self, reply: fx.ReplyEnded) -> Iterator[Message]:
        tail, has_called, self._has_called = self.encoder.finish(), self._has_called, False
        if reply.status != "cancelled":
            self._usage = reply.input_tokens, self._usage[1] + reply.output_tokens
            yield from self._audio(tail)
            if not has_called:
                yield _content(generationComplete=True)

    def _end_turn(self, turn: fx.TurnOver) -> Iterator[Message]:
        (read, written), self._usage = self._usage, (0, 0)
        usage = {"promptTokenCount": read, "responseTokenCount": written, "totalTokenCount": read + written}
        if turn.interrupted:
            yield _content(interrupted=True)
        yield from self._new_handle(turn.heard)  # First, because the SDK's `receive()` ends with the turn.
        yield _content(turnComplete=True) | {"usageMetadata": usage}

    def _new_handle(self, heard: Sequence[Turn]) -> Iterator[Message]:
        if token := self.resume_token:
            new = handle.Handle(self.call_id, token, handle.recent(heard), self.known_calls, self.running)
            yield {"sessionResumptionUpdate": {"newHandle": new.encode(), "resumable": True}}

    def _log(self, problem: fx.Problem) -> None:
        """The protocol has no error event."""
        self.last_problem, self._problems = problem, self._problems + 1
        if self._problems <= MAX_LOGGED_PROBLEMS:
            fields = {"code": problem.code, "why": problem.message[:300]}
            log.warning("a Gemini client's request failed", extra={"fields": fields})

    def _gateway_event(self, update: fx.ClientUpdate) -> Message | None:
        match update:
            case fx.UnitReport() if self.options.gateway and self.options.gateway.unit_reports != "none":
                return unit_report(update)
            case fx.Queued():
                return self.queue_message(update)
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
