"""The playback position: how much of each reply has been written, sent and played.

Speech waits here until the client may have it. With `max_ahead_ms` that is only a short time before it is
played, because on a slow link whatever has been sent stands between the client and an interrupt.
"""

import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex import effects as fx
from duplex.context import Context
from duplex.contract import CHARACTERS_PER_TOKEN, TOKEN_KINDS, Output, Prompt, Turn
from duplex.conversation import Conversation
from duplex.errors import CallError
from duplex.events import Played
from duplex.input.echo_guard import EchoGuard
from duplex.replies.reply import Reply
from duplex.timeline import RATE

REMEMBERED_REPLIES = 32
# Clients buffer about this much speech, so a shorter gap between deltas is not heard.
UNDERRUN_S = 0.2
# A client's idea of a reply's length differs from ours by its rounding.
ROUNDING_S = 0.005
# Many WebSocket clients refuse a message of over 1 MiB.
LONGEST_DELTA_S, PACED_DELTA_S = 2, 0.2
# Continuous output is never further ahead than these two together, which is how long an interrupt takes.
CONTINUOUS_AHEAD_S, CONTINUOUS_DELTA_S = 0.08, 0.1
# With `semantic_vad`, speech is paced unasked, so that it can be held back from a client that does not duck.
DUCKING_AHEAD_S = 0.5
# No more speech is released while the transport has yet to take this much.
MAX_QUEUED_S = 30
# About ten minutes of speech. Past an eighth of it, a client that is not reading is no longer read either.
MAX_HELD_BYTES = 32 << 20


