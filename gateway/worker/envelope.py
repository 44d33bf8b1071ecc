"""The one normaliser between whatever a model yields and what leaves the worker."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from duplex.contract import MAX_MEMO, Capabilities, Output, ToolCall, Transcript
from gateway.worker import tensors
from gateway.worker.metadata import EnvelopeError, public_metadata

_ATTACHMENTS = {"image": tensors.to_jpeg, "video": tensors.to_jpegs, "action": tensors.to_lists}
_KEYS = (
    "audio",
    "text",
    "transcript",
    "language",
    "end_of_turn",
    "tool_call",
    "warning",
    "speak_up",
    "busy",
    "truncated",
    "memo",
    *_ATTACHMENTS,
    "trajectory",
)


class _ToolCall(msgspec.Struct, forbid_unknown_fields=True):
    id: str = ""
    name: str = ""
    arguments: str | dict[str, Any] = ""
    extra: str | None = None


class Normaliser:
    """Serves one reply after another. A cumulative model's audio starts anew with each."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._tool_calls = 0
        self.new_reply()

    def new_reply(self) -> None:
        self._taken_bytes = 0
        self._spare = b""

    def normalise(
        self, envelope: object, epoch: int = 0, unit: int | None = None
    ) -> tuple[Output, Transcript | None]:
        """The output, and the transcript of the user's turn if the envelope has one."""
        payload, metadata = _unwrap(envelope)
        output = Output(
            epoch,
            self._new_samples(payload.get("audio")),
            metadata.get("audio", {}).get("sample_rate") or self._capabilities.sample_rate,
            _text(payload, "text") or "",
            bool(payload.get("end_of_turn")),
            unit,
            {
                key: convert(payload[key])
                for key, convert in _ATTACHMENTS.items()
                if payload.get(key) is not None
            },
            metadata,
            self._tool_call(payload.get("tool_call")),
            _text(payload, "warning") or "",
            _text(payload, "speak_up") or "",
            bool(payload.get("busy")),
            bool(payload.get("truncated")),
            _text(payload, "memo", MAX_MEMO),
        )
        if output.end_of_turn:
            self.new_reply()
        text = _text(payload, "transcript")
        return output, None if text is None else Transcript("", text, language=_text(payload, "language"))

    def _tool_call(self, given: object) -> tuple[ToolCall, ...]:
        """A name starts a call. Without one, `arguments` continue the call with that id, or else the last."""
        if given is None:
            return ()
        try:
            call = msgspec.convert(given, _ToolCall)
            arguments = (
                call.arguments
                if isinstance(call.arguments, str)
                else msgspec.json.encode(call.arguments).decode()
            )
        except (msgspec.ValidationError, TypeError) as error:
            raise EnvelopeError(
                "payload.tool_call takes a name, an id, arguments as a mapping or JSON text, and extra"
            ) from error
        self._tool_calls += bool(call.name)
        return (ToolCall(call.id or str(self._tool_calls), call.name, arguments, extra=call.extra),)

    def _new_samples(self, audio: Any) -> bytes:
        pieces = audio if isinstance(audio, list | tuple) else [audio]
        lengths = [tensors.pcm_length(piece) for piece in pieces]
        skip, total = 0, sum(lengths)
        if self._capabilities.audio_mode == "cumulative" and total:
            if total < self._taken_bytes:
                raise EnvelopeError("the audio is declared cumulative, but it got shorter within a reply")
            skip, self._taken_bytes = self._taken_bytes, total
        parts = [self._spare]
        for piece, length in zip(pieces, lengths, strict=True):
            if length > skip:
                parts.append(tensors.to_pcm(piece, skip))
            skip = max(0, skip - length)
        pcm = b"".join(parts)
        whole = len(pcm) - len(pcm) % 2
        self._spare = pcm[whole:]
        return pcm[:whole]


def _unwrap(envelope: object) -> tuple[Mapping[str, Any], dict[str, Any]]:
    if not isinstance(envelope, Mapping):
        raise EnvelopeError(f"a model must yield mappings, not {type(envelope).__name__}")
    bare = {key: value for key, value in envelope.items() if key != "metadata"}
    payload = envelope.get("payload", bare)
    if not isinstance(payload, Mapping):
        raise EnvelopeError(f"payload must be a mapping, not {type(payload).__name__}")
    for key in payload:
        if key not in _KEYS:
            raise EnvelopeError(f"unknown payload key {key!r}; the known ones are {', '.join(_KEYS)}")
    return payload, public_metadata(envelope.get("metadata"))


def _text(payload: Mapping[str, Any], key: str, most: float = math.inf) -> str | None:
    text = payload.get(key)
    if text is not None and not isinstance(text, str):
        raise EnvelopeError(f"payload.{key} must be a string, not {type(text).__name__}")
    if len(text or "") > most:
        raise EnvelopeError(f"payload.{key} may have at most {most} characters")
    return text
