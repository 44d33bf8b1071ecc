"""Lets whoever runs a long job on a thread stop it between its steps."""

from collections.abc import Callable
from contextvars import ContextVar

from duplex_codecs.errors import MediaError

may_go_on: ContextVar[Callable[[], bool]] = ContextVar("may_go_on", default=lambda: True)


def checkpoint() -> None:
    if not may_go_on.get()():
        raise MediaError("it takes too long to decode")
