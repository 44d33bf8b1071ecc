"""What a transport needs from a dialect: a client's messages become events, and updates become messages."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, Self

import msgspec

from duplex import effects as fx
from duplex.errors import CallError
from duplex.events import ClientEvent, Configure
from duplex.timeline import RATE, to_ms
from duplex_codecs.pcm import AudioFormat
from duplex_codecs.stream import AudioEncoder
from gateway.base.reasons import POLICY_VIOLATION, reason_for
from gateway.protocols.inline import AudioChunk
from gateway.protocols.openai import MAX_ID_LENGTH

Message = dict[str, Any]
# Events and audio go to the call. An update goes to the outbox, and comes back to `encode` in its turn.
Translated = ClientEvent | AudioChunk | fx.ClientUpdate
Decoded = Iterator[Translated]

# `only_audio` skips longer messages. They are probably images, which it would parse only to hand back.
LONGEST_ABSORBED = 16_000
USUAL_FORMAT = AudioFormat("pcm16", 24_000)


class ResumeRequest(NamedTuple):
    call_id: str
    token: str
    last_seq: int = 0
    # The message is also the first of a call: a resumed call reads it, and it starts one if that is gone.
    is_also_opening: bool = False


class Direct(fx.DialectNote, frozen=True):
    """A dialect's own answer to its client, which needs no session."""

    message: Message


class Acknowledged(fx.ClientUpdate, frozen=True):
    """For the transport: the client has every message up to this number."""

    seq: int


class Resumption(fx.ClientUpdate, frozen=True):
    """From the transport: this socket has taken the call over, has lost it to another, or came too late."""

    outcome: Literal["resumed", "replaced", "events_lost"]
    generation: int  # How often the call has been resumed.


class Playout(fx.ClientUpdate, frozen=True):
    """From a transport that plays the speech out itself."""

    state: Literal["started", "stopped", "cleared"]
    reply_id: str


class _Header(msgspec.Struct):
    type: Any = None
    event_id: Any = None


