"""The Gemini Live dialect: a client's messages as session events."""

import re
from itertools import islice
from typing import Any, ClassVar

import msgspec

from duplex import events as ev
from duplex.contract import ToolCall, Turn
from duplex.effects import Unsupported
from duplex.errors import CallError
from duplex.timeline import RATE
from duplex_codecs.pcm import AudioFormat
from gateway.base.reasons import POLICY_VIOLATION, reason_for
from gateway.dialects.base import Decoded, ResumeRequest
from gateway.dialects.gemini import setup, wire
from gateway.dialects.gemini.handle import Handle
from gateway.dialects.gemini.server_messages import MessageWriter
from gateway.dialects.media import frame_of
from gateway.dialects.openai.session import preset
from gateway.protocols.inline import AudioChunk
from gateway.protocols.openai import MAX_RESULT_LENGTH, MAX_TEXT_LENGTH

MAX_CLOSE_REASON_BYTES = 123
MAX_NAMED_KEYS = 20
_SCHEDULING: dict[str | None, ev.AfterResult] = {"SILENT": "wait", "INTERRUPT": "cut_in"}


class Gemini(MessageWriter):
    decoder: ClassVar = msgspec.json.Decoder(dict[str, Any])
    shortest_grace_s: ClassVar = 2  # Clients reconnect to change their tools.
    replays_events: ClassVar = False
    input_format: AudioFormat = AudioFormat("pcm16", RATE)
    client_speaks_first: bool = True
    _takes_history: bool = False

    def opening(self, session: dict[str, Any] | None) -> Decoded:
        return preset(self, session)

    def inspect_first(self, text: str | bytes) -> ResumeRequest | None:
        try:
            given = wire.parse(self.decoder.decode(text)).setup
            if given is None:
                raise CallError("invalid_event", "the first message must be setup")
            list(setup.settings(given))  # A bad setup is refused before it takes a place in the queue.
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise CallError("invalid_json", "the first message is not a JSON object") from error
        self.options, self.resumable = setup.Options.of(given), given.session_resumption is not None
        self.model = self.model or setup.model_name(given)
        handle = _handle(given)
        return ResumeRequest(handle.call_id, handle.token, is_also_opening=True) if handle.call_id else None

    def plain_audio(self, message: dict[str, Any]) -> bytes | None:
        match message.get("realtime_input") or message.get("realtimeInput"):
            case {"audio": {"data": str(data), **kind}, **more} if not more and len(message) == 1:
                mime_type = kind.get("mime_type") or kind.get("mimeType")
                if isinstance(mime_type, str) and _format(mime_type) == self.input_format:
                    return wire.Blob(data).content
        return None

    def events(self, fields: dict[str, Any]) -> Decoded:
        message = wire.parse(fields)
        if message.realtime_input:
            yield from self._realtime_input(message.realtime_input)
        elif message.setup:
            if unread := ", ".join(islice(wire.unread_keys(fields, message), MAX_NAMED_KEYS)):
                yield Unsupported("setup", f"this gateway does not support {unread}")
            yield from self._set_up(message.setup)
        elif message.client_content:
            yield from self._client_content(message.client_content)
        elif message.tool_response:
            yield from map(_tool_response, message.tool_response.function_responses)
        elif message.gateway_close is not None:
            yield ev.Close()
        else:
            raise CallError("unknown_event", "the message has no key that Gemini Live knows")

    def close_frame(self, code: str, refused: bool = False) -> tuple[int, str]:
        """The reason is all that these clients can show. 1007 is never used: LiveKit reads a full context."""
        problem, reason = self.last_problem, reason_for(code)
        why = f"{code}: {problem.message if problem and problem.code == code else reason.message}"
        number = POLICY_VIOLATION if refused or code == "model_not_found" else reason.close_code
        return number, why.encode(errors="replace")[:MAX_CLOSE_REASON_BYTES].decode(errors="ignore")

    def _set_up(self, given: wire.Setup) -> Decoded:
        handle = _handle(given)
        if not self.awaits_setup:
            raise CallError("invalid_event", "setup may be sent only once")
        self.options, self.awaits_setup = setup.Options.of(given), False
        self._takes_history = given.history_config.initial_history_in_client_content and not handle.call_id
        is_resumed = handle.call_id == self.call_id
        if not is_resumed:  # A new call takes the place of the one that the handle names.
            yield from (ev.AddItem(Turn("", said.role, said.text), is_history=True) for said in handle.said)
            self.running = list(handle.running)
        self.known_calls = list(handle.calls) if is_resumed else [each.id for each in handle.running]
        yield from setup.settings(given)
        for each in () if is_resumed else handle.running:  # The settings say which of these block.
            made = ToolCall(each.id, each.name, each.arguments)
            yield ev.AddItem(Turn("", "assistant", tool_call=made), is_history=True, is_open=True)
        yield ev.Rejoined()

    def _realtime_input(self, given: wire.RealtimeInput) -> Decoded:
        if given.activity_start is not None:
            yield from self._barge_in()
            yield ev.ClearInput()
        for blob in filter(None, (given.video, *given.media_chunks, given.audio)):
            if blob is given.audio or blob.mime_type.startswith("audio/"):
                self.input_format = _format(blob.mime_type)
                yield AudioChunk(blob.content, self.input_format)
            else:
                yield frame_of(blob.content)
        if given.text is not None:
            yield from self._typed(given.text)
        if given.activity_end is not None or given.audio_stream_end:
            yield ev.AudioEnded() if given.activity_end is None else ev.Commit(answered=True)

    def _typed(self, text: str) -> Decoded:
        """To have a history answered, Pipecat sends a blank and ADK a dot, even if it has already asked."""
        if has_text := text.strip() not in ("", "."):
            yield from self._barge_in()
            yield ev.AddItem(Turn("", "user", text))
        yield ev.Respond(waits=True, only_for_new_input=not has_text)

    def _client_content(self, given: wire.ClientContent) -> Decoded:
        if given.turn_complete:
            yield ev.Interrupt("barge_in")
        for content in given.turns:
            yield from self._items(content)
        if given.turn_complete and not self._takes_history:
            yield ev.Respond(waits=True)
        self._takes_history &= not given.turn_complete

    def _items(self, content: wire.Content) -> Decoded:
        text = "\n".join(part.text for part in content.parts if part.text)
        if len(text) > MAX_TEXT_LENGTH:
            raise CallError("invalid_value", f"a turn may have at most {MAX_TEXT_LENGTH} characters of text")
        blobs = [part.inline_data for part in content.parts if part.inline_data]
        clips = [blob for blob in blobs if blob.mime_type.startswith("audio/")]
        images = tuple(blob.content for blob in blobs if blob not in clips)
        if content.role in ("model", "system") and text:
            yield ev.AddItem(Turn("", "assistant" if content.role == "model" else "system", text))
        elif text or images:
            yield ev.AddItem(Turn("", "user", text, images))
        if clips and content.role != "model":
            yield ev.AudioItem([AudioChunk(blob.content, _format(blob.mime_type)) for blob in clips])
        for part in content.parts:
            if call := part.function_call:
                made = ToolCall(call.id or call.name, call.name, _json(call.args or {}))
                yield ev.AddItem(Turn("", "assistant", tool_call=made))
            if result := part.function_response:
                yield ev.AddItem(_result(result, result.id or result.name))

    def _barge_in(self) -> Decoded:
        if self.options.interrupts:
            yield ev.Interrupt("barge_in")


def _handle(given: wire.Setup) -> Handle:
    return Handle.decode((given.session_resumption and given.session_resumption.handle) or "")


def _format(mime_type: str) -> AudioFormat:
    named = re.fullmatch(r"(?:audio/pcm(?:; ?rate=(\d{1,6}))?(?:;.*)?)?", mime_type.lower())
    if not named or not 8000 <= (rate := int(named[1] or RATE)) <= 192_000:
        raise CallError("invalid_audio", "audio must be audio/pcm, at a rate of 8,000 to 192,000")
    return AudioFormat("pcm16", rate)


def _tool_response(given: wire.FunctionResponse) -> ev.AddItem:
    return ev.AddItem(_result(given, given.id or ""), then=_SCHEDULING.get(given.scheduling, "speak"))


def _result(given: wire.FunctionResponse, call_id: str) -> Turn:
    return Turn("", "tool", _json(given.response), tool_call=ToolCall(call_id, "" if call_id else given.name))


def _json(value: object) -> str:
    if len(text := msgspec.json.encode(value).decode()) > MAX_RESULT_LENGTH:
        raise CallError("invalid_value", f"a tool's data may have at most {MAX_RESULT_LENGTH} characters")
    return text
