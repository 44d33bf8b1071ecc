"""Replies of a duplex model, which speaks when it chooses.

It cannot be told to answer speech. A client that commits and waits gets its answer only if the model's clock
keeps running, so the model is given silent units, called fillers, until it has spoken.
"""

from enum import Enum, auto

from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Persona, Turn
from duplex.errors import Refusal
from duplex.preferences import lacks
from duplex.replies.policy import Phase, ReplyPolicy

# The most fillers that the model gets to start speaking, and to finish.
FILLERS_TO_START = 8
FILLERS_TO_FINISH = 64


class Expectation(Enum):
    NONE = auto()
    REPLY_OWED = auto()  # The client has asked, and no reply has ended since.
    REPLIED_EARLY = auto()  # The model has answered the client's last input before being asked to.


class DuplexPolicy(ReplyPolicy):
    _expectation = Expectation.NONE
    # None unless the client has committed or asked, and sent no audio since.
    _fillers_sent: int | None = None
    _has_typed_text = False  # Only a prompt brings text to the model.

    @property
    def owes_client(self) -> bool:
        return self._expectation is Expectation.REPLY_OWED

    @property
    def sends_fillers(self) -> bool:
        return self._fillers_sent is not None

    def must_reopen_for(self, old: Persona) -> bool:
        return True

    def audio_received(self) -> None:
        self._fillers_sent = None
        self._forget_early_reply()

    def item_added(self, turn: Turn) -> None:
        self._has_typed_text |= bool(turn.text) or turn.role == "tool"
        self._forget_early_reply()

    def client_committed(self) -> None:
        self._fillers_sent = 0

    def respond(self, request: ev.Respond) -> None:
        if not request.in_conversation:
            message = "a duplex model has one stream of speech, so it cannot respond outside the conversation"
            raise Refusal("unsupported_feature", message, "response.conversation")
        if self._dispatcher.has_prompt:
            self._refuse_second_reply()
        takes_prompts = not self._call.capabilities.features.isdisjoint({"text_input", "tools"})
        if request.input is not None and not takes_prompts:
            self._call.effects.append(fx.Unsupported("input", lacks(self._call.capabilities, "text_input")))
        if takes_prompts and (self._has_typed_text or request.input is not None):
            self._has_typed_text, self._expectation = False, Expectation.NONE
            self._ask(request)
        elif self._expectation is Expectation.REPLIED_EARLY:
            self._expectation = Expectation.NONE
        else:
            self._expectation, self._fillers_sent = Expectation.REPLY_OWED, self._fillers_sent or 0

    def tick(self) -> None:
        client_waits = self.sends_fillers or self.owes_client
        if not (client_waits and self._dispatcher.idle and self._user.microphone_is_off):
            return
        sent = self._fillers_sent or 0
        if sent < (FILLERS_TO_START if self.phase is Phase.IDLE else FILLERS_TO_FINISH):
            self._fillers_sent = sent + 1
            self._user.send_filler()
            return
        if self.owes_client and self.phase is Phase.IDLE:
            message = "This model decides when to speak, and did not."
            self._call.effects.append(fx.Notice("model_kept_listening", message))
            self._begin(ev.Respond(), self._call.config.persona, self._dispatcher.context_tokens)
        was_unasked = self.phase is not Phase.IDLE and not self.owes_client
        self._end("completed")
        self._expectation = Expectation.REPLIED_EARLY if was_unasked else Expectation.NONE

    def _model_finished(self) -> None:
        had_reply, was_asked = self.phase is not Phase.IDLE, self._dispatcher.prompted or self.owes_client
        super()._model_finished()
        if had_reply:
            self._expectation = Expectation.NONE if was_asked else Expectation.REPLIED_EARLY

    def _after_reply(self, interrupted: bool) -> None:
        self._fillers_sent = None
        if self.owes_client:
            self._expectation = Expectation.NONE

    def _forget_early_reply(self) -> None:
        if self._expectation is Expectation.REPLIED_EARLY:
            self._expectation = Expectation.NONE
