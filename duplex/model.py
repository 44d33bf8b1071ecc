"""The class that a user's model extends."""

from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from duplex.contract import Capabilities, Cue, Open, Prompt, Unit

Envelope = Mapping[str, Any]
Envelopes = Iterable[Envelope] | AsyncIterable[Envelope]


class Model:
    """Load weights in `__init__`, keep a call's state from `open` on, and yield envelopes.

    The worker makes one instance and gives each call a shallow copy of it: attributes set in `__init__`
    are shared, later ones belong to the call. Plain methods run on a thread and may block. Any may be
    `async` instead; those run on the worker's event loop and must not.
    """

    capabilities = Capabilities()

    def open(self, call: Open) -> None:
        """A call begins."""

    def listen(self, unit: Unit) -> Envelopes:
        """Take the next unit. A duplex model speaks by yielding here."""
        return ()

    def cue(self, cue: Cue) -> Envelopes:
        """The user has started, paused or finished a turn. Called in order with `listen`."""
        return ()

    def respond(self, prompt: Prompt) -> Envelopes:
        """Reply. Runs beside `listen`; an interrupt closes the generator at its next yield."""
        return ()

    def close(self) -> None:
        """The call is over."""
