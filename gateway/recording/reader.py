"""Reads a recording, also one whose writer was killed."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from mcap.exceptions import EndOfFile, McapError
from mcap.records import Channel, Message, Metadata
from mcap.stream_reader import StreamReader

from duplex_codecs import MediaError
from gateway.recording.records import HEADER, TOPICS, VERSION, Event, Record

MAX_RECORD_BYTES = 256 << 20
_KINDS = {topic: kind for kind, topic in TOPICS.items()}


def is_recording(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"\x89MCAP"


def opening_details(path: Path) -> dict[str, Any]:
    """The fields of the `opened` event, which name the model and the tenant."""
    events = (record for _, record in read_recording(path) if isinstance(record, Event))
    return next((event.fields for event in events if event.kind == "opened"), {})


def read_recording(path: Path) -> Iterator[tuple[float, Record]]:
    """Each record, with the seconds since the first."""
    if not is_recording(path):
        raise MediaError(f"{path} is not a recording made with --record")
    kinds: dict[int, type[Record]] = {}
    version = first_ns = None
    with path.open("rb") as file:
        try:
            for entry in StreamReader(file, record_size_limit=MAX_RECORD_BYTES).records:
                if isinstance(entry, Metadata) and entry.name == HEADER:
                    version = entry.metadata.get("version")
                    if version != str(VERSION):
                        raise MediaError(f"{path} has format version {version}; upgrade duplex-gateway")
                elif isinstance(entry, Channel) and entry.topic in _KINDS:
                    kinds[entry.id] = _KINDS[entry.topic]
                elif isinstance(entry, Message) and version and entry.channel_id in kinds:
                    first_ns = first_ns or entry.log_time
                    record = msgspec.msgpack.decode(entry.data, type=kinds[entry.channel_id])
                    yield (entry.log_time - first_ns) / 1e9, record
        except (McapError, struct.error, msgspec.DecodeError, UnicodeError) as error:
            # A killed writer leaves its last record incomplete. Everything before it is still good.
            if not isinstance(error, EndOfFile) and file.read(1):
                raise MediaError(f"{path} is damaged at byte {file.tell()}") from error
    if first_ns is None:
        raise MediaError(f"{path} holds no call recorded by duplex-gateway")
