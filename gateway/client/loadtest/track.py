"""A file, encoded once for all the sessions that replay it."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from duplex.timeline import RATE
from duplex_codecs.pcm import to_floats
from gateway.base.errors import UserError
from gateway.client.dialects import OpenAIClientDialect
from gateway.client.loadtest.transcript import fingerprint
from gateway.client.recorded_tools import recorded_results
from gateway.client.script import AudioStep, ControlStep, FrameStep, Step, read_script, with_instructions
from gateway.client.webrtc import Packetiser, Rtp
from gateway.recording.reader import is_recording

MAX_BYTES = 1 << 30
# Speech is told from silence by loudness: -40 dB, and half a second below it ends a turn.
LOUD = 0.01
TURN_GAP_S = 0.5

Mark = Literal["speech_started", "speech_ended", "asked", "interrupted"]


class Stamped(NamedTuple):
    """A frame's message up to its timestamp, which differs with each pass."""

    head: bytes
    ms: float


class ScheduledSend(NamedTuple):
    """What a session sends at one moment."""

    due_s: float
    payloads: tuple[bytes | Stamped | Rtp, ...]
    samples: int
    mark: Mark | None


class Track:
    def __init__(
        self,
        path: Path,
        dialect: OpenAIClientDialect,
        webrtc: bool,
        longest_s: float | None,
        instructions: str | None = None,
        name: str | None = None,
        shortest_s: float = 0,
    ) -> None:
        script = with_instructions(read_script(path), instructions)
        steps = itertools.takewhile(lambda step: step.due_s <= (longest_s or math.inf), script)
        self.name, self.results = name or path.name, recorded_results(path)
        self.left_out: set[str] = set()  # The kinds of the recording's events that this dialect cannot send.
        packetiser = Packetiser()
        self.sends: list[ScheduledSend] = []
        size, last_loud = 0, None
        recorded = is_recording(path)
        inputs: list[Step] = []
        # Played once, a recording is left as it is, so that it gives its call's own units.
        exact = recorded and not longest_s and not dialect.sends_units
        for step, messages in dialect.script(steps if exact else _padded(steps, not recorded, shortest_s)):
            if webrtc and not isinstance(step, ControlStep):
                payloads: tuple[bytes | Stamped | Rtp, ...] = tuple(packetiser.packets(step))
            else:
                payloads = tuple(map(_encoded, messages))
            if isinstance(step, ControlStep) and not messages and _matters(step, dialect):
                self.left_out.add(step.kind)
            inputs += [] if isinstance(step, FrameStep) else [step]
            mark = _ACT_MARKS.get(step.kind) if isinstance(step, ControlStep) else None
            if isinstance(step, AudioStep) and _is_loud(step.pcm):
                mark, last_loud = "speech_started" if last_loud is None else None, len(self.sends)
            elif last_loud is not None and step.due_s - self.sends[last_loud].due_s > TURN_GAP_S:
                self.sends[last_loud], last_loud = self.sends[last_loud]._replace(mark="speech_ended"), None
            self.sends.append(
                ScheduledSend(
                    step.due_s, payloads, len(step.pcm) // 2 if isinstance(step, AudioStep) else 0, mark
                )
            )
            size += len(step.image) * 4 // 3 if isinstance(step, FrameStep) else 2000
            if size > MAX_BYTES:
                raise UserError(
                    f"{path} takes over {MAX_BYTES >> 20} MiB to hold; shorten it with --duration"
                )
        self.input, self.span = fingerprint(inputs)
        self.samples = sum(send.samples for send in self.sends)
        self.length_s = max([1.0, *(send.due_s for send in self.sends)])

    def play(self, duration_s: float | None, lead_in_s: float = 0) -> Iterator[ScheduledSend]:
        """Once, or looped for `duration_s`. Every payload is then bytes or RTP."""
        for lap in itertools.count() if duration_s and self.sends else range(1):
            media_s = lead_in_s + lap * self.samples / RATE
            for send in self.sends:
                due_s = lap * self.length_s + send.due_s
                if duration_s and due_s > duration_s + 0.001:
                    return
                yield ScheduledSend(
                    due_s, tuple(_shifted(p, media_s) for p in send.payloads), send.samples, send.mark
                )


_ACT_MARKS: dict[str, Mark] = {"interrupt": "interrupted", "commit": "asked", "respond": "asked"}


def _matters(step: ControlStep, dialect: OpenAIClientDialect) -> bool:
    if step.kind == "configure":
        return bool(step.fields.get("instructions") or step.fields.get("tools"))
    return step.kind not in ("played", "close", *["interrupt"] * dialect.sends_units)


def _is_loud(pcm: bytes) -> bool:
    return bool(np.mean(to_floats(pcm) ** 2) > LOUD**2)


def _padded(steps: Iterable[Step], ends_turn: bool, shortest_s: float) -> Iterator[Step]:
    """With silence up to a whole second. `ends_turn` adds enough for a last question to be heard as over."""
    due_s, samples, loud_at = 0.0, 0, -RATE
    for step in steps:
        yield step
        due_s = step.due_s
        if isinstance(step, AudioStep):
            samples += len(step.pcm) // 2
            loud_at = samples if ends_turn and _is_loud(step.pcm) else loud_at
    missing = -(-max(samples, loud_at + RATE * 3 // 4, round(shortest_s * RATE)) // RATE) * RATE - samples
    for sent in range(0, missing, RATE // 50):
        length = min(RATE // 50, missing - sent)
        yield AudioStep(due_s + (sent + length) / RATE, bytes(2 * length))


def _encoded(message: dict[str, object]) -> bytes | Stamped:
    if isinstance(ms := message.pop("timestamp_ms", None), float):
        return Stamped(msgspec.json.encode(message)[:-1] + b',"timestamp_ms":', ms)
    return msgspec.json.encode(message)


def _shifted(payload: bytes | Stamped | Rtp, media_s: float) -> bytes | Rtp:
    if isinstance(payload, Stamped):
        return b"%s%.4f}" % (payload.head, payload.ms + 1000 * media_s)
    return payload._replace(time_s=payload.time_s + media_s) if isinstance(payload, Rtp) else payload
