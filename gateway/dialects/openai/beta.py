"""OpenAI Realtime's beta names, as a translation of the GA dialect."""

from collections.abc import Iterator
from typing import Any

from duplex import effects as fx
from duplex.errors import CallError
from gateway.dialects.base import Decoded, Message
from gateway.dialects.openai.dialect import OpenAI
from gateway.protocols.openai import ResponseCreate

_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
_NESTED = {
    "input_audio_format": ("input", "format"),
    "input_audio_transcription": ("input", "transcription"),
    "input_audio_noise_reduction": ("input", "noise_reduction"),
    "turn_detection": ("input", "turn_detection"),
    "output_audio_format": ("output", "format"),
    "voice": ("output", "voice"),
    "speed": ("output", "speed"),
}
_RENAMED = {"modalities": "output_modalities", "max_response_output_tokens": "max_output_tokens"}


class OpenAIBeta(OpenAI):
    def update(self, session: dict[str, Any]) -> Decoded:
        return super().update(_to_ga(session))

    def events(self, event: Any) -> Decoded:
        if isinstance(event, ResponseCreate):
            event.response = _to_ga(event.response or {})
        yield from super().events(event)

    def messages(self, update: fx.ClientUpdate) -> Iterator[Message]:
        for message in super().messages(update):
            kind = message["type"]
            if kind == "conversation.item.added":
                message["type"] = "conversation.item.created"
            elif kind.startswith(("response.output_audio", "response.output_text")):
                message["type"] = kind.replace("output_", "")
            if "session" in message:
                message["session"] = _beta_session(message["session"])
            if "item" in message:
                message["item"] = _beta_item(message["item"])
            if response := message.get("response"):
                message["response"] = _with_beta_modalities(response) | {
                    "output": list(map(_beta_item, response["output"]))
                }
            if kind != "conversation.item.done":
                yield message


def _to_ga(fields: dict[str, Any]) -> dict[str, Any]:
    audio: dict[str, dict[str, Any]] = {"input": {}, "output": {}}
    converted: dict[str, Any] = {"audio": audio}
    for name, value in fields.items():
        if name not in _NESTED:
            converted[_RENAMED.get(name, name)] = value
            continue
        side, field = _NESTED[name]
        if field == "format" and value is not None:
            if not isinstance(value, str) or value not in _FORMATS:
                raise CallError("invalid_value", f"{name} must be one of {', '.join(_FORMATS)}", name)
            value = {"type": _FORMATS[value]}
        audio[side][field] = value
    return converted


def _beta_session(session: Message) -> Message:
    audio, names = session.pop("audio"), {ga: beta for beta, ga in _FORMATS.items()}
    for name, (side, field) in _NESTED.items():
        value = audio[side].get(field)
        session[name] = names.get(value["type"], "pcm16") if field == "format" else value
    return _with_beta_modalities(session) | {"max_response_output_tokens": session["max_output_tokens"]}


def _with_beta_modalities(fields: Message) -> Message:
    speaks = fields.pop("output_modalities") == ["audio"]
    return fields | {"modalities": ["text", "audio"] if speaks else ["text"]}


def _beta_item(item: Message) -> Message:
    if "content" not in item:
        return item
    return item | {
        "content": [part | {"type": part["type"].removeprefix("output_")} for part in item["content"]]
    }
