"""The resumption handle.

Clients return with it and never send the history again, even when the call is gone after a drain or a time
limit. So it also holds the last turns and the open tool calls, with which a new call then begins.
"""

import base64
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from duplex.contract import ToolCall, Turn
from duplex.history import clipped, fitting
from duplex.tools import MAX_OPEN

MAX_TURNS = 20
MAX_CHARACTERS = 4000


class Said(msgspec.Struct, array_like=True):
    role: Literal["user", "assistant", "system"]
    text: Annotated[str, msgspec.Meta(max_length=MAX_CHARACTERS)]


class Running(msgspec.Struct, array_like=True):
    id: str
    name: str
    arguments: str

    @classmethod
    def of(cls, call: ToolCall) -> "Running":
        """Long arguments are left out. The model needs only the result to go on."""
        return cls(call.id, call.name, call.arguments if len(call.arguments) <= MAX_CHARACTERS else "{}")


class Handle(msgspec.Struct, array_like=True):
    call_id: str = ""
    token: str = ""
    said: Annotated[list[Said], msgspec.Meta(max_length=MAX_TURNS)] = []
    # Tool calls that came before this handle. The client has those, so a resume does not send them again.
    calls: Annotated[list[str], msgspec.Meta(max_length=MAX_OPEN)] = []
    running: Annotated[list[Running], msgspec.Meta(max_length=MAX_OPEN)] = []

    def encode(self) -> str:
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode()

    @classmethod
    def decode(cls, text: str) -> "Handle":
        """Another server's handle names no call."""
        try:
            return msgspec.msgpack.decode(base64.urlsafe_b64decode(text), type=cls)
        except ValueError:
            return cls()


def recent(turns: Sequence[Turn]) -> list[Said]:
    kept = clipped(fitting(turns, MAX_TURNS, lambda _: 1)[-MAX_TURNS:], MAX_CHARACTERS)
    return [Said(turn.role, turn.text) for turn in kept if turn.role != "tool"]
