"""Logs as lines for people or as JSON. Each record names the call in whose task it was made."""

import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

LogFormat = Literal["text", "json"]

# The fields that name a call: its id, and its tenant if that has a name.
current_call: ContextVar[dict[str, str] | None] = ContextVar("current_call", default=None)


def start_logging(style: LogFormat = "text") -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if style == "json" else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("gateway").setLevel(logging.INFO)
    # It logs a traceback for every port scan and every connection that stalls.
    logging.getLogger("websockets").setLevel(logging.CRITICAL)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """Give more with `extra={"fields": ...}`."""
    return {**(current_call.get() or {}), **getattr(record, "fields", {})}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={msgspec.json.encode(value).decode()}" for name, value in _fields(record).items())
        return " ".join([self.formatTime(record, "%H:%M:%S"), record.levelname, record.message, *pairs])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return msgspec.json.encode(line | _fields(record) | trace).decode()
