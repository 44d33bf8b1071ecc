"""Streaming chat completions, as the chat link and the cascade's remote language model both use them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

import httpx
import msgspec
import pybase64

from duplex import ToolCall
from duplex.errors import CallError

# A server may have to load its model before the first token.
TIMEOUT = httpx.Timeout(55, connect=3)
MAX_LINE_BYTES = 32 << 20


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ToolCall(msgspec.Struct):
    index: int = 0
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Audio(msgspec.Struct):
    data: bytes = b""
    transcript: str = ""


class _Delta(msgspec.Struct):
    audio: _Audio | None = None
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


class _Meta(msgspec.Struct):
    n_ctx: int | None = None


class ServedModel(msgspec.Struct):
    """An entry of `/v1/models`. vLLM, llama.cpp and speaches each add fields of their own."""

    id: str
    owned_by: Any = None
    root: str | None = None
    max_model_len: Annotated[int, msgspec.Meta(ge=512)] | None = None
    meta: _Meta | None = None
    task: Any = None
    voices: Any = None

    @property
    def context_tokens(self) -> int | None:
        return self.max_model_len or (self.meta and self.meta.n_ctx) or None


class _Models(msgspec.Struct):
    data: list[ServedModel] | None


class Piece(NamedTuple):
    text: str = ""
    audio: bytes = b""
    rate: int | None = None
    tool_call: ToolCall | None = None
    usage: dict[str, int] | None = None
    truncated: bool = False  # The reply has hit its limit of tokens.
    warning: str = ""


class StreamReader:
    """Server-sent events to pieces of the reply."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._finished = False
        self._call_ids: dict[int, str] = {}
        self._progressed_at = time.monotonic()

    def feed(self, data: bytes) -> Iterator[Piece]:
        for piece in self._pieces(data):
            yield piece
            if piece != Piece():
                self._progressed_at = time.monotonic()
        if time.monotonic() - self._progressed_at > (TIMEOUT.read or 0):
            raise httpx.ReadTimeout("only empty pieces came")

    def _pieces(self, data: bytes) -> Iterator[Piece]:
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
                raise CallError("upstream_refused", f"the model server said: {str(chunk.error)[:300]}")
            for choice in chunk.choices:
                self._finished |= bool(choice.finish_reason)
                content = (choice.delta and choice.delta.content) or ""
                if chunk.modality == "audio":  # vLLM-Omni puts audio in the same field as text.
                    rate = choice.audio_metadata.sample_rate_hz if choice.audio_metadata else None
                    yield Piece(audio=pybase64.b64decode(content, validate=True), rate=rate)
                elif clip := choice.delta and choice.delta.audio:
                    yield Piece(clip.transcript, clip.data)
                else:
                    yield Piece(content)
                yield from map(self._tool_call, (choice.delta and choice.delta.tool_calls) or ())
                if choice.finish_reason == "length":
                    yield Piece(truncated=True)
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
        written = function.arguments
        text = msgspec.json.encode(written).decode() if isinstance(written, dict) else written or ""
        extra = msgspec.json.encode(given.extra_content).decode() if given.extra_content else None
        return Piece(tool_call=ToolCall(call_id, function.name or "", text, extra=extra))

    def finish(self) -> None:
        if not self._finished:
            raise ValueError("the stream ended before the reply did")


def models(response: httpx.Response) -> list[ServedModel]:
    return msgspec.json.decode(response.content, type=_Models).data or []


class HttpError(CallError):
    def __init__(self, status: int, body: bytes) -> None:
        code = "worker_busy" if status in (429, 503) else "upstream_refused"
        said = body[:600].decode(errors="replace")
        super().__init__(code, f"the model server answered HTTP {status}: {said}")
        self.status = status


@contextmanager
def named_failures() -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException as error:
        raise CallError("upstream_timeout", "the model server did not answer in time") from error
    except httpx.HTTPError as error:
        raise CallError(
            "upstream_unreachable", f"the model server was lost ({type(error).__name__})"
        ) from error
    except (ValueError, RecursionError) as error:
        raise CallError("upstream_malformed", f"the model server's reply is malformed: {error}") from error
