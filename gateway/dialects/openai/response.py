"""The events of one response in the OpenAI Realtime dialect."""

from collections.abc import Iterator

from msgspec import Struct

from duplex import effects as fx
from duplex.contract import TOKEN_KINDS, Turn
from duplex_codecs.pcm import SAMPLE_BYTES
from duplex_codecs.stream import AudioEncoder
from gateway.dialects.base import Message
from gateway.dialects.openai.mcp import call_item

_REASONS = {
    "turn_detected": "turn_detected",
    "client_cancelled": "client_cancelled",
    "barge_in": "client_cancelled",
    "max_output_tokens": "max_output_tokens",
    "output_audio_buffer_clear": "client_cancelled",
}


def describe_item(turn: Turn, status: str = "completed") -> Message:
    item = {"id": turn.id, "object": "realtime.item", "status": status}
    if (call := turn.tool_call) and turn.role == "tool":
        return item | {"type": "function_call_output", "call_id": call.id, "output": turn.text}
    if call and call.host:
        return call_item(turn.id, call)
    if call:
        return item | {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.arguments,
        }
    side = "output" if turn.role == "assistant" else "input"
    content: list[Message] = [{"type": "input_image"} for _ in turn.images]
    if turn.spoken:
        content.append(
            {"type": f"{side}_audio", "transcript": turn.text if side == "output" else turn.text or None}
        )
    elif turn.text or side == "output":
        content.append({"type": f"{side}_text", "text": turn.text})
    return item | {"type": "message", "role": turn.role, "content": content}


