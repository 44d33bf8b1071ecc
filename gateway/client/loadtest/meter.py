"""Measures one session from what it was to send and what it received. Time is an argument."""

import math
from collections import deque
from dataclasses import dataclass

from duplex.timeline import RATE
from duplex_codecs.pcm import SAMPLE_BYTES, AudioFormat
from gateway.client.dialects import Message
from gateway.client.loadtest.audit import Audit
from gateway.client.loadtest.tally import Tally
from gateway.client.loadtest.track import ScheduledSend
from gateway.client.loadtest.transcript import Dialogue

LATE_S = 1.0
# An underrun is counted when a player with this much buffer would have run dry.
PLAYER_BUFFER_S = 0.2
MAX_UNANSWERED_SENDS = 50_000


@dataclass(slots=True)
class _Sent:
    end: int
    due_at: float
    flushed_at: float | None = None


class Meter:
    def __init__(self, tally: Tally, reply_format: AudioFormat, speed: float, on_track: bool) -> None:
        self.audit = Audit()
        self.dialogue = Dialogue()
        self.just_erred = False
        self.capabilities: Message = {}  # What a gateway says of its model.
        self.lead_in = 0  # Samples that were sent before the schedule began, and are not timed.
        self._tally = tally
        self._format = reply_format
        self._speed = speed
        self._on_track = on_track
        self._unanswered: deque[_Sent] = deque(maxlen=MAX_UNANSWERED_SENDS)
        self._asked_at: float | None = None
        self._asked_sample = self._reported_end = 0
        self._has_unanswered_turn = self._gets_reports = False
        self._interrupted_at: float | None = None
        self._replying = False
        self._plays_until = -math.inf
        self._track_underruns = 0
        self._reply_created_at: float | None = None
        self._worker_lost_at: float | None = None

    @property
    def unanswered_units(self) -> int:
        """Whole seconds that were sent, and that the server has not reported. Some servers report none."""
        return max(0, self.audit.sent - self._reported_end) // RATE * self._gets_reports

    def sent(self, send: ScheduledSend, due_at: float) -> None:
        if send.samples:
            self.audit.sent += send.samples
            self._unanswered.append(_Sent(self.audit.sent, due_at))
        if send.mark == "asked":
            self.flushed(due_at)
        if send.mark == "interrupted":
            self.audit.interrupted(self.audit.sent - self._unanswered[0].end if self._unanswered else 0)
        if send.mark in ("interrupted", "speech_started"):
            self._has_unanswered_turn |= self._asked_at is not None
            self._asked_at = None
            self._interrupted_at = due_at if self._replying or due_at < self._plays_until else None
        elif send.mark:
            self._asked_at, self._interrupted_at = self._asked_at or due_at, None
            self._asked_sample = self.audit.sent

    def flushed(self, due_at: float) -> None:
        """A commit or a close. A unit that was not full could not leave before it."""
        if self._unanswered and self._unanswered[-1].flushed_at is None:
            self._unanswered[-1].flushed_at = due_at

    def received(self, message: Message, now: float) -> None:
        kind = message.get("type", "")
        if not kind.endswith((".closed", ".done")):
            self.just_erred = kind == "error"
        self.dialogue.follow(message)
        self._time_model(message, now)
        match message.get("kind") if kind == "response.output.delta" else kind:
            case "response.output_audio.delta" | "response.audio.delta" | "audio":
                self._audio(message, now)
            case "response.output_audio_transcript.delta" | "response.audio_transcript.delta" | "text":
                self.audit.text(message.get("delta") or message.get("text") or "")
            case "session.created" | "session.updated":
                self.capabilities = (message.get("session") or {}).get("capabilities", {})
                self._gets_reports |= "worker" in self.capabilities
            case "gateway.warning":
                self._tally.warning(str(message["code"]), str(message.get("message", "")))
            case "gateway.unit":
                self._gets_reports = True
                self._unit(message, now)
            case "output_audio_buffer.started":
                self._reply_began(now)
                self._plays_until = math.inf
            case "output_audio_buffer.stopped":
                self._replying, self._plays_until = False, now
            case "output_audio_buffer.cleared":
                self._silenced(now)
            case "input_audio_buffer.speech_started" if self._interrupted_at and not self._replying:
                self._silenced(now)  # The server has nothing left to stop; the client stops playing.
            case "response.done" if message["response"]["status"] == "cancelled":
                self.audit.interrupted(0)
                self._silenced(now)
            case "listen" if self._interrupted_at:
                self._silenced(now)
            case "response.done" | "listen":
                self._replying = False
            case "error":
                error = message["error"] if isinstance(message.get("error"), dict) else message
                self._tally.error(str(error.get("code")), str(error.get("message", "")))

    def end_loss(self, now: float, came_back: bool) -> None:
        if self._worker_lost_at is not None:
            self._tally.losses.append((self._worker_lost_at, now - self._worker_lost_at, came_back))
        self._worker_lost_at = None

    def _time_model(self, message: Message, now: float) -> None:
        """A turn-based model's time is in its replies, and its units say little."""
        tally, kind = self._tally, message.get("type", "")
        match message:
            case {"type": "response.created"}:
                self._reply_created_at = now
                tally.counts["failed_replies"] += 0
            case {"type": "response.done", "response": {"status": "failed"}} | {
                "error": {"code": "conversation_already_has_active_response"}
            }:
                tally.counts["failed_replies"] += 1
                tally.note("failed_replies")
            case {"type": "gateway.warning", "code": "worker_lost"}:
                self._worker_lost_at = self._worker_lost_at or now
            case {"type": "gateway.worker_back"}:
                self.end_loss(now, came_back=True)
        is_output = kind.startswith(("response.", "output_audio")) and kind.endswith(
            (".delta", ".started", ".done")
        )
        if self._reply_created_at is not None and is_output:
            tally.time("reply", now - self._reply_created_at, now)
            self._reply_created_at = None

    def _audio(self, message: Message, now: float) -> None:
        if self._on_track:
            return
        text = message.get("delta") or message.get("audio") or ""
        samples = (len(text) * 3 // 4 - text[-2:].count("=")) // SAMPLE_BYTES[self._format.encoding]
        rate = message.get("sample_rate_hz") or self._format.rate
        self.audit.audio(message.get("response_id"), samples, rate, message.get("sample_offset"))
        ran_dry = now > self._plays_until
        self._tally.counts["underruns"] += self._replying and ran_dry
        self._reply_began(now)
        self._plays_until = (
            now + PLAYER_BUFFER_S if ran_dry else self._plays_until
        ) + samples / rate / self._speed

    def _reply_began(self, now: float) -> None:
        if not self._replying:
            # A model that has not reached the turn's last second is answering something older.
            is_current = (
                self._reported_end + RATE >= self._asked_sample
                if self._gets_reports
                else not self._has_unanswered_turn
            )
            # At any other speed the server's wait for silence is squeezed, so the time would mean nothing.
            if self._asked_at is not None and is_current and self._speed == 1:
                self._tally.time("first_audio", now - self._asked_at, now)
                self.dialogue.first_audio(now - self._asked_at)
                self._asked_at = None
            self._has_unanswered_turn = False
        self._replying = True

    def _silenced(self, now: float) -> None:
        if self._interrupted_at is not None and self._speed == 1:
            self._tally.time("interrupt", now - self._interrupted_at, now)
        self._interrupted_at, self._replying, self._plays_until = None, False, now

    def _unit(self, report: Message, now: float) -> None:
        start, end = (report[edge] * RATE // 1000 for edge in ("start_ms", "end_ms"))
        self.audit.unit(report["index"], start, end)
        tally, unanswered, self._reported_end = self._tally, self._unanswered, end
        tally.counts["shed_frames"] += report["shed_frames"]
        if (underruns := report.get("underruns")) is not None:
            tally.counts["underruns"] += underruns - self._track_underruns
            self._track_underruns = underruns
        if start == end or end <= self.lead_in:
            return
        while unanswered and unanswered[0].end < end:
            unanswered.popleft()
        last = unanswered[0] if unanswered else _Sent(end, now)
        closed_at = last.flushed_at if last.flushed_at and end - start < RATE else last.due_at
        # Over WebRTC the gateway's timeline may lead ours by silence that it filled in.
        round_trip_s = max(now - closed_at, report["round_trip_ms"] / 1000)
        tally.counts.update(units=1, late_units=int(round_trip_s > LATE_S))
        tally.note(*["late_units"] * (round_trip_s > LATE_S), *["shed_frames"] * bool(report["shed_frames"]))
        tally.time("round_trip", round_trip_s, now)
        tally.time("queue", report["queue_ms"] / 1000, now)
        if report["worker_ms"] is not None:
            tally.time("worker", report["worker_ms"] / 1000, now)
            tally.time("gateway", round_trip_s - (report["worker_ms"] + report["queue_ms"]) / 1000, now)
