from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duplex.state import CallState


class Part:
    """One owner of facts in a `CallState`. Its dataclass fields are saved, and nothing else is."""

    if TYPE_CHECKING:
        _call: CallState
