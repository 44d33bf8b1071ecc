"""How far a model has loaded. It goes to the log, and from a child worker also to its gateway's page."""

import logging
from pathlib import Path

log = logging.getLogger(__name__)

_step = ""


def step(text: str) -> None:
    global _step
    _step = text
    log.info("%s", text)


def detail(text: str) -> None:
    """News of the step that is under way."""
    log.info("%s", f"{_step}: {text}" if _step else text)


def keep_beside(socket: Path) -> None:
    """A child opens its socket only once it has loaded, so until then it leaves its news in a file."""
    log.addHandler(_Latest(socket.with_suffix(".progress")))


def read_beside(socket: Path) -> str:
    try:
        return socket.with_suffix(".progress").read_text()
    except OSError:
        return ""


class _Latest(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        draft = self._path.with_suffix(".draft")
        draft.write_text(record.getMessage())
        draft.replace(self._path)  # A reader never sees half of it.
