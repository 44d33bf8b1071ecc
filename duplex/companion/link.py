"""The session's side of its link to the companion. Nothing that goes wrong here ends the call."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from duplex.context import Context
from duplex.contract import Cue, Open, Persona, Prompt, Stop
from duplex.effects import Notice, ToCompanion, WorkerRequest
from duplex.input.slicer import Slice


@dataclass(eq=False)
class CompanionLink:
    # A companion greets every call, but a full one does not answer it. So it is "up" only once it has.
    state: Literal["unused", "connecting", "down", "opening", "up"] = "unused"
    prompt: Prompt | None = None  # The one that it is answering. A summary is written beside it.
    progressed_at: float = 0.0  # When that prompt was made, or last got output.
    epoch: int = 0
    _opened_at: float = 0.0
    _units: int = 0
    _position: int = 0
    _failure: str = ""
    _has_warned: bool = False

    def attach(self, call: Context) -> None:
        self._call = call

    @property
    def is_up(self) -> bool:
        return self.state == "up"

    @property
    def is_unavailable(self) -> bool:
        """It has failed and is not back, so nothing should wait for it."""
        return bool(self._failure)

    @property
    def hung(self) -> bool:
        return (
            self.state == "opening" and self._call.now - self._opened_at > self._call.limits.worker_timeout_s
        )

    def reconnect(self) -> None:
        self.state = "connecting"
        self._call.emit(ToCompanion(None))

    def leave(self) -> None:
        self.state = "unused"

    def open(self) -> None:
        self.state, self._opened_at = "opening", self._call.now
        self.send(Open(Persona(language=self._call.config.persona.language)))
        self.send_unit()

    def opened(self) -> None:
        self.state, self._failure = "up", ""
        if self.prompt:
            self.send(self.prompt)

    def lost(self, cause: str) -> None:
        self.state, self._failure = "down", cause

    def warn_of_failure(self) -> None:
        if self._failure and not self._has_warned:
            self._has_warned = True
            message = f"The companion is not available ({self._failure}). It rejoins the call when it can."
            self._call.emit(Notice("companion_unavailable", message))

    def send(self, request: WorkerRequest) -> None:
        self._call.emit(ToCompanion(request))

    def send_unit(self, pcm: bytes = b"", picture: Any = None) -> None:
        start, self._position, self._units = self._position, self._position + len(pcm) // 2, self._units + 1
        self.send(Slice(self._units, start, self._position, pcm, picture))

    def send_turn(self, item_id: str, pcm: bytes) -> None:
        """It gets only the user's turns, end to end, so it never waits for the model's unit to close."""
        self.send_unit(pcm)
        self.send(Cue("committed", item_id, self._position - len(pcm) // 2, self._position, epoch=self.epoch))

    def ask(self, prompt: Prompt) -> None:
        self.stop()
        self.prompt, self.progressed_at = replace(prompt, epoch=self.epoch), self._call.now
        if self.is_up:
            self.send(self.prompt)

    def answered(self, is_over: bool) -> None:
        self.prompt, self.progressed_at = None if is_over else self.prompt, self._call.now

    def stop(self) -> None:
        if self.prompt:
            self.prompt, self.epoch = None, self.epoch + 1
            if self.is_up:
                self.send(Stop(self.epoch))
