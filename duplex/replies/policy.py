"""A reply's life, as far as it is the same for every kind of model."""

from abc import ABC, abstractmethod
from enum import Enum, auto

from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.contract import CHARACTERS_PER_TOKEN, Cue, Output, Persona, Prompt, Turn
from duplex.dispatch.dispatcher import Dispatcher
from duplex.errors import Refusal
from duplex.input.user_input import UserInput
from duplex.preferences import changed_persona
from duplex.replies.playback import Playback
from duplex.replies.reply import Reply
from duplex.state import CallState


class Phase(Enum):
    IDLE = auto()
    THINKING = auto()  # Prompted, with nothing said yet. If the worker is lost, the prompt is sent again.
    SPEAKING = auto()


class ReplyPolicy(ABC):
    """Decides when a reply starts and ends. The session tells it what happens."""

    def __init__(self, call: CallState, user: UserInput, playback: Playback, dispatcher: Dispatcher) -> None:
        # Kept until the reply's first output, to be sent again if the worker is lost.
        self.prompt: Prompt | None = None
        self._call = call
        self._user = user
        self._playback = playback
        self._dispatcher = dispatcher

    @property
    def phase(self) -> Phase:
        if not self._playback.active:
            return Phase.IDLE
        return Phase.THINKING if self.prompt else Phase.SPEAKING

    @property
    @abstractmethod
    def owes_client(self) -> bool:
        """Whether a reply or a transcript is still due, so that a closing call must wait."""

    @property
    def sends_fillers(self) -> bool:
        return False

    @abstractmethod
    def respond(self, request: ev.Respond) -> None:
        """The client has asked for a reply."""

    @abstractmethod
    def must_reopen_for(self, old: Persona) -> bool:
        """Whether the model needs a new session now that the persona has changed."""

    @abstractmethod
    def _after_reply(self, interrupted: bool) -> None: ...

    # Each policy reacts to only some of these.

    def audio_received(self) -> None: ...

    def item_added(self, turn: Turn) -> None: ...

    def client_committed(self) -> None: ...

    def turn_committed(self, cue: Cue) -> None: ...

    def turn_wants_answer(self) -> None: ...

    def model_wants_to_speak(self, note: str) -> None: ...

    def speak_up_if_quiet(self) -> None: ...

    def unit_done(self) -> None: ...

    def tick(self) -> None: ...

    def transcribed(self, item_id: str) -> int:
        """Returns the turn's length in samples, or 0 if that is not known."""
        return 0

    def output(self, output: Output) -> None:
        reply, call = self._playback.active, self._call
        if output.unit is not None and self._dispatcher.has_prompt:
            output = replace(output, end_of_turn=False)  # What `listen` yields cannot end a prompted reply.
        if output.has_content:
            self._dispatcher.spoke(output.unit)
            reply = reply or self._begin(ev.Respond(), call.config.persona, self._dispatcher.context_tokens)
            self.prompt = None
        if reply:
            self._playback.say(reply, output, call.now)
        if output.end_of_turn:
            self._model_finished()

    def interrupt(self, reason: str) -> None:
        """Where an interrupt takes effect: the epoch rises, playback is cut, and the worker is stopped."""
        if self._playback.active and self._playback.active.ref.is_background:
            self._playback.silence(self._call.now)
        else:
            self._playback.interrupt(reason, self._call.now)
            self._dispatcher.stop(self._playback.epoch)
            self.prompt = None
        self._after_reply(interrupted=True)

    def abandon(self, status: fx.ReplyStatus, reason: str) -> None:
        """Stop the model's work on the reply. What has been sent of it plays on."""
        self._dispatcher.stop(self._playback.next_epoch())
        self._end(status, reason)

    def worker_lost(self, had_the_prompt: bool) -> None:
        if self.phase is Phase.SPEAKING:
            self._end("incomplete", "worker_lost")
        elif self.prompt and had_the_prompt:
            self._dispatcher.add(self.prompt, self._call.now)

    def model_reopened(self) -> None:
        if self._playback.active and self.phase is Phase.THINKING:
            self._playback.active.progressed_at = self._call.now
        else:
            self._playback.end("incomplete", "model_reopened")  # The model has forgotten what it was saying.

    def _refuse_second_reply(self) -> None:
        if reply := self._playback.active:
            message = f"Conversation already has an active response in progress: {reply.ref.id}"
            raise Refusal("conversation_already_has_active_response", message)

    def _ask(self, request: ev.Respond) -> None:
        call = self._call
        persona, unsupported = changed_persona(call.config.persona, request.persona, call.capabilities)
        call.effects.extend(unsupported)
        history = call.history(self._input_of(request))
        self.prompt = Prompt(history, persona, self._speaks(request), note=request.note)
        self._dispatcher.add(self.prompt, call.now)
        if not self._playback.active:
            characters = len(persona.instructions or "") + sum(len(turn.text) for turn in history)
            self._begin(request, persona, -(-characters // CHARACTERS_PER_TOKEN))

    def _input_of(self, request: ev.Respond) -> tuple[Turn, ...] | None:
        """An item that was deleted while the request waited is left out."""
        if request.input is None:
            return None
        found = (
            self._call.conversation.get(each) if isinstance(each, str) else each for each in request.input
        )
        return tuple(filter(None, found))

    def _speaks(self, request: ev.Respond) -> bool:
        return self._call.config.speaks if request.speaks is None else request.speaks

    def _begin(self, request: ev.Respond, persona: Persona, input_tokens: int) -> Reply:
        request = replace(request, speaks=self._speaks(request))
        return self._playback.begin(request, self._call.now, input_tokens, may_call_tools=bool(persona.tools))

    def _model_finished(self) -> None:
        self._dispatcher.replied()
        if self._playback.active:
            self._end("completed")

    def _end(self, status: fx.ReplyStatus, reason: str | None = None) -> None:
        self._playback.end(status, reason)
        self.prompt = None
        self._after_reply(interrupted=False)
