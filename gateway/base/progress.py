"""How far a model has loaded. It goes to the log, and from a child worker also to its gateway's page."""

import logging
from pathlib import Path

log = logging.getLogger(__name__)

_step = ""
_file: Path | None = None


def step(text: str) -> None:
    global _step
    _step = text
    _tell(text)


def detail(text: str) -> None:
    """More detail on the step that is under way."""
    _tell(f"{_step}: {text}" if _step else text)


def set_progress_file(socket: Path) -> None:
    """A child opens its socket only once it has loaded, so until then it writes its progress to a file."""
    global _file
    _file = socket.with_suffix(".progress")


def read_progress_file(socket: Path) -> str:
    try:
        return socket.with_suffix(".progress").read_text()
    except OSError:
        return ""


def _tell(text: str) -> None:
    log.info("%s", text)
    if _file:
        draft = _file.with_suffix(".draft")
        draft.write_text(text)
        draft.replace(_file)  # A reader never sees half of it.
