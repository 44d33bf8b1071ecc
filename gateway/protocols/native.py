"""The native link: one WebSocket per call, MessagePack. The worker speaks first, with its capabilities.

Either end may be a later release, so unknown features, fields and messages are ignored.
"""

from typing import Any, TypeVar, get_args

import msgspec

from duplex.contract import Answer, Capabilities, Feature, Message, Request

T = TypeVar("T")

VERSION = 1
MAX_MESSAGE_BYTES = 64 << 20


class Finish(Message, frozen=True):
    """The call is over. The worker closes the socket once its slot is free."""


class _Hello(msgspec.Struct):
    version: int
    capabilities: dict[str, Any] = {}


class _Features(msgspec.Struct):
    features: list[str] = []


class _Kind(msgspec.Struct):
    type: str


encode = msgspec.msgpack.Encoder().encode
_requests: msgspec.msgpack.Decoder[Request | Finish] = msgspec.msgpack.Decoder(Request | Finish)
_answers: msgspec.msgpack.Decoder[Answer] = msgspec.msgpack.Decoder(Answer)
_KINDS = {kind.__name__ for kind in get_args(Request | Answer | Finish)}


class WireError(Exception):
    pass


def encode_hello(capabilities: Capabilities) -> bytes:
    return encode(_Hello(VERSION, msgspec.to_builtins(capabilities)))


def decode_hello(message: bytes | str) -> Capabilities:
    hello = _decode(msgspec.msgpack.Decoder(_Hello), message)
    if hello.version != VERSION:
        raise WireError(f"it speaks version {hello.version} of the link and this gateway speaks {VERSION}")
    try:
        declared = msgspec.convert(hello.capabilities, _Features).features
        known = [feature for feature in declared if feature in get_args(Feature)]
        return msgspec.convert(hello.capabilities | {"features": known}, Capabilities)
    except msgspec.ValidationError as error:
        raise WireError(f"malformed message: {error}") from error


def decode_request(message: bytes | str) -> Request | Finish | None:
    request: Request | Finish | None = _decode_if_known(_requests, message)
    return request


def decode_answer(message: bytes | str) -> Answer | None:
    return _decode_if_known(_answers, message)


def _decode_if_known(decoder: msgspec.msgpack.Decoder[T], message: bytes | str) -> T | None:
    try:
        return _decode(decoder, message)
    except WireError:
        if _decode(msgspec.msgpack.Decoder(_Kind), message).type in _KINDS:
            raise
        return None


def _decode(decoder: msgspec.msgpack.Decoder[T], message: bytes | str) -> T:
    if isinstance(message, str):
        raise WireError("it sent text, so it does not speak the native link")
    try:
        return decoder.decode(message)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise WireError(f"malformed message: {error}") from error
