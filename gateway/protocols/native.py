"""The native link: one WebSocket per call, MessagePack. The worker speaks first, with `Hello`."""

from typing import TypeVar

import msgspec

from duplex.contract import Answer, Capabilities, Message, Request

T = TypeVar("T")

VERSION = 1
MAX_MESSAGE_BYTES = 64 << 20


class Hello(msgspec.Struct):
    version: int
    capabilities: Capabilities


class Finish(Message, frozen=True):
    """The call is over. The worker closes the socket once its slot is free."""


class _Version(msgspec.Struct):
    version: int


encode = msgspec.msgpack.Encoder().encode
_hello = msgspec.msgpack.Decoder(Hello)
_requests: msgspec.msgpack.Decoder[Request | Finish] = msgspec.msgpack.Decoder(Request | Finish)
_answers: msgspec.msgpack.Decoder[Answer] = msgspec.msgpack.Decoder(Answer)


class WireError(Exception):
    pass


def decode_hello(message: bytes | str) -> Hello:
    version = _decode(msgspec.msgpack.Decoder(_Version), message).version
    if version != VERSION:
        raise WireError(f"it speaks version {version} of the link and this gateway speaks {VERSION}")
    return _decode(_hello, message)


def decode_request(message: bytes | str) -> Request | Finish:
    request: Request | Finish = _decode(_requests, message)
    return request


def decode_answer(message: bytes | str) -> Answer:
    return _decode(_answers, message)


def _decode(decoder: msgspec.msgpack.Decoder[T], message: bytes | str) -> T:
    if isinstance(message, str):
        raise WireError("it sent text, so it does not speak the native link")
    try:
        return decoder.decode(message)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise WireError(f"malformed message: {error}") from error
