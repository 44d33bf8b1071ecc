"""A folder of recordings, written by one thread so that no call ever waits for the disk."""

import asyncio
import fcntl
import logging
import os
import queue
import re
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import msgspec
from mcap.writer import Writer

from duplex.events import Frame
from duplex_codecs import EncodedPicture, MediaError
from duplex_codecs.pictures import Picture
from gateway.base.errors import UserError
from gateway.recording.reader import opening_details
from gateway.recording.records import HEADER, TOPICS, VERSION, InputFrame, Record

log = logging.getLogger(__name__)

FLUSH_S = 0.5
# Past half of this frames are left out; past all of it, the recording stops.
MAX_UNWRITTEN_BYTES = 256 << 20
RECORD_OVERHEAD = 200
FINISH_TIMEOUT_S = 10
EXPIRY_CHECK_S = 600
OUR_FILES = "????-??-??T??-??-??Z_call_*.mcap"


class File:
    """Unchunked, so that whatever reached the disk before a kill can be read."""

    def __init__(self, folder: Path, call_id: str) -> None:
        self.call_id = call_id
        self.path = folder / f"{datetime.now(UTC):%Y-%m-%dT%H-%M-%SZ}_{call_id}.mcap"
        self.stopped = self.lost_frames = False
        self.stream: BinaryIO | None = None
        self._epoch_ns = time.time_ns() - time.monotonic_ns()

    def add(self, record: Record, monotonic_ns: int) -> None:
        if self.stream is None:
            self._start()
        at = self._epoch_ns + monotonic_ns
        self._writer.add_message(self._channels[type(record)], at, msgspec.msgpack.encode(record), at)

    def finish(self) -> None:
        if self.stream:
            self._writer.finish()  # type: ignore[no-untyped-call]
            self.stream.close()

    def _start(self) -> None:
        self.stream = os.fdopen(
            os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 1 << 18
        )
        fcntl.flock(self.stream, fcntl.LOCK_SH)  # Tells any process that trims the folder to leave it.
        self._writer = Writer(self.stream, use_chunking=False)
        self._writer.start(library=HEADER)
        self._writer.add_metadata(HEADER, {"version": str(VERSION), "call_id": self.call_id})
        self._channels = {
            kind: self._writer.register_channel(topic, "msgpack", 0) for kind, topic in TOPICS.items()
        }


