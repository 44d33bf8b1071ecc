"""With `create_response: false`, a duplex model's answer to a turn waits until the client asks for it."""

from dataclasses import dataclass, field

from duplex.contract import Output

# A client that has not asked this long after the transcript is not going to.
ASKS_WITHIN_S = 5
MAX_OUTPUTS = 2000


@dataclass(eq=False)
class HeldReply:
    is_holding: bool = False
    _outputs: list[Output] = field(default_factory=list)
    _waiting_since: float = 0.0

    def begin(self) -> None:
        self.is_holding = True

    def add(self, output: Output) -> None:
        if output.has_content or self._outputs:
            self._outputs.append(output)

    def drop(self) -> None:
        self._outputs = []

    def drop_finished(self) -> None:
        """What the model began and finished while the user spoke was no answer."""
        ends = [place for place, output in enumerate(self._outputs) if output.end_of_turn]
        del self._outputs[: max(ends, default=-1) + 1]

    def is_overdue(self, now: float, is_turn_open: bool) -> bool:
        self._waiting_since = now if is_turn_open or not self.is_holding else self._waiting_since
        return now > self._waiting_since + ASKS_WITHIN_S or len(self._outputs) > MAX_OUTPUTS

    def take(self) -> list[Output]:
        outputs, self._outputs, self.is_holding = self._outputs, [], False
        return outputs
