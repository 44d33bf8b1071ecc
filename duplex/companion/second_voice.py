"""Replies that are not the model's: the companion's speech, and a backend's own audio.

They share the model's floor and playback. While one is heard, whatever a duplex model says is dropped.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from duplex import effects as fx
from duplex.companion.link import CompanionLink
from duplex.context import Context
from duplex.contract import Output, Task
from duplex.errors import CallError
from duplex.floor import Reason
from duplex.replies.lifecycle import Replies
from duplex.replies.playback import Playback


@dataclass(eq=False)
class SecondVoice:
    call: Context
    playback: Playback
    link: CompanionLink
    replies: Replies

    def start(self, reason: Reason) -> None:
        request = reason.request
        if self.playback.active:  # The model has had its time to finish.
            self.replies.overrule_model()
        task: Task = "say" if request.say else "reply" if reason.results is None else "report_results"
        reply, prompt = self.replies.begin(request, task, is_second_voice=True)
        assert reply
        if request.audio or (request.say and not prompt.speaks):
            self.replies.write(reply, Output(0, request.audio, request.rate, request.say, end_of_turn=True))
        elif self.link.is_unavailable:
            self.fail_reply("companion_unavailable", "the companion is not available, so it cannot speak")
        else:
            self.link.ask(replace(prompt, note=" ".join(reason.results)) if reason.results else prompt)

    def on_output(self, output: Output) -> None:
        if (reply := self.playback.active) and reply.ref.is_second_voice:
            try:
                self.replies.write(reply, output)
            except CallError as refusal:
                self.fail_reply(refusal.code, refusal.message)

    def fail_reply(self, code: str, message: str) -> None:
        """A warning and not an error, which some clients take for the end of the call."""
        if (reply := self.playback.active) and reply.ref.is_second_voice:
            self.call.emit(fx.Notice("companion_failed", f"The reply has failed: {message}."))
            self.replies.end("failed", code)
