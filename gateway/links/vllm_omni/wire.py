"""The messages that are the same for every plugin."""

from typing import Any

from duplex.timeline import RATE
from gateway.links.base import LinkError
from gateway.links.websocket.upstream import Message, UpstreamLink
from gateway.protocols.server_events import ServerEvent

BUSY = ("resource_exhausted", "input_backpressure")
_ACKNOWLEDGED = ("response.listen", "response.output_audio.delta")


def session_update(extra_body: Message, **optional: Any) -> Message:
    session = {
        "modalities": ["audio", "text"],
        "input_audio_format": "pcm16",
        "output_audio_format": "pcm16",
        "sample_rate_hz": RATE,
        "turn_detection": None,
        "extra_body": extra_body,
    }
    given = {name: value for name, value in optional.items() if value is not None}
    return {"type": "session.update", "session": session | given}


def append(audio: bytes, **more: Any) -> Message:
    # Without `is_speech` the server takes quiet audio for none, so the model could never speak unasked.
    plain = {"audio": audio, "format": "pcm16", "sample_rate_hz": RATE, "is_speech": True}
    return {"type": "input_audio_buffer.append", **plain, **more}


# The server makes up a silent unit whenever ours is a moment late, unless its buffer holds something. This
# sample shifts all audio by one, so that one is always left over.
SPARE_SAMPLE = append(bytes(2))


def take_common(link: UpstreamLink, event: ServerEvent, fails_on_error: bool = True) -> None:
    if event.type in ("session.closed", "session.expired"):
        raise LinkError(link.endpoint.name, f"it ended the session ({(event.reason or '')[:100]})")
    if event.server_event_seq and event.type in _ACKNOWLEDGED:
        link.send_upstream({"type": "session.event_ack", "server_event_seq": event.server_event_seq})
    if (
        event.type == "error"
        and fails_on_error
        and not str(code := event.problem.code).startswith("playback_")
    ):
        hint = "; send reference audio, or start the gateway with --reference-audio" * (
            code == "ref_audio_required"
        )
        message = f"the model server said {code}: {event.problem.message}{hint}"
        link.failed("worker_busy" if code in BUSY else "upstream_refused", message)
