"""Streaming chat completions, as the chat link and the cascade's remote language model both use them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Annotated, Any, NamedTuple

import httpx
import msgspec
import pybase64

from duplex import Persona, ToolCall, Turn
from duplex.errors import Refusal
from gateway.protocols.inline import data_url

# A server may have to load its model before the first token.
TIMEOUT = httpx.Timeout(55, connect=3)
MAX_LINE_BYTES = 32 << 20
NO_RESULT = "The tool has not answered yet."


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    index: int = 0
    id: str | None = None
    function: _Function | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int | None = 0


class _AudioMetadata(msgspec.Struct):
    sample_rate_hz: Annotated[int, msgspec.Meta(ge=1000, le=384_000)] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None
    audio_metadata: _AudioMetadata | None = None


class _Chunk(msgspec.Struct):
    modality: str | None = None
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class ServedModel(msgspec.Struct):
    """An entry of `/v1/models`. vLLM adds where it loaded the model from, and its context size."""

    id: str
    root: str | None = None
    max_model_len: Annotated[int, msgspec.Meta(ge=512)] | None = None


class _Models(msgspec.Struct):
    data: list[ServedModel]


class Piece(NamedTuple):
    text: str = ""
    audio: bytes = b""
    rate: int | None = None
    tool_call: ToolCall | None = None
    usage: dict[str, int] | None = None


class StreamReader:
    """Server-sent events to pieces of the reply."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._finished = False
        self._call_ids: dict[int, str] = {}

    def feed(self, data: bytes) -> Iterator[Piece]:
        self._unread += data
        if len(self._unread) > MAX_LINE_BYTES:
            raise ValueError("a line is too long")
        *lines, self._unread = self._unread.split(b"\n") if b"\n" in data else [self._unread]
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            if line[5:].strip() == b"[DONE]":
                self._finished = True
                continue
            chunk = msgspec.json.decode(line[5:], type=_Chunk)
            if chunk.error:
                raise Refusal("upstream_refused", f"the model server said: {str(chunk.error)[:300]}")
            for choice in chunk.choices:
                self._finished |= bool(choice.finish_reason)
                content = (choice.delta and choice.delta.content) or ""
                if chunk.modality == "audio":  # vLLM-Omni puts audio in the same field as text.
                    rate = choice.audio_metadata.sample_rate_hz if choice.audio_metadata else None
                    yield Piece(audio=pybase64.b64decode(content, validate=True), rate=rate)
                else:
                    yield Piece(content)
                yield from map(self._tool_call, (choice.delta and choice.delta.tool_calls) or ())
            if (usage := chunk.usage) and usage.prompt_tokens > 0 < (usage.completion_tokens or 0):
                yield Piece(
                    usage={"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens or 0}
                )

    def _tool_call(self, given: _ToolCall) -> Piece:
        # Only a call's first piece has its id, and some servers give every call the index 0.
        if given.id and len(self._call_ids) < 1000:
            self._call_ids[given.index] = given.id
        function = given.function or _Function()
        call_id = f"{given.index}:{self._call_ids.get(given.index)}"
        return Piece(tool_call=ToolCall(call_id, function.name or "", function.arguments or ""))

    def finish(self) -> None:
        if not self._finished:
            raise ValueError("the stream ended before the reply did")


def message(turn: Turn, *more_parts: dict[str, Any]) -> dict[str, Any]:
    parts = [
        {"type": "image_url", "image_url": {"url": data_url("image/jpeg", image)}} for image in turn.images
    ]
    parts += more_parts
    if not parts:
        return {"role": turn.role, "content": turn.text}
    return {
        "role": turn.role,
        "content": parts + ([{"type": "text", "text": turn.text}] if turn.text else []),
    }


def messages(
    turns: Sequence[Turn], as_message: Callable[[Turn], dict[str, Any]] = message
) -> list[dict[str, Any]]:
    """Servers insist that each tool call is followed at once by its result, so calls are moved to theirs."""
    results = {turn.tool_call.id: turn.text for turn in turns if turn.role == "tool" and turn.tool_call}
    made = {turn.tool_call.id: turn for turn in turns if turn.role != "tool" and turn.tool_call}
    found: list[dict[str, Any]] = []
    spoken: list[Turn] = []
    for turn in turns:
        if turn.role == "tool":
            spoken += [made[turn.tool_call.id]] if turn.tool_call and turn.tool_call.id in made else []
        elif not (turn.tool_call and turn.tool_call.id in results):
            spoken.append(turn)
    for are_calls, group in groupby(spoken, lambda turn: turn.tool_call is not None):
        if not are_calls:
            found += map(as_message, group)
            continue
        calls = [turn.tool_call for turn in group if turn.tool_call]
        if not found or found[-1]["role"] != "assistant":
            found.append({"role": "assistant", "content": ""})
        found[-1]["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
        found += [
            {"role": "tool", "tool_call_id": call.id, "content": results.get(call.id, NO_RESULT)}
            for call in calls
        ]
    return found


def request_body(model: str, messages: list[dict[str, Any]], persona: Persona) -> dict[str, Any]:
    optional: dict[str, Any] = {"temperature": persona.temperature, "max_tokens": persona.max_output_tokens}
    if persona.tools:
        optional["tools"] = [
            {"type": "function", "function": msgspec.to_builtins(tool)} for tool in persona.tools
        ]
        is_mode = persona.tool_choice in (None, "auto", "none", "required")
        named = {"type": "function", "function": {"name": persona.tool_choice}}
        optional["tool_choice"] = persona.tool_choice if is_mode else named
    given = {name: value for name, value in optional.items() if value is not None}
    return {
        "model": model,
        "messages": messages,
        "stream": True,
        "stream_options": {"include_usage": True},
        **given,
    }


def models(response: httpx.Response) -> list[ServedModel]:
    return msgspec.json.decode(response.content, type=_Models).data


def refusal_for(status: int, body: bytes) -> Refusal:
    code = "worker_busy" if status in (429, 503) else "upstream_refused"
    return Refusal(code, f"the model server answered HTTP {status}: {body[:300].decode(errors='replace')}")


@contextmanager
def named_failures() -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException as error:
        raise Refusal("upstream_timeout", "the model server did not answer in time") from error
    except httpx.HTTPError as error:
        raise Refusal(
            "upstream_unreachable", f"the model server was lost ({type(error).__name__})"
        ) from error
    except (ValueError, RecursionError) as error:
        raise Refusal("upstream_malformed", f"the model server's reply is malformed: {error}") from error