class Archive:
    def __init__(self, folder: Path, max_mb: int | None = None, max_days: float | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise UserError(f"--record {folder}: the folder is not writable")
        self._folder = folder
        self._max_bytes = max_mb and max_mb * 10**6
        self._max_age_s = max_days and max_days * 86_400
        self._rounds = 0
        self._jobs: queue.SimpleQueue[tuple[File, Record | Frame | None, int, int]] = queue.SimpleQueue()
        # Only the event loop writes the first counter and only our thread the second, so they need no lock.
        self._queued_bytes = self._written_bytes = 0
        self._trim_at_bytes = 0
        self._open: set[File] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    def open(self, call_id: str) -> File:
        return File(self._folder, call_id)

    def write(self, file: File, record: Record | Frame, size: int) -> None:
        unwritten = self._queued_bytes - self._written_bytes
        if file.stopped:
            return
        if unwritten > MAX_UNWRITTEN_BYTES:
            self._stop(file, "the disk is too slow")
        elif unwritten > MAX_UNWRITTEN_BYTES // 2 and isinstance(record, Frame):
            if not file.lost_frames:
                log.warning("recording is behind, so frames are left out of %s", file.path.name)
            file.lost_frames = True
        else:
            self._queued_bytes += size + RECORD_OVERHEAD
            self._jobs.put((file, record, size + RECORD_OVERHEAD, time.monotonic_ns()))

    def finish(self, file: File) -> None:
        self._jobs.put((file, None, 0, 0))

    async def delete(self, call_id: str, tenant: str | None) -> int:
        """Returns how many files the call had. With a `tenant`, only a call of that tenant's counts."""
        if not re.fullmatch(r"call_\w{1,64}", call_id):
            return 0
        queued_by = self._rounds + 2  # A call that has only just begun may have no file yet.
        for _ in range(FINISH_TIMEOUT_S * 10):
            if self._rounds < queued_by:
                await asyncio.sleep(0.1)
        return await asyncio.to_thread(self._delete, call_id, tenant)

    def _delete(self, call_id: str, tenant: str | None) -> int:
        """A call that is still going writes on into a file that has no name, and leaves nothing behind."""
        deleted = 0
        for path in self._folder.glob(OUR_FILES.replace("call_*", call_id)):
            with suppress(FileNotFoundError, MediaError):
                if tenant is None or opening_details(path).get("tenant") == tenant:
                    path.unlink()
                    deleted += 1
        return deleted

    def close(self) -> None:
        """Blocks until all is written."""
        self._closing.set()
        self._thread.join(FINISH_TIMEOUT_S)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(FLUSH_S)  # Waking for each record would cost more than writing it.
            for _ in range(self._jobs.qsize()):
                file, record, size, at = self._jobs.get()
                self._do(file, record, at)
                self._written_bytes += size
            for file in list(self._open):
                try:
                    assert file.stream
                    file.stream.flush()
                except OSError as error:
                    self._abandon(file, error)
            if self._max_bytes and self._written_bytes > self._trim_at_bytes:
                self._trim(self._max_bytes)
            if self._max_age_s and self._rounds % (EXPIRY_CHECK_S / FLUSH_S) == 0:
                self._expire(time.time() - self._max_age_s)
            self._rounds += 1

    def _do(self, file: File, record: Record | Frame | None, at: int) -> None:
        try:
            if record is None:
                if file in self._open:
                    file.finish()
                    self._open.remove(file)
            elif not file.stopped:
                self._open.add(file)
                with suppress(MediaError):
                    file.add(_as_record(record) if isinstance(record, Frame) else record, at)
        except Exception as error:  # This thread serves every other recording too.
            self._abandon(file, error)

    def _abandon(self, file: File, error: Exception) -> None:
        self._stop(file, getattr(error, "strerror", None) or repr(error))
        self._open.discard(file)
        with suppress(OSError):
            if file.stream:
                file.stream.close()

    def _stop(self, file: File, cause: str) -> None:
        if not file.stopped:
            fields = {"fields": {"call": file.call_id}}
            log.error("recording stopped (%s); the call goes on", cause, extra=fields)
        file.stopped = True

    def _expire(self, oldest_at: float) -> None:
        for path in self._folder.glob(OUR_FILES):
            with suppress(OSError):
                if path.stat().st_mtime < oldest_at:
                    _delete_finished(path)

    def _trim(self, max_bytes: int) -> None:
        """Delete the oldest finished recordings. If live ones alone pass the cap, they stop."""
        self._trim_at_bytes = self._written_bytes + max_bytes // 100
        sizes = {}
        for path in self._folder.glob(OUR_FILES):
            with suppress(OSError):
                sizes[path] = path.stat().st_size
        excess = sum(sizes.values()) - max_bytes
        for path in sorted(sizes):
            if excess <= 0:
                return
            with suppress(OSError):
                _delete_finished(path)
                excess -= sizes[path]
        for file in self._open if excess > 0 else ():
            self._stop(file, "live calls alone fill --record-max-mb")


def _delete_finished(path: Path) -> None:
    """Raises `OSError` while any process is still writing it."""
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def _as_record(frame: Frame) -> InputFrame:
    def stored(picture: Picture | bytes) -> bytes:
        if isinstance(picture, bytes):
            return picture
        return picture.data if isinstance(picture, EncodedPicture) else picture.jpeg(picture.size)

    return InputFrame(frame.at or 0, stored(frame.picture), frame.composite and stored(frame.composite))
