"""The events of one response in the OpenAI Realtime dialect."""

from collections.abc import Iterator

from duplex import effects as fx
from duplex.contract import Turn
from duplex_codecs.pcm import SAMPLE_BYTES
from duplex_codecs.stream import AudioEncoder
from gateway.dialects.base import Message

_REASONS = {
    "turn_detected": "turn_detected",
    "client_cancelled": "client_cancelled",
    "barge_in": "client_cancelled",
    "output_audio_buffer_clear": "client_cancelled",
}


def describe_item(turn: Turn, status: str = "completed") -> Message:
    side = "output" if turn.role == "assistant" else "input"
    content: list[Message] = [{"type": "input_image"} for _ in turn.images]
    if turn.spoken:
        content.append(
            {"type": f"{side}_audio", "transcript": turn.text if side == "output" else turn.text or None}
        )
    elif turn.text or side == "output":
        content.append({"type": f"{side}_text", "text": turn.text})
    return {
        "id": turn.id,
        "object": "realtime.item",
        "type": "message",
        "role": turn.role,
        "status": status,
        "content": content,
    }


class ResponseWriter:
    def __init__(self, started: fx.ReplyStarted, loudspeaker: AudioEncoder) -> None:
        self._reply = reply = started.reply
        self._previous_id = started.previous_id
        self._loudspeaker = loudspeaker
        self._place = {"response_id": reply.id, "output_index": 0}
        self._ids = self._place | {"item_id": reply.item_id, "content_index": 0}
        self._text_event = "response.output_audio_transcript" if reply.speaks else "response.output_text"
        self._text_key = "transcript" if reply.speaks else "text"
        self._samples = 0
        self._output_tokens: int | None = None

    def start(self) -> Iterator[Message]:
        item: Message = self._item("", "in_progress") | {"content": []}
        yield {"type": "response.created", "response": self._response("in_progress", [])}
        yield {"type": "response.output_item.added", **self._place, "item": item}
        yield {"type": "conversation.item.added", "previous_item_id": self._previous_id, "item": item}
        yield {"type": "response.content_part.added", **self._ids, "part": self._part("")}

    def speech(self, speech: fx.Speech) -> Iterator[Message]:
        self._output_tokens = speech.metadata.get("usage", {}).get("output_tokens", self._output_tokens)
        extra = {"metadata": speech.metadata} if speech.metadata else {}
        if speech.pcm and (audio := self._loudspeaker.feed(speech.pcm, speech.rate)):
            yield self._audio(audio) | extra
            extra = {}
        if speech.text or extra:
            yield {"type": f"{self._text_event}.delta", **self._ids, "delta": speech.text, **extra}

    def switch(self, loudspeaker: AudioEncoder) -> Iterator[Message]:
        if tail := self._loudspeaker.finish():
            yield self._audio(tail)
        self._samples = self._samples * loudspeaker.target.rate // self._loudspeaker.target.rate
        self._loudspeaker = loudspeaker

    def attached(self, update: fx.Attached) -> Iterator[Message]:
        yield {
            "type": "response.output_payload",
            **self._ids,
            "payload": update.attachments,
            "metadata": update.metadata,
        }

    def end(self, update: fx.ReplyEnded) -> Iterator[Message]:
        tail = self._loudspeaker.finish()
        if tail and update.status != "cancelled":
            yield self._audio(tail)
        if self._reply.speaks:
            yield {"type": "response.output_audio.done", **self._ids}
        item = self._item(update.text, "completed" if update.status == "completed" else "incomplete")
        yield {"type": f"{self._text_event}.done", **self._ids, self._text_key: update.text}
        yield {"type": "response.content_part.done", **self._ids, "part": self._part(update.text)}
        yield {"type": "response.output_item.done", **self._place, "item": item}
        yield {"type": "conversation.item.done", "previous_item_id": self._previous_id, "item": item}
        response = self._response(update.status, [item])
        if update.reason in _REASONS:
            response["status_details"] = {"type": update.status, "reason": _REASONS[update.reason]}
        elif update.reason:
            response["status_details"] = {
                "type": update.status,
                "error": {"type": "server_error", "code": update.reason},
            }
        if self._output_tokens:
            response["usage"] = {"output_tokens": self._output_tokens}
        yield {"type": "response.done", "response": response}

    def _audio(self, audio: bytes) -> Message:
        offset = self._samples
        self._samples += len(audio) // SAMPLE_BYTES[self._loudspeaker.target.encoding]
        return {"type": "response.output_audio.delta", **self._ids, "delta": audio, "sample_offset": offset}

    def _item(self, text: str, status: str) -> Message:
        return describe_item(Turn(self._reply.item_id, "assistant", text, spoken=self._reply.speaks), status)

    def _part(self, text: str) -> Message:
        return {"type": "audio" if self._reply.speaks else "text", self._text_key: text}

    def _response(self, status: str, output: list[Message]) -> Message:
        return {
            "id": self._reply.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": output,
            "output_modalities": ["audio" if self._reply.speaks else "text"],
            "metadata": self._reply.metadata,
        }
