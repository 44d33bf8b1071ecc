"""A call on its way from one gateway to another."""

from typing import Any, Self

import msgspec

from duplex.errors import CallError
from duplex_codecs.pcm import AudioFormat
from duplex_codecs.stream import AudioEncoder
from gateway.calls import images
from gateway.calls.state import CallState
from gateway.dialects.choice import Resumable
from gateway.pool.store import Ticket
from gateway.transports.websocket.journal import Journal

# Raise it when a saved call would be misread. A new field with a default does not need that.
VERSION = 2
MAX_BYTES = 64 << 20


class _Header(msgspec.Struct):
    version: int


class SavedCall(_Header):
    state: CallState
    ticket: Ticket
    dialect: Resumable
    journal: Journal

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=_encode_part)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            if (version := msgspec.msgpack.decode(data, type=_Header).version) != VERSION:
                raise ValueError(f"it has version {version}, and this release reads {VERSION}")
            return msgspec.msgpack.decode(data, type=cls, dec_hook=_decode_part)
        except (ValueError, msgspec.DecodeError) as error:
            raise CallError("invalid_value", f"cannot read the saved call: {error}") from error


def _encode_part(part: Any) -> object:
    return part.target if isinstance(part, AudioEncoder) else images.saved(part)


def _decode_part(_: type, saved: object) -> AudioEncoder:
    return AudioEncoder(msgspec.convert(saved, AudioFormat))