class Dialect(msgspec.Struct, tag=True, eq=False):
    """One call's translator. Its fields are all its state, and go with the call to another gateway."""

    call_id: str
    query: dict[str, str]
    model: str | None = None
    input_format: AudioFormat = USUAL_FORMAT
    encoder: AudioEncoder = msgspec.field(default_factory=lambda: AudioEncoder(USUAL_FORMAT))
    # If set, the transport shows the first message to `inspect_first` before it starts a call.
    client_speaks_first: bool = False
    # If set, the call outlives a dropped socket, and the transport sets the token.
    resumable: bool = False
    resume_token: str | None = None
    was_queued: bool = False
    client_seq: int = 0  # The highest number that the client has given to an event.

    decoder: ClassVar[msgspec.json.Decoder[Any]]
    # How long a resumable call keeps its slot even from callers in the queue.
    shortest_grace_s: ClassVar[float] = 0
    # Whether a client that resumes is sent the events that it has missed.
    replays_events: ClassVar[bool] = True
    offers_in_json: ClassVar[bool] = False
    side_channel_hears: ClassVar[bool] = False

    @classmethod
    def for_request(cls, call_id: str, query: dict[str, str]) -> Self:
        return cls(call_id, query, query.get("model"))

    @abstractmethod
    def events(self, wire: Any) -> Decoded:
        """Translate what `decoder` made of a message. May raise `CallError`."""

    @abstractmethod
    def encode(self, update: fx.ClientUpdate) -> Iterable[Message]: ...

    def opening(self, session: dict[str, Any] | None) -> Decoded:
        """What happens before the client's first message. `session` came with its secret or its offer."""
        yield from ()

    def inspect_first(self, text: str | bytes) -> ResumeRequest | None:
        """Set `model` if the message names one, or return the call that it asks to resume."""
        return None

    def unwrap_offer(self, body: bytes) -> tuple[str, bytes]:
        """The SDP of a WebRTC offer that comes as JSON, and the first message that it stands for."""
        raise CallError(
            "unsupported_media_type", "send application/sdp, or multipart/form-data with sdp and session"
        )

    def wrap_answer(self, sdp: str) -> Message:
        """The answer to an offer that came as JSON."""
        return {"sdp": sdp}

    def plain_audio(self, wire: Any) -> bytes | None:
        """The audio of a message that holds nothing else, if it is in `input_format`."""
        return None

    def add_sequence_number(self, message: Message, seq: int) -> bool:
        """Mark a message of a resumable call with its number. False if it is not to be sent again."""
        return False

    def close_frame(self, code: str, refused: bool = False) -> tuple[int, str]:
        """The WebSocket's close code and reason, for a call that has ended or was `refused` a start."""
        return POLICY_VIOLATION if refused else reason_for(code).close_code, code

    def decode(self, text: str | bytes) -> Iterator[tuple[Translated, str | None]]:
        """Each event with the client's id for it. Bad input becomes a `Problem`, never an exception."""
        event_id = None
        try:
            wire = self.decoder.decode(text)
            event_id = getattr(wire, "event_id", None) and wire.event_id[:MAX_ID_LENGTH]
            if seq := getattr(wire, "client_event_seq", 0):
                if seq <= self.client_seq:
                    return
                self.client_seq = seq
            for event in _answer_first(self.events(wire)):
                yield event, event_id
        except CallError as refusal:
            yield fx.Problem(refusal.code, refusal.message, refusal.param, event_id), event_id
        except msgspec.ValidationError as error:
            yield _invalid(text, error), None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            yield _unreadable(error), None

    def only_audio(self, text: bytes) -> AudioChunk | None:
        """A fast path for the commonest message. It changes nothing, so `decode` may still get it."""
        try:
            audio = len(text) < LONGEST_ABSORBED and self.plain_audio(self.decoder.decode(text))
        except (msgspec.DecodeError, UnicodeError, RecursionError, CallError):
            return None
        return AudioChunk(audio, self.input_format) if audio else None

    def queue_message(self, update: fx.Queued) -> Message:
        """A caller's place in the queue, in the form that the MiniCPM-o demo introduced."""
        kind, self.was_queued = "session.queue_update" if self.was_queued else "session.queued", True
        return {
            "type": kind,
            "ticket_id": self.call_id,
            "position": update.position,
            "queue_length": update.length,
            "estimated_wait_s": update.wait_s and round(update.wait_s, 1),
            "slots": update.slots,
        }


def _answer_first(events: Decoded) -> Decoded:
    """A warning about a request comes after the answer to it."""
    left_out: list[fx.Unsupported] = []
    for event in events:
        if isinstance(event, fx.Unsupported):
            left_out.append(event)
        elif isinstance(event, Configure):
            yield msgspec.structs.replace(event, left_out=tuple(left_out))
            left_out = []
        else:
            yield event
    yield from left_out


def ends_a_second(report: fx.UnitReport) -> bool:
    """Clients expect one "listening" event a second, even from a model that takes shorter units."""
    return report.end // RATE > report.start // RATE or report.padded


def warning(code: str, message: str) -> Message:
    """Warnings have a type of their own, because some clients raise on every `error`."""
    return {"type": "gateway.warning", "code": code, "message": message}


def unit_report(report: fx.UnitReport) -> Message:
    def ms(seconds: float | None) -> float | None:
        return None if seconds is None else round(1000 * seconds, 2)

    images = {name: image for name in ("base", "composite") if (image := getattr(report, name))}
    return {
        "type": "gateway.unit",
        "index": report.index,
        "start_ms": to_ms(report.start),
        "end_ms": to_ms(report.end),
        "frames": report.frames,
        "shed_frames": report.shed_frames,
        "queue_ms": ms(report.queue_s),
        "tile_ms": ms(report.tile_s),
        "worker_ms": ms(report.worker_s),
        "round_trip_ms": ms(report.round_trip_s),
        "playback_ms": ms(report.playback_s),
        "underruns": report.underruns,
        "late": report.late,
        "tokens": report.tokens,
        "context_tokens": report.context_tokens,
        "context_left_s": report.context_left_s and round(report.context_left_s),
        **images,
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
