"""A dialect turns one client's messages into events, and a session's update into that client's messages."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import msgspec

from duplex import effects as fx
from duplex.errors import Refusal
from duplex.events import ClientEvent
from duplex.timeline import RATE
from duplex_codecs.pcm import AudioFormat
from duplex_codecs.stream import AudioEncoder
from gateway.dialects.media import Microphone

Message = dict[str, Any]
Decoded = Iterator[ClientEvent | fx.ClientUpdate]

MAX_ID_LENGTH = 512


class Wire(msgspec.Struct, tag_field="type", kw_only=True):
    """A client's event. Each kind is tagged with its name on the wire."""

    event_id: str | None = None


class Direct(fx.ClientUpdate, frozen=True):
    """An answer that needs no session, sent in its place among the update."""

    message: Message


class Acknowledged(fx.ClientUpdate, frozen=True):
    """The client has every event up to this number."""

    seq: int


class _Header(msgspec.Struct):
    type: Any = None
    event_id: Any = None


class Dialect(ABC):
    decoder: ClassVar[msgspec.json.Decoder[Any]]
    input_format: ClassVar[AudioFormat]
    output_format: ClassVar[AudioFormat]

    def __init__(self, call_id: str, query: Mapping[str, str]) -> None:
        self.call_id = call_id
        self.model = query.get("model")
        # Such a client's first message opens or resumes the call, and may name the model.
        self.client_speaks_first = False
        self.resumable = False
        self.microphone = Microphone(self.input_format)
        self.loudspeaker = AudioEncoder(self.output_format)
        self._in_line = False

    def decode(self, text: str | bytes) -> Iterator[tuple[ClientEvent | fx.ClientUpdate, str | None]]:
        """Each event with the client's id for it. Bad input becomes a `Problem`, never an exception."""
        event_id = None
        try:
            wire = self.decoder.decode(text)
            event_id = wire.event_id and wire.event_id[:MAX_ID_LENGTH]
            for event in self.events(wire):
                yield event, event_id
        except Refusal as refusal:
            yield fx.Problem(refusal.code, refusal.message, refusal.param, event_id), event_id
        except msgspec.ValidationError as error:
            yield _invalid(text, error), None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            yield _unreadable(error), None

    def absorb(self, text: bytes) -> bool:
        """A quick `decode` for a message that gives no event. If it returns False, it has changed nothing."""
        return False

    def gather_audio(self, missing_samples: Callable[[], int]) -> None:
        self.microphone.missing_samples = missing_samples

    def opening(self, session: dict[str, Any] | None) -> Decoded:
        """What happens before the client's first message. `session` came with its secret or its offer."""
        yield from ()

    def resumed(self) -> Message:
        return {"type": "session.resumed", "session_id": self.call_id}

    @abstractmethod
    def events(self, wire: Any) -> Decoded:
        """May raise `Refusal`."""

    @abstractmethod
    def encode(self, update: fx.ClientUpdate) -> Iterable[Message]: ...

    def line_message(self, update: fx.Queued) -> Message:
        kind, self._in_line = "session.queue_update" if self._in_line else "session.queued", True
        return {
            "type": kind,
            "ticket_id": self.call_id,
            "position": update.position,
            "queue_length": update.length,
            "estimated_wait_s": update.wait_s and round(update.wait_s, 1),
        }


def ends_a_second(report: fx.UnitReport) -> bool:
    """Clients expect to be told of listening once a second, also by a model that takes short units."""
    return report.end // RATE > report.start // RATE or report.padded


def warning(code: str, message: str) -> Message:
    """Warnings have a type of their own, because some clients raise on every `error`."""
    return {"type": "gateway.warning", "code": code, "message": message}


def error_fields(problem: fx.Problem) -> Message:
    busy = problem.code in ("queue_full", "too_many_calls", "worker_busy", "rate_limit_exceeded")
    return {
        "type": "rate_limit_error" if busy else "server_error" if problem.ours else "invalid_request_error",
        "code": problem.code,
        "message": problem.message[:2000],
        "param": problem.param,
        "event_id": problem.event_id,
    }


def _unreadable(error: Exception) -> fx.Problem:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    return fx.Problem("invalid_json", f"the message is not valid JSON: {cause}")


def _invalid(text: str | bytes, error: msgspec.ValidationError) -> fx.Problem:
    try:
        header = msgspec.json.decode(text, type=_Header)
    except msgspec.ValidationError:
        return fx.Problem("invalid_event", "an event must be a JSON object with a type")
    except (msgspec.DecodeError, UnicodeError, RecursionError) as worse:
        return _unreadable(worse)
    event_id = header.event_id[:MAX_ID_LENGTH] if isinstance(header.event_id, str) else None
    path = re.search(r" - at `\$\.(.*)`$", str(error))
    param = path[1] if path else None
    if not isinstance(header.type, str):
        return fx.Problem("invalid_event", "an event needs a string for its type", "type", event_id)
    if param == "type":
        return fx.Problem("unknown_event", f"unknown event type {header.type[:100]!r}", param, event_id)
    code = "invalid_base64" if "base64" in str(error) else "invalid_value"
    return fx.Problem(code, str(error), param, event_id)
