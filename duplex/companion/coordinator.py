"""Hands each of the companion's events to the part that it concerns, and keeps the companion's deadlines."""

from collections.abc import Callable
from dataclasses import dataclass

from duplex import events as ev
from duplex.companion.captions import Captions
from duplex.companion.delegation import Delegation
from duplex.companion.link import CompanionLink
from duplex.companion.memory import Memory
from duplex.companion.second_voice import SecondVoice
from duplex.context import Context
from duplex.contract import Answer, Done, Failure, Output, Summary, Transcript
from duplex.conversation import Conversation
from duplex.dispatch.news import News
from duplex.floor import Floor
from duplex.replies.playback import Playback
from duplex.tools import Tools


@dataclass(eq=False)
class Coordinator:
    call: Context
    conversation: Conversation
    playback: Playback
    tools: Tools
    news: News
    floor: Floor
    link: CompanionLink
    captions: Captions
    memory: Memory
    voice: SecondVoice
    delegation: Delegation
    warn_once: Callable[[str], None]

    def share_changed(self) -> None:
        if not self.captions.is_on:
            self.captions.give_up("the companion does not transcribe")
        if self.call.companion and self.link.state == "unused":
            self.link.reconnect()

    def language_changed(self) -> None:
        if self.link.state in ("opening", "up"):
            self._link_closed(has_failed=False)
            self.link.reconnect()

    def leave(self) -> None:
        """The call moves. What has got no answer yet is sent again from the next gateway."""
        self._link_closed(has_failed=False)
        self.link.leave()

    def handle(self, event: ev.CompanionEvent) -> None:
        match event:
            case ev.CompanionReady():
                self.link.open()
            case ev.CompanionLost():
                self._lost(event.cause)
            case ev.FromCompanion() if self.link.state in ("opening", "up"):
                self._on_answer(event.answer)

    def transcribed(self, transcript: Transcript) -> None:
        """By the companion, or by the model."""
        self.delegation.turn_added(bool(transcript.text), is_spoken=True)
        if transcript.text:
            self.floor.user_said_something()
            if self.call.profile.speaks_by_itself:
                self.news.text_added(transcript.item_id)

    def tick(self) -> None:
        call, link = self.call, self.link
        if link.prompt and call.now - link.progressed_at > call.limits.worker_timeout_s:
            self._prompt_failed(
                "upstream_timeout", f"the companion gave no answer in {call.limits.worker_timeout_s:g} s"
            )
        if link.hung or self.captions.hung or self.memory.hung:
            self._lost("it has stopped answering")
            link.reconnect()
        self.captions.check_deadlines()
        replies = {reply.ref.item_id for reply in self.playback.audible}
        self.memory.send_due(replies | self.captions.awaited_items | self.tools.open_items)

    def _on_answer(self, answer: Answer) -> None:
        link = self.link
        match answer:
            case Done() if link.state == "opening":
                link.opened()
            case Transcript(partial_to=None):
                self.captions.transcribed(answer)
                self.transcribed(answer)
            case Summary():
                earlier = self.conversation.summary
                self.memory.summarised(answer)
                if answer.failure:
                    self.warn_once(f"The companion could not write the summary: {answer.failure}")
                elif self.conversation.summary != earlier and self.call.profile.speaks_by_itself:
                    self.news.text_added()
            case Output():
                self.warn_once(answer.warning and f"From the companion: {answer.warning}")
                if link.prompt and answer.epoch == link.epoch and answer.unit is None:
                    reader = self.delegation if self.delegation.is_reading else self.voice
                    link.answered(is_over=answer.end_of_turn)
                    reader.on_output(answer)
            case Failure(epoch=None):
                self._lost(answer.message)
                link.reconnect()
            case Failure() if link.prompt and answer.epoch == link.epoch:
                self._prompt_failed(answer.code, answer.message)

    def _prompt_failed(self, code: str, message: str) -> None:
        if self.delegation.is_reading:
            self.delegation.give_up(message)
        self.voice.fail_reply(code, message)
        self.link.stop()

    def _lost(self, cause: str) -> None:
        self.link.lost(cause)
        self._link_closed(has_failed=True)

    def _link_closed(self, has_failed: bool) -> None:
        self.captions.link_closed(has_failed)
        self.memory.link_closed()
        reply = self.playback.active
        if self.delegation.is_reading and not has_failed:
            self.link.stop()  # It is asked again.
        elif self.link.prompt and (has_failed or (reply and reply.ref.is_second_voice and reply.has_content)):
            self._prompt_failed("companion_unavailable", "the companion was lost")
