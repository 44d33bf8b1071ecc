"""The model's side of a call: its replies, and how much of each has been played."""

import math
from collections import deque

from duplex.contract import CHARACTERS_PER_TOKEN, Output, Turn
from duplex.conversation import Conversation
from duplex.effects import (
    Attached,
    Effect,
    MessageStarted,
    PlaybackNoted,
    PlayedOut,
    ReplyEnded,
    ReplyRef,
    ReplyStarted,
    ReplyStatus,
    Silenced,
    Speech,
)
from duplex.errors import Refusal
from duplex.events import Played, Respond
from duplex.input.echo_guard import EchoGuard
from duplex.replies.reply import Reply
from duplex.replies.tool_calls import ToolCalls

REMEMBERED_REPLIES = 32
# Clients buffer about this much speech, so a shorter gap between deltas is not heard.
UNDERRUN_S = 0.2
# A client's idea of a reply's length differs from ours by its rounding.
ROUNDING_S = 0.005
# Many WebSocket clients refuse a message of over 1 MiB.
LONGEST_DELTA_S = 2


class Playback:
    """Owns the call's epoch. Each interrupt raises it, and output of an older epoch is dropped."""

    def __init__(self, conversation: Conversation, out: list[Effect]) -> None:
        self.epoch = 0
        self.active: Reply | None = None
        self.echo_guard: EchoGuard | None = None
        self._conversation = conversation
        self._out = out
        self._is_playing = False
        self._replies: deque[Reply] = deque(maxlen=REMEMBERED_REPLIES)

    def next_epoch(self) -> int:
        self.epoch += 1
        return self.epoch

    @property
    def ends_at(self) -> float:
        """When all that has been sent will have been played."""
        return max((reply.ends_at for reply in self._replies), default=-math.inf)

    def audible(self, now: float) -> list[Reply]:
        """The replies that are being written or played. Writing ends long before playing does."""
        return [reply for reply in self._replies if reply is self.active or reply.ends_at > now]

    def is_being_heard(self, now: float) -> bool:
        """Whether the user has heard the start of a reply, and more of it is to come."""
        return any(reply.played_s(now) > 0 for reply in self.audible(now))

    def begin(self, request: Respond, now: float, input_tokens: int, may_call_tools: bool) -> Reply:
        reply_id, speaks = self._conversation.new_id("resp"), bool(request.speaks)
        ref = ReplyRef(reply_id, self.epoch, speaks, request.metadata, request.in_conversation)
        self.active = reply = Reply(ref, ToolCalls(ref, self._conversation, self._out), now)
        reply.usage["input_tokens"] = input_tokens
        self._replies.append(reply)
        self._is_playing = True
        self._out.append(ReplyStarted(ref))
        if not may_call_tools:
            self._begin_message(reply)
        return reply

    def say(self, reply: Reply, output: Output, now: float) -> None:
        reply.usage |= {name: count for name, count in output.metadata.get("usage", {}).items() if count}
        if output.pcm or output.text or output.attachments:
            self._begin_message(reply)
        pcm = output.pcm if reply.ref.speaks else b""
        starts_at = max(now, self.ends_at)
        underrun = bool(pcm and reply.sent_s and now > reply.ends_at + UNDERRUN_S)
        reply.add(output.text, len(pcm) / 2 / output.rate, starts_at)
        reply.progressed_at = now
        if pcm and self.echo_guard:
            self.echo_guard.will_play(pcm, output.rate, starts_at)
        if pcm or output.text:
            speech = Speech(
                reply.ref, pcm, output.rate, output.text, output.metadata, underrun, output.end_of_turn
            )
            self._out.extend(speech.in_pieces(LONGEST_DELTA_S))
        # Token counts alone are left for the end of the reply.
        is_only_metadata = output.metadata.keys() - {"usage"} and not pcm and not output.text
        if output.attachments or is_only_metadata:
            self._out.append(Attached(reply.ref, output.attachments, output.metadata))
        for piece in output.tool_calls:
            reply.tool_calls.add(piece)

    def end(self, status: ReplyStatus = "completed", reason: str | None = None) -> None:
        if reply := self.active:
            self.active = None
            reply.tool_calls.end(complete=status == "completed")
            if not reply.tool_calls.count:
                self._begin_message(reply)
            self._remember(reply)
            written = -(-(len(reply.text) + reply.tool_calls.characters) // CHARACTERS_PER_TOKEN)
            tokens = reply.usage["input_tokens"], reply.usage.get("output_tokens", written)
            self._out.append(ReplyEnded(reply.ref, status, reason, reply.text, *tokens))

    def check_played_out(self, now: float) -> None:
        if self._is_playing and not self.active and now >= self.ends_at:
            self._is_playing = False
            self._out.append(PlayedOut())

    def interrupt(self, reason: str, now: float) -> None:
        self.next_epoch()
        if self.active:
            self.active.break_off()
        self.silence(now)
        self.end("cancelled", reason)

    def silence(self, now: float) -> None:
        audible = [reply for reply in self.audible(now) if not reply.ref.is_background]
        for reply in audible:
            if not reply.is_cut:
                reply.cut(reply.played_s(now))
            self._remember(reply)
        if self.echo_guard:
            self.echo_guard.silence(now)
        self._is_playing = False
        self._out.append(Silenced(audible[-1].ref.id if audible else None, self.epoch))

    def played(self, event: Played, now: float) -> Reply | None:
        """Returns the reply that was truncated, if one was."""
        named = (reply for reply in reversed(self._replies) if event.item_id in (None, reply.ref.item_id))
        reply, played_s = next(named, None), event.ms / 1000
        if reply is None:
            if event.truncate or event.item_id:
                raise Refusal(
                    "item_truncate_invalid_item_id" if event.truncate else "item_not_found",
                    f"no recent reply has the item id {event.item_id!r}",
                    "item_id",
                )
            return None
        if not event.truncate:
            reply.report(played_s, now)
        elif played_s > reply.sent_s + ROUNDING_S:
            message = f"the item has only {int(reply.sent_s * 1000)} ms of audio, not {int(event.ms)}"
            raise Refusal("invalid_value", message, "audio_end_ms")
        else:
            reply.cut(played_s)
            self._remember(reply)
        self._out.append(PlaybackNoted(reply.ref, int(event.ms), event.truncate))
        return reply if event.truncate else None

    def save_partial_text(self) -> None:
        """Bring the conversation up to date with a reply that is still being written."""
        if self.active:
            self._remember(self.active)

    def _begin_message(self, reply: Reply) -> None:
        if not reply.has_message:
            reply.has_message, ref = True, reply.ref
            item = Turn(ref.item_id, "assistant", spoken=ref.speaks)
            self._out.append(
                MessageStarted(ref, self._conversation.add(item) if ref.in_conversation else None)
            )

    def _remember(self, reply: Reply) -> None:
        self._conversation.update(reply.ref.item_id, text=reply.text)
