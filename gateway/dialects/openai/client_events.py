"""OpenAI's client events as session events. Dialects that extend OpenAI's use these too."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from duplex import events as ev
from duplex.contract import ToolCall, Turn
from duplex.errors import CallError
from duplex.timeline import to_samples
from duplex_codecs import pcm
from duplex_codecs.pcm import AudioFormat
from gateway.dialects.base import Acknowledged, Decoded, Dialect, Direct, ResumeRequest
from gateway.dialects.media import frame_of
from gateway.dialects.openai import session as sessions
from gateway.protocols import openai as wire
from gateway.protocols.inline import AudioChunk, inline_bytes


class _Session(msgspec.Struct):
    model: str | None = None


class _First(msgspec.Struct):
    type: str = ""
    session: _Session | None = None
    session_id: str = ""
    resume_token: str = ""
    last_received_server_event_seq: int = 0


def inspect_first(dialect: Dialect, text: str | bytes) -> ResumeRequest | None:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):  # `decode` will say what is wrong.
        first = msgspec.json.decode(text, type=_First)
        if first.type == "session.resume":
            return ResumeRequest(first.session_id, first.resume_token, first.last_received_server_event_seq)
        dialect.model = dialect.model or (first.session or _Session()).model
    return None


def translate(dialect: Dialect, event: Any) -> Decoded:
    """Any event but an append and a session update, whose fields differ between dialects."""
    if isinstance(event, wire.EventAck):
        yield Acknowledged(event.server_event_seq)
        return
    match event:
        case wire.FrameAppend():
            at = None if event.timestamp_ms is None else to_samples(event.timestamp_ms)
            composite = inline_bytes(event.composite, "composite") if event.composite else None
            yield frame_of(inline_bytes(event.image, "image"), composite, at)
        case wire.Commit():
            yield ev.Commit()
        case wire.Clear():
            yield ev.ClearInput()
        case wire.ItemCreate():
            yield from create_item(event.item, dialect, event.previous_item_id)
        case wire.ItemTruncate():
            yield ev.Played(event.item_id, event.audio_end_ms, truncate=True)
        case wire.ItemDelete():
            yield ev.DeleteItem(event.item_id)
        case wire.ItemRetrieve():
            yield ev.RetrieveItem(event.item_id)
        case wire.ResponseCreate():
            yield from _respond(event.response or {}, dialect.encoder.target)
        case wire.ResponseCancel():
            yield ev.Interrupt("client_cancelled", event.response_id)
        case wire.OutputClear():
            yield ev.Interrupt("output_audio_buffer_clear")
        case wire.PlaybackAck():
            yield ev.Played(
                event.item_id or (event.response_id and f"item_{event.response_id}"), event.played_ms
            )
        case wire.Heartbeat():
            yield ev.Heartbeat()
            received = {"client_event_seq": dialect.client_seq} if dialect.client_seq else {}
            yield Direct({"type": "session.heartbeat_ack", "session_id": dialect.call_id, **received})
        case wire.SessionClose():
            yield ev.Close(after_playback=event.after_playback)


def _respond(response: dict[str, Any], output_format: AudioFormat) -> Decoded:
    fields = sessions.parsed(response, wire.ResponseFields, "response")
    given = None if fields.input is None else tuple(map(_input, fields.input))
    yield from sessions.unsupported(response, fields)
    speaks = "audio" in fields.output_modalities if fields.output_modalities else None
    request = ev.Respond(
        sessions.persona_changes(fields), speaks, fields.metadata, given, fields.conversation != "none"
    )
    yield _scripted(request, fields.gateway, output_format) if fields.gateway else request


def _scripted(request: ev.Respond, script: wire.SetSentence, audio_format: AudioFormat) -> ev.Respond:
    if not (script.say.strip() or script.audio):
        raise CallError("invalid_value", "give the text to say, or audio to play", "response.gateway.say")
    samples, spare = divmod(len(script.audio), pcm.SAMPLE_BYTES[audio_format.encoding])
    if spare or samples > wire.MAX_SET_AUDIO_S * audio_format.rate:
        message = (
            f"the audio must be whole samples in the output format, for at most {wire.MAX_SET_AUDIO_S} s"
        )
        raise CallError("invalid_audio", message, "response.gateway.audio")
    audio = pcm.decode(script.audio, audio_format.encoding)
    return replace(request, say=script.say, audio=audio, rate=audio_format.rate)


def _input(item: wire.Item) -> Turn | str:
    if item.type == "item_reference":
        return item.id or ""
    turn, audio = _turn(item)
    if audio:
        message = "audio cannot be given as input; add it to the conversation and send an item_reference"
        raise CallError("invalid_value", message, "response.input")
    return turn


def create_item(item: wire.Item, dialect: Dialect, after: str | None = None) -> Decoded:
    if item.type == "mcp_approval_response":
        if not item.approval_request_id or item.approve is None:
            raise CallError("invalid_value", "the item needs an approval_request_id and approve", "item")
        yield ev.Approve(item.approval_request_id, item.approve, item.reason or "", item.id or "")
        return
    turn, audio = _turn(item)
    if turn.text or turn.images or not audio:
        yield ev.AddItem(replace(turn, id="") if audio else turn, after)
    if audio:
        yield ev.AudioItem([AudioChunk(audio, dialect.input_format)], item.id)


def _turn(item: wire.Item) -> tuple[Turn, bytes]:
    """The item, and its audio."""
    if item.type == "function_call" and item.call_id and item.name:
        return Turn(
            item.id or "", "assistant", tool_call=ToolCall(item.call_id, item.name, item.arguments or "{}")
        ), b""
    if item.type == "function_call_output" and item.call_id:
        return Turn(item.id or "", "tool", item.output or "", tool_call=ToolCall(item.call_id)), b""
    if item.type.startswith("function_call"):
        raise CallError("invalid_value", "the item needs a call_id, and a call also a name", "item.call_id")
    if item.type != "message":
        raise CallError(
            "unsupported_feature", f"this gateway does not support {item.type} items", "item.type"
        )
    texts, images, audio = [], [], b""
    for part in item.content:
        if part.type in ("input_text", "output_text", "text") and part.text is not None:
            texts.append(part.text)
        elif part.type == "input_image" and part.image_url and item.role == "user":
            images.append(inline_bytes(part.image_url, "item.content.image_url"))
        elif part.type == "input_audio" and part.audio and item.role == "user":
            audio += part.audio
        elif part.audio:
            message = "an item's audio is never played; send it as gateway.audio in response.create"
            raise CallError("invalid_value", message, "item.content")
        elif part.type.endswith("audio") and part.transcript is not None:  # A history that is being restored.
            texts.append(part.transcript)
        else:
            message = f"cannot use this {part.type} part in a {item.role} message"
            raise CallError("invalid_value", message, "item.content")
    text = "\n".join(texts)
    if len(text) > wire.MAX_TEXT_LENGTH or not (texts or images or audio):
        message = f"an item needs content, with at most {wire.MAX_TEXT_LENGTH} characters of text"
        raise CallError("invalid_value", message, "item.content")
    return Turn(item.id or "", item.role, text, tuple(images)), audio