@dataclass(eq=False)
class Playback:
    epoch: int = 0  # Each interrupt raises it, and output of an older one is dropped.
    echo_guard: EchoGuard | None = None
    # From a reply's start until all has been played and no tool call holds the model's turn open.
    in_turn: bool = False
    is_paused: bool = False  # While the user may be interrupting, no more of a paced reply is sent.
    _replies: list[Reply] = field(default_factory=list)
    _held: list[fx.ReplyUpdate] = field(default_factory=list)
    _held_bytes: int = 0
    _surplus_s: float = 0.0  # Of continuous output that the client has yet to play because of a stall.
    _streamed_to: float = 0.0  # In continuous output, when all that has been handed on will have been played.

    def attach(self, call: Context, conversation: Conversation) -> None:
        self._call, self._conversation = call, conversation

    @property
    def active(self) -> Reply | None:
        """The reply that is being written."""
        return self._replies[-1] if self._replies and self._replies[-1].is_being_written else None

    @property
    def audible(self) -> list[Reply]:
        """The replies that are being written, sent or played. Writing ends long before playing does."""
        now = self._call.now
        return [reply for reply in self._replies if reply.is_being_written or reply.is_playing(now)]

    @property
    def has_second_voice(self) -> bool:
        return any(reply.ref.is_second_voice for reply in self.audible)

    @property
    def ends_at(self) -> float:
        """When all that has been sent will have been played."""
        return max((reply.ends_at for reply in self._replies), default=-math.inf)

    @property
    def is_being_heard(self) -> bool:
        """Whether the user has heard the start of a reply, and more of it is to come."""
        return any(reply.played_s(self._call.now) > 0 for reply in self.audible)

    @property
    def holds_speech(self) -> bool:
        return bool(self._held)

    @property
    def is_crowded(self) -> bool:
        return self._held_bytes > MAX_HELD_BYTES // 8 and not self._ahead_s

    @property
    def overflowed(self) -> bool:
        return self._held_bytes > MAX_HELD_BYTES

    @property
    def under_way(self) -> list[fx.ReplyStarted]:
        """The start of the reply that observers have been told of, and whose ending they have not."""
        later = [each for each in self._held if isinstance(each, fx.ReplyStarted | fx.ReplyEnded)]
        if later:
            return [fx.ReplyStarted(later[0].reply)] if isinstance(later[0], fx.ReplyEnded) else []
        return [fx.ReplyStarted(self.active.ref)] if self.active else []

    @property
    def wake_at(self) -> float:
        """When the passing of time alone will release speech or end the turn."""
        ends_turn_at = self.ends_at if self.in_turn and not self.active else math.inf
        times = (
            [self._next_speech_at()]
            if self._held and not self.is_paused
            else [ends_turn_at, self._next_silence_at()]
        )
        return min((at for at in times if at > self._call.now), default=math.inf)

    def find(self, reply_id: str) -> Reply | None:
        return next((reply for reply in reversed(self._replies) if reply.ref.id == reply_id), None)

    def raise_epoch(self) -> None:
        self.epoch += 1

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused

    def guard_against_echo(self, is_wanted: bool) -> None:
        self.echo_guard = (self.echo_guard or EchoGuard()) if is_wanted else None

    # Writing.

    def begin(self, ref: fx.ReplyRef, input_tokens: int, may_call_tools: bool) -> Reply:
        reply = Reply(ref, self._call.now, {"input_tokens": input_tokens})
        while len(self._replies) >= REMEMBERED_REPLIES and not self._replies[0].is_playing(self._call.now):
            del self._replies[0]
        self._replies.append(reply)
        self.in_turn |= not ref.is_background
        self._send(fx.ReplyStarted(ref))
        if not may_call_tools:
            self._begin_message(reply)
        return reply

    def write(self, reply: Reply, output: Output) -> None:
        now, pcm = self._call.now, output.pcm if reply.ref.speaks else b""
        reply.usage |= {name: count for name, count in output.metadata.get("usage", {}).items() if count}
        reply.has_content |= output.has_content
        reply.is_truncated |= output.truncated
        if output.pcm or output.text or output.attachments:
            self._begin_message(reply)
        underrun = bool(pcm and reply.written_s and not reply.is_playing(now - UNDERRUN_S))
        words, is_timed = reply.write(output.text, len(pcm) / 2 / output.rate), self._times_words(reply)
        text, reply.progressed_at = words if is_timed else output.text, now
        if pcm or text:
            speech = fx.Speech(
                reply.ref, pcm, output.rate, text, output.metadata, underrun, output.end_of_turn
            )
            self._send(*speech.in_pieces(CONTINUOUS_DELTA_S if is_timed else LONGEST_DELTA_S, is_timed))
        # Token counts alone are left for the end of the reply.
        is_only_metadata = output.metadata.keys() - {"usage"} and not pcm and not output.text
        if output.attachments or is_only_metadata:
            self._send(fx.Attached(reply.ref, output.attachments, output.metadata))

    def send_ahead(self, reply: Reply, update: fx.ReplyUpdate) -> None:
        """A tool need not wait until the reply's own speech has been played."""
        reply.tool_count += isinstance(update, fx.ToolCallStarted)
        reply.tool_characters += len(update.text) if isinstance(update, fx.ToolArguments) else 0
        speech = (
            at
            for at, each in enumerate(self._held)
            if isinstance(each, fx.Speech) and each.reply == reply.ref
        )
        self._held.insert(next(speech, len(self._held)), update)
        self._held_bytes += fx.size_of(update)
        self.release()

    def send_after_calls(self, update: fx.McpCall) -> None:
        """News of a tool call must not overtake the call itself, which may wait behind earlier speech."""
        calls = (at for at, each in enumerate(self._held) if isinstance(each, fx.ToolCallEnded | fx.McpCall))
        self._held.insert(max(calls, default=-1) + 1, update)
        self._held_bytes += fx.size_of(update)
        self.release()

    def end(self, reply: Reply, status: fx.ReplyStatus, reason: str | None) -> None:
        if not reply.tool_count:
            self._begin_message(reply)
        reply.is_being_written = False
        if self._times_words(reply) and reply.unspoken and not reply.is_cut:
            self._send(fx.Speech(reply.ref, b"", RATE, reply.unspoken))
        self.remember(reply)
        reply.usage.setdefault(
            "output_tokens", -(-(len(reply.text) + reply.tool_characters) // CHARACTERS_PER_TOKEN)
        )
        self._send(fx.ReplyEnded(reply.ref, status, reason, reply.text, *_tokens(reply.usage)))

    def count_late(self, output: Output) -> None:
        """A server gives the counts of an interrupted reply only once it has stopped."""
        usage = {
            name: count
            for name, count in output.metadata["usage"].items()
            if isinstance(count, int) and count
        }
        if reply := next((each for each in reversed(self._replies) if each.ref.epoch == output.epoch), None):
            added = {name: count - reply.usage.get(name, 0) for name, count in usage.items()}
            reply.usage |= usage
            self._call.emit(fx.TokensCounted(*_tokens(added)))

    def restart_timeout(self, reply: Reply) -> None:
        reply.progressed_at = self._call.now

    def remember(self, reply: Reply) -> None:
        self._conversation.update(reply.ref.item_id, text=reply.text)

    # Sending.

    def release(self) -> None:
        """Hand on what the client may have now."""
        while self._held:
            update = self._held[0]
            rest: list[fx.Speech] = []
            if isinstance(update, fx.Speech) and update.pcm:
                if self._call.now < self._next_speech_at():
                    return
                if self._ahead_s:
                    update, *rest = update.in_pieces(PACED_DELTA_S)
                if reply := self.find(update.reply.id):
                    reply.queued_s += update.duration_s
            self._held_bytes += sum(map(fx.size_of, rest)) - fx.size_of(self._held[0])
            self._held[:1] = rest
            if isinstance(update, fx.Speech) and self._call.config.continuous:
                update = replace(update, at_s=self._stream(update.duration_s))
            elif isinstance(update, fx.MessageStarted):
                self._conversation.announce(update.reply.item_id)
            elif isinstance(update, fx.ToolCallStarted):
                self._conversation.announce(update.item.id)
            self._call.emit(update)

    def fill_with_silence(self) -> None:
        while (self.is_paused or not self._held) and self._call.now >= self._next_silence_at():
            silence = fx.Silence(self._stream(CONTINUOUS_DELTA_S), CONTINUOUS_DELTA_S)
            if self._surplus_s < CONTINUOUS_DELTA_S:
                self._call.emit(silence)
            else:
                self._surplus_s -= CONTINUOUS_DELTA_S

    def make_up_for_stall(self, stall_s: float) -> None:
        """What was streamed meanwhile has reached the client at once. That much silence is left out."""
        self._surplus_s += stall_s * self._call.config.continuous

    def sent(self, speech: fx.Speech) -> None:
        """The transport has taken this. Only now does its time begin to run."""
        reply, now = self.find(speech.reply.id), self._call.now
        if reply and not reply.is_cut:
            starts_at = max(now, self.ends_at, speech.at_s)
            reply.send(speech.duration_s, starts_at)
            if self.echo_guard:
                self.echo_guard.will_play(speech.pcm, speech.rate, starts_at)

    # Playing.

    def played(self, event: Played) -> Reply | None:
        """Returns the reply that was truncated, if one was."""
        named = (reply for reply in reversed(self._replies) if event.item_id in (None, reply.ref.item_id))
        reply, played_s = next(named, None), event.ms / 1000
        if reply is None:
            if event.truncate or event.item_id:
                raise CallError(
                    "item_truncate_invalid_item_id" if event.truncate else "item_not_found",
                    f"no recent reply has the item id {event.item_id!r}",
                    "item_id",
                )
            return None
        if not event.truncate:
            reply.report(played_s, self._call.now)
        elif played_s > reply.written_s + ROUNDING_S:
            message = f"the item has only {int(reply.written_s * 1000)} ms of audio, not {int(event.ms)}"
            raise CallError("invalid_value", message, "audio_end_ms")
        else:
            self._cut(reply, played_s, "client_cancelled")
        self._call.emit(fx.PlaybackNoted(reply.ref, int(event.ms), event.truncate))
        return reply if event.truncate else None

    def silence(self, reason: str) -> None:
        now, audible = self._call.now, [reply for reply in self.audible if not reply.ref.is_background]
        for reply in audible:
            self._cut(reply, reply.sent_s if self._call.config.continuous else reply.played_s(now), reason)
        if self.echo_guard:
            self.echo_guard.silence(now)
        self._call.emit(fx.Silenced(audible[-1].ref.id if audible else None, self.epoch))
        self.release()

    def drop_held_speech(self, reason: str) -> None:
        for reply in self.audible:
            if any(isinstance(each, fx.Speech) and each.reply == reply.ref for each in self._held):
                self._cut(reply, reply.sent_s + reply.queued_s, reason, "incomplete")
        self.release()

    def end_turn(self, interrupted: bool) -> None:
        if self.in_turn and all(reply.ref.is_background for reply in self.audible):
            self.in_turn = False
            self._call.emit(fx.TurnOver(interrupted, self.heard_so_far()))

    def heard_by(self, time: float) -> dict[str, str]:
        """By its item's id, the text that had been played of each reply that was not over then."""
        unfinished = (reply for reply in self._replies if reply.is_being_written or reply.is_playing(time))
        return {reply.ref.item_id: reply.heard(reply.played_s(time)) for reply in unfinished}

    def heard_so_far(self) -> tuple[Turn, ...]:
        """The conversation's text, without what has yet to be played."""
        heard = self.heard_by(self._call.now)
        turns = (item.turn for item in self._conversation.items if not item.turn.tool_call)
        return tuple(
            Turn(turn.id, turn.role, text) for turn in turns if (text := heard.get(turn.id, turn.text))
        )

    def as_heard(self, prompt: Prompt) -> Prompt:
        """A reply in its history may have been cut while it waited to be sent."""
        cut = {reply.ref.item_id: reply for reply in self._replies if reply.is_cut}
        turns = (replace(turn, text=cut[turn.id].text) if turn.id in cut else turn for turn in prompt.history)
        history = tuple(turn for turn in turns if turn.text or turn.id not in cut)
        played_ms = {
            turn.id: int(1000 * cut[turn.id].played_s(self._call.now)) for turn in history if turn.id in cut
        }
        return replace(prompt, history=history, played_ms=played_ms)

    def _cut(self, reply: Reply, played_s: float, reason: str, status: fx.ReplyStatus = "cancelled") -> None:
        """An ending that waits behind the speech has been told to nobody, so it can still be put right."""
        reply.cut(played_s)
        self.remember(reply)
        self._held = [
            replace(each, status=status, reason=reason, text=reply.text)
            if isinstance(each, fx.ReplyEnded) and each.reply == reply.ref
            else each
            for each in self._held
            if not (isinstance(each, fx.Speech) and each.reply == reply.ref)
        ]
        self._held_bytes = sum(map(fx.size_of, self._held))

    @property
    def _ahead_s(self) -> float:
        """A closing call is sent all that is left."""
        config = self._call.config
        if self._call.closing and not self._call.closing.after_playback:
            return 0
        if config.continuous or config.max_ahead_ms:
            return CONTINUOUS_AHEAD_S if config.continuous else (config.max_ahead_ms or 0) / 1000
        detection, features = config.turn_detection, self._call.capabilities.features
        ducks = (
            detection and detection.eagerness and detection.interrupts and "partial_transcripts" in features
        )
        # Without `speech_started`, a client plays all that it has of a second voice that is interrupted.
        is_paced = ducks or (not detection and self._replies and self.has_second_voice)
        return DUCKING_AHEAD_S if is_paced and not self._call.limits.transport_plays else 0

    def _next_speech_at(self) -> float:
        queued_s = sum(reply.queued_s for reply in self._replies)
        if queued_s > (self._ahead_s or MAX_QUEUED_S) or (self.is_paused and self._ahead_s):
            return math.inf
        return max(self.ends_at + queued_s, self._streamed_to) - self._ahead_s if self._ahead_s else -math.inf

    def _next_silence_at(self) -> float:
        """In the middle of a reply, silence waits until the last moment, because the rest may yet come."""
        if not self._call.config.continuous or self._call.closing:
            return math.inf
        is_speaking = self.active and self.active.ends_at >= self._streamed_to
        return self._streamed_to - (0 if is_speaking else CONTINUOUS_AHEAD_S)

    def _stream(self, duration_s: float) -> float:
        """Takes the next stretch of continuous output, and returns its start."""
        starts_at = max(self._call.now, self._streamed_to)
        self._streamed_to = starts_at + duration_s
        return starts_at

    def _times_words(self, reply: Reply) -> bool:
        return self._call.config.continuous and reply.ref.speaks

    def _send(self, *updates: fx.ReplyUpdate) -> None:
        self._held += updates
        self._held_bytes += sum(map(fx.size_of, updates))
        self.release()

    def _begin_message(self, reply: Reply) -> None:
        if not reply.has_message:
            reply.has_message, ref = True, reply.ref
            item = Turn(ref.item_id, "assistant", spoken=ref.speaks)
            previous_id = self._conversation.store(item, "model") if ref.in_conversation else None
            self._send(fx.MessageStarted(ref, previous_id))


def _tokens(usage: dict[str, int]) -> tuple[int, int, dict[str, int]]:
    kinds = {kind: usage[kind] for kind in TOKEN_KINDS if kind in usage}
    return usage.get("input_tokens", 0), usage.get("output_tokens", 0), kinds
