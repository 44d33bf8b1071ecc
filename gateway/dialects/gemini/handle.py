"""The resumption handle.

Clients return with it and never send the history again, even when the call is gone after a drain or a time
limit. So it also holds the last turns, with which a new call then begins.
"""

import base64
from typing import Annotated, Literal

import msgspec

from duplex.contract import Turn

MAX_TURNS = 20
MAX_CHARACTERS = 4000


class Said(msgspec.Struct, array_like=True):
    role: Literal["user", "assistant"]
    text: Annotated[str, msgspec.Meta(max_length=MAX_CHARACTERS)]


class Handle(msgspec.Struct, array_like=True):
    call_id: str = ""
    token: str = ""
    said: Annotated[list[Said], msgspec.Meta(max_length=MAX_TURNS)] = []

    def encode(self) -> str:
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode()

    @classmethod
    def decode(cls, text: str) -> "Handle":
        """Another server's handle names no call."""
        try:
            return msgspec.msgpack.decode(base64.urlsafe_b64decode(text), type=cls)
        except ValueError:
            return cls()


def recent(turns: list[Turn]) -> list[Said]:
    said: list[Said] = []
    room = MAX_CHARACTERS
    for turn in reversed(turns[-MAX_TURNS:]):
        if turn.text and room > 0:
            said.insert(0, Said("user" if turn.role == "user" else "assistant", turn.text[-room:]))
            room -= len(turn.text)
    return said