class ResponseWriter(Struct):
    reply: fx.ReplyRef
    _output_index: int = 0  # Of the message.
    _samples: int = 0
    # By id, in the order of the response's output: each item, and the id of the one before it.
    _items: dict[str, tuple[Message, str | None]] = {}

    @property
    def _ids(self) -> Message:
        ids = {"response_id": self.reply.id, "item_id": self.reply.item_id}
        return ids | {"content_index": 0, "output_index": self._output_index}

    @property
    def _text_event(self) -> str:
        return "response.output_audio_transcript" if self.reply.speaks else "response.output_text"

    @property
    def _text_key(self) -> str:
        return "transcript" if self.reply.speaks else "text"

    def messages(self, update: fx.ClientUpdate, encoder: AudioEncoder) -> Iterator[Message]:
        match update:
            case fx.Speech():
                yield from self._speech(update, encoder)
            case fx.ReplyStarted():
                yield {"type": "response.created", "response": self._response("in_progress")}
            case fx.MessageStarted():
                self._output_index = len(self._items)
                yield from self._add(self._message("", "in_progress") | {"content": []}, update.previous_id)
                yield {"type": "response.content_part.added", **self._ids, "part": self._part("")}
            case fx.Attached():
                payload = {"payload": update.attachments, "metadata": update.metadata}
                yield {"type": "response.output_payload", **self._ids, **payload}
            case fx.ToolCallStarted():
                yield from self._add(describe_item(update.item, "in_progress"), update.previous_id)
            case fx.ToolArguments(item_id, text) if self._is_mcp(item_id):
                yield {
                    "type": "response.mcp_call_arguments.delta",
                    **self._place(item_id),
                    "item_id": item_id,
                    "delta": text,
                }
            case fx.ToolCallEnded(item_id, call) if self._is_mcp(
                item_id
            ):  # Its item is done once it has run.
                self._items[item_id] = call_item(item_id, call), self._items[item_id][1]
                whole = {"item_id": item_id, "arguments": call.arguments}
                yield {"type": "response.mcp_call_arguments.done", **self._place(item_id), **whole}
            case fx.ToolArguments(item_id, text) if item_id in self._items:
                yield {
                    "type": "response.function_call_arguments.delta",
                    **self._call_ids(item_id),
                    "delta": text,
                }
            case fx.ToolCallEnded(item_id, call, complete) if item_id in self._items:
                if complete:  # Some clients run the tool on this event, whatever the item's status.
                    whole = {"name": call.name, "arguments": call.arguments}
                    yield {
                        "type": "response.function_call_arguments.done",
                        **self._call_ids(item_id),
                        **whole,
                    }
                turn = Turn(item_id, "assistant", tool_call=call)
                yield from self._finish(describe_item(turn, "completed" if complete else "incomplete"))
            case fx.ReplyEnded():
                yield from self._end(update, encoder)

    def switch(self, old: AudioEncoder, new: AudioEncoder) -> Iterator[Message]:
        if tail := old.finish():
            yield self._audio(tail, old)
        self._samples = self._samples * new.target.rate // old.target.rate

    def _speech(self, speech: fx.Speech, encoder: AudioEncoder) -> Iterator[Message]:
        extra = {"metadata": speech.metadata} if speech.metadata else {}
        if speech.pcm and (audio := encoder.feed(speech.pcm, speech.rate)):
            yield self._audio(audio, encoder) | extra
            extra = {}
        if speech.text or extra:
            yield {"type": f"{self._text_event}.delta", **self._ids, "delta": speech.text, **extra}

    def _end(self, update: fx.ReplyEnded, encoder: AudioEncoder) -> Iterator[Message]:
        if (tail := encoder.finish()) and update.status != "cancelled":
            yield self._audio(tail, encoder)
        if self.reply.item_id in self._items:
            if self.reply.speaks:
                yield {"type": "response.output_audio.done", **self._ids}
            yield {"type": f"{self._text_event}.done", **self._ids, self._text_key: update.text}
            yield {"type": "response.content_part.done", **self._ids, "part": self._part(update.text)}
            yield from self._finish(
                self._message(update.text, "completed" if update.status == "completed" else "incomplete")
            )
        response = self._response(update.status) | {"usage": _usage(update)}
        if update.reason in _REASONS:
            response["status_details"] = {"type": update.status, "reason": _REASONS[update.reason]}
        elif update.reason:
            error = {"type": "server_error", "code": update.reason}
            response["status_details"] = {"type": update.status, "error": error}
        yield {"type": "response.done", "response": response}

    def _add(self, item: Message, previous_id: str | None) -> Iterator[Message]:
        self._items[item["id"]] = item, previous_id
        yield from self._announce(item, "added")

    def _finish(self, item: Message) -> Iterator[Message]:
        self._items[item["id"]] = item, self._items[item["id"]][1]
        yield from self._announce(item, "done")

    def _announce(self, item: Message, step: str) -> Iterator[Message]:
        yield {"type": f"response.output_item.{step}", **self._place(item["id"]), "item": item}
        if self.reply.in_conversation:
            previous_id = self._items[item["id"]][1]
            yield {"type": f"conversation.item.{step}", "previous_item_id": previous_id, "item": item}

    def _is_mcp(self, item_id: str) -> bool:
        return item_id in self._items and self._items[item_id][0]["type"] == "mcp_call"

    def _place(self, item_id: str) -> Message:
        return {"response_id": self.reply.id, "output_index": list(self._items).index(item_id)}

    def _call_ids(self, item_id: str) -> Message:
        return self._place(item_id) | {"item_id": item_id, "call_id": self._items[item_id][0]["call_id"]}

    def _audio(self, audio: bytes, encoder: AudioEncoder) -> Message:
        offset = self._samples
        self._samples += len(audio) // SAMPLE_BYTES[encoder.target.encoding]
        return {"type": "response.output_audio.delta", **self._ids, "delta": audio, "sample_offset": offset}

    def _message(self, text: str, status: str) -> Message:
        return describe_item(Turn(self.reply.item_id, "assistant", text, spoken=self.reply.speaks), status)

    def _part(self, text: str) -> Message:
        return {"type": "audio" if self.reply.speaks else "text", self._text_key: text}

    def _response(self, status: str) -> Message:
        return {
            "id": self.reply.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "conversation_id": "conv_default" if self.reply.in_conversation else None,
            "output": [item for item, _ in self._items.values()],
            "output_modalities": ["audio" if self.reply.speaks else "text"],
            "metadata": self.reply.metadata,
        }


def _usage(reply: fx.ReplyEnded) -> Message:
    """What a worker has not counted as audio or images is given as text."""
    heard, seen, cached, spoken = (reply.token_kinds.get(kind, 0) for kind in TOKEN_KINDS)
    read = {
        "text_tokens": max(0, reply.input_tokens - heard - seen),
        "audio_tokens": heard,
        "cached_tokens": cached,
    }
    return {
        "input_tokens": reply.input_tokens,
        "output_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "input_token_details": read | ({"image_tokens": seen} if seen else {}),
        "output_token_details": {"text_tokens": max(0, reply.output_tokens - spoken), "audio_tokens": spoken},
    }
