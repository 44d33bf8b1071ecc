"""Replies of a turn-based model, which speaks only when it is prompted.

A reply goes from IDLE through THINKING to SPEAKING. The model writes one reply at a time, so a turn that
ends meanwhile waits, as does a request for a reply outside the conversation.
"""

from duplex import events as ev
from duplex.contract import Cue, Persona
from duplex.dispatch.dispatcher import Dispatcher
from duplex.input.user_input import UserInput
from duplex.replies.playback import Playback
from duplex.replies.policy import Phase, ReplyPolicy
from duplex.state import CallState

MAX_UNANSWERED_TURNS = 8
MAX_WAITING_REQUESTS = 16


class TurnBasedPolicy(ReplyPolicy):
    def __init__(self, call: CallState, user: UserInput, playback: Playback, dispatcher: Dispatcher) -> None:
        super().__init__(call, user, playback, dispatcher)
        self._waiting: list[ev.Respond] = []
        self._awaited_transcript: str | None = None
        self._note = ""  # What the model wants to speak up about. A newer note replaces it.
        # The audio of these turns is kept, because another worker would need it to answer them.
        self._unanswered: dict[str, Cue] = {}

    @property
    def owes_client(self) -> bool:
        return bool(self._waiting) or self._awaited_transcript is not None

    def must_reopen_for(self, old: Persona) -> bool:
        # Each prompt brings the persona, and reopening would cost the model its pictures.
        return not self._call.conversation.history() or self._call.config.persona.language != old.language

    def respond(self, request: ev.Respond) -> None:
        reply = self._playback.active
        collides = reply and reply.ref.in_conversation and request.in_conversation and not request.waits
        if collides or len(self._waiting) >= MAX_WAITING_REQUESTS:
            self._refuse_second_reply()
        self._user.show_camera()
        self._waiting.append(request)
        self._ask_next()

    def turn_committed(self, cue: Cue) -> None:
        self._unanswered = dict([*self._unanswered.items(), (cue.item_id, cue)][-MAX_UNANSWERED_TURNS:])
        transcribes = "transcription" in self._call.capabilities.features
        self._awaited_transcript = cue.item_id if transcribes else None

    def turn_wants_answer(self) -> None:
        if not any(request.in_conversation for request in self._waiting):
            self._waiting.insert(0, ev.Respond())
        self._ask_next()

    def model_wants_to_speak(self, note: str) -> None:
        self._note = note

    def speak_up_if_quiet(self) -> None:
        if self._note and not (self._user.speaking or self._playback.audible(self._call.now)):
            self._waiting.append(ev.Respond(note=self._note))
            self._note = ""
            self._ask_next()

    def transcribed(self, item_id: str) -> int:
        if item_id == self._awaited_transcript:
            self._awaited_transcript = None
        cue = self._unanswered.get(item_id)
        return cue.end - cue.start if cue else 0

    def unit_done(self) -> None:
        self._release_input()

    def _after_reply(self, interrupted: bool) -> None:
        if interrupted:
            self._waiting = [request for request in self._waiting if not request.in_conversation]
        self._ask_next()
        if self.phase is Phase.IDLE and not interrupted:
            awaited = self._awaited_transcript
            self._unanswered = {
                item_id: cue for item_id, cue in self._unanswered.items() if item_id == awaited
            }
            self._release_input()

    def _ask_next(self) -> None:
        if self._waiting and self.phase is Phase.IDLE:
            self._ask(self._waiting.pop(0))

    def _release_input(self) -> None:
        """Keep only what another worker would need, which includes the picture that came with a prompt."""
        needed_from = min([self._user.needed_from, *(cue.start for cue in self._unanswered.values())])
        self._dispatcher.backlog.forget(before=-1 if self.prompt else needed_from)
