"""Where a turn's time goes, from the end of the user's speech to the first audio of the answer."""

from dataclasses import dataclass, field

from duplex import effects as fx
from duplex.context import Context
from duplex.dispatch.dispatcher import Dispatcher
from duplex.floor import Floor
from duplex.replies.playback import Playback
from duplex.replies.reply import Reply
from duplex.tools import Tools

# A duplex model that speaks later than this after the user is not answering.
LATEST_ANSWER_S = 10


@dataclass(eq=False)
class Stopwatch:
    _started_at: float | None = None
    _lap_at: float = 0.0
    _stage: fx.Stage = "gateway"
    _stages: dict[fx.Stage, float] = field(default_factory=dict)
    _item_id: str | None = None
    _reply_id: str | None = None
    _spoken: tuple[str, float] = "", 0.0  # A duplex model's latest reply, and when it began.

    def attach(
        self, call: Context, playback: Playback, tools: Tools, dispatcher: Dispatcher, floor: Floor
    ) -> None:
        self._call, self._playback, self._tools, self._dispatcher = call, playback, tools, dispatcher
        self._floor = floor

    def start_turn(self, item_id: str, detection_s: float) -> None:
        self.stop("interrupted")
        self.start_request()
        self._item_id, self._stages = item_id, {"detection": detection_s}
        self._started_at = self._call.now - detection_s

    def start_request(self) -> None:
        """A reply that answers no spoken turn is timed from when it is asked for."""
        if self._started_at is None:
            self._started_at = self._lap_at = self._call.now
            self._stages, self._item_id, self._reply_id = {}, None, None

    def start_unasked(self, speech: fx.Speech, user_heard_at: float) -> None:
        """A duplex model finds the turns itself, so its first reply after the user's last sound is timed."""
        (reply_id, spoke_at), now = self._spoken, self._call.now
        if speech.reply.id != reply_id:
            self._spoken = speech.reply.id, now
            if self._started_at is None and max(spoke_at, now - LATEST_ANSWER_S) < user_heard_at < now:
                self.start_request()
                self._started_at, self._stages = user_heard_at, {"model": now - user_heard_at}

    def lap(self) -> None:
        """Call this after every event. The time until the next belongs to whatever is awaited now."""
        if self._started_at is None:
            return
        self._count()
        if (active := self._playback.active) and not active.ref.is_background:
            self._reply_id = active.ref.id
        reply = self._playback.find(self._reply_id) if self._reply_id else None
        if reply and reply.has_content and not reply.ref.speaks and reply.text:
            self.stop("answered")
        elif reply and not (reply.is_being_written or reply.written_s or reply.tool_count):
            self.stop("silent")
        else:
            self._stage = self._awaited(reply)

    def audio_left(self, speech: fx.Speech) -> None:
        if (
            self._started_at is None
            or not speech.pcm
            or (self._reply_id or speech.reply.id) != speech.reply.id
        ):
            return
        self._count()
        self._reply_id, reported = speech.reply.id, speech.metadata.get("stages")
        # A model that yields text and its audio together can only tell us how it spent the time.
        if isinstance(reported, dict) and isinstance(speech_s := reported.get("speech"), float):
            speech_s = max(0.0, min(self._stages.get("model", 0.0), speech_s))
            self._stages["model"] = self._stages.get("model", 0.0) - speech_s
            self._stages["speech"] = self._stages.get("speech", 0.0) + speech_s
        self.stop("answered")

    def stop(self, outcome: fx.Outcome) -> None:
        if self._started_at is not None and self._reply_id:
            self._count()
            timed = fx.TurnTimed(self._reply_id, self._item_id, outcome, self._started_at, self._stages)
            self._call.emit(timed)
        self._started_at = None

    def _count(self) -> None:
        if seconds := self._call.now - self._lap_at:
            self._stages[self._stage] = self._stages.get(self._stage, 0.0) + seconds
        self._lap_at = self._call.now

    def _awaited(self, reply: Reply | None) -> fx.Stage:
        call = self._call
        if (reply and reply.written_s) or not self._dispatcher.connected:
            return "gateway"
        if self._dispatcher.awaits_transcript and not (reply and reply.has_content):
            return "transcription"
        if reply and reply.is_being_written:
            return "speech" if reply.unspoken else "model"
        if self._tools.issued and reply and reply.tool_count:
            return "tool"
        return "model" if call.profile.speaks_by_itself or self._floor.owes_client else "client"
