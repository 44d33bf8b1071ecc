"""Streaming chat completions, as the chat link and the cascade's remote language model both use them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

import httpx
import msgspec
import pybase64

from duplex import Persona, Turn
from duplex.errors import Refusal
from gateway.protocols.inline import data_url

# A server may have to load its model before the first token.
TIMEOUT = httpx.Timeout(55, connect=3)
MAX_LINE_BYTES = 32 << 20


class _Delta(msgspec.Struct):
    content: str | None = None


class _AudioMetadata(msgspec.Struct):
    sample_rate_hz: Annotated[int, msgspec.Meta(ge=1000, le=384_000)] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None
    audio_metadata: _AudioMetadata | None = None


class _Chunk(msgspec.Struct):
    modality: str | None = None
    choices: list[_Choice] = []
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


class StreamReader:
    """Server-sent events to pieces of the reply."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._finished = False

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


def request_body(model: str, messages: list[dict[str, Any]], persona: Persona) -> dict[str, Any]:
    optional = {"temperature": persona.temperature, "max_tokens": persona.max_output_tokens}
    given = {name: value for name, value in optional.items() if value is not None}
    return {"model": model, "messages": messages, "stream": True, **given}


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
