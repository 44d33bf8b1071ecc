"""One call's work on images and audio files, off the event loop and shared fairly with other calls.

Camera frames go to the ordinary threads. Anything that could take long goes to a single thread of low
priority, so that it delays no frame, and only one such job holds memory at a time.
"""

import asyncio
import contextvars
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from duplex import events as ev
from duplex.config import UnitReports
from duplex.contract import Capabilities, Turn, Unit
from duplex.effects import UnitReport
from duplex.errors import CallError
from duplex.input.slicer import Slice
from duplex_codecs import EncodedPicture, MediaError, fit
from duplex_codecs.work import may_go_on
from gateway.calls.images import render, thumbnail
from gateway.protocols.inline import AudioFile, decode_chunks, decode_reference

T = TypeVar("T")

MAX_JOB_CPU_S = 5
# The header of a JPEG up to this size is read on the spot, which takes less time than waking a thread.
QUICK_JPEG_BYTES = 512 << 10
# A much nicer thread starves on a busy machine, and stalls every call if it holds the GIL then.
HEAVY_NICENESS = 5


def _yield_to_other_threads() -> None:
    if sys.platform == "linux":  # Elsewhere a priority belongs to the whole process.
        os.nice(HEAVY_NICENESS)


_heavy_thread = ThreadPoolExecutor(1, "heavy-media", _yield_to_other_threads)


class MediaWork:
    def __init__(self, first_budget: int | None) -> None:
        self.wanted_reports: Callable[[], set[UnitReports | None]] = set
        self.files_in_hand = 0
        self._one_heavy_job = asyncio.Lock()
        # Until the session says otherwise, for the images of a caller who is queued.
        self.reset(Capabilities().image_budget if first_budget is None else first_budget)

    def reset(self, image_budget: int) -> None:
        self._budget = image_budget
        # Only units in flight are kept, and the session bounds those.
        self._rendered: dict[int, dict[str, Any]] = {}

    async def run(self, job: Callable[[], T], is_heavy: bool) -> T:
        """The job stops at its next checkpoint if this is cancelled, or once it has had its time."""
        is_wanted = True

        def bounded() -> T:
            deadline = time.thread_time() + MAX_JOB_CPU_S
            may_go_on.set(lambda: is_wanted and time.thread_time() < deadline)
            return job()

        start = partial(asyncio.get_running_loop().run_in_executor, _heavy_thread if is_heavy else None)
        try:
            if not is_heavy:
                return await start(contextvars.Context().run, bounded)
            async with self._one_heavy_job:
                return await start(contextvars.Context().run, bounded)
        finally:
            is_wanted = False

    async def render(self, chosen: Slice) -> tuple[Unit, list[MediaError]]:
        if not chosen.frame_count:
            return render(chosen, 0)
        started = time.monotonic()
        is_heavy = any(
            getattr(each, "is_heavy", False) for each in (chosen.base, chosen.composite, *chosen.cells)
        )
        unit, errors, shown = await self.run(partial(self._render, chosen, self.wanted_reports()), is_heavy)
        self._rendered[unit.index] = {"tile_s": time.monotonic() - started, "images": shown}
        return unit, errors

    def add_to(self, report: UnitReport) -> UnitReport:
        return replace(report, **self._rendered.pop(report.unit, {}))

    def _render(self, chosen: Slice, kinds: set[UnitReports | None]) -> tuple[Unit, list[MediaError], object]:
        unit, errors = render(chosen, self._budget)
        images = {name: image for name in ("base", "composite") if (image := getattr(unit, name))}
        shown = {"pictures": images} if "pictures" in kinds else {}
        if "thumbnails" in kinds:
            shown["thumbnails"] = {name: thumbnail(image) for name, image in images.items()}
        return unit, errors, shown

    async def prepared(self, event: ev.ClientEvent) -> ev.ClientEvent:
        """The event with the files in it read. Raises `CallError` if one cannot be."""
        self.files_in_hand += 1
        try:
            match event:
                case ev.Frame():
                    composite = event.composite and await self._opened(event.composite)
                    return replace(event, picture=await self._opened(event.picture), composite=composite)
                case ev.AudioItem():
                    is_heavy = sum(len(audio.data) for audio in event.pcm) > 1 << 20
                    return replace(event, pcm=await self.run(partial(decode_chunks, event.pcm), is_heavy))
                case ev.AddItem() if event.turn.images:
                    return replace(event, turn=await self._fitted(event.turn))
                case ev.Respond(input=tuple(given)):
                    turns = [each if isinstance(each, str) else await self._fitted(each) for each in given]
                    return replace(event, input=tuple(turns))
                case ev.Configure(persona={"reference_audio": AudioFile() as file}):
                    voice = await self.run(partial(decode_reference, file), is_heavy=True)
                    return replace(event, persona=event.persona | {"reference_audio": voice})
        except MediaError as error:
            param = "image" if isinstance(event, ev.Frame) else "item.content"
            raise CallError("invalid_image", str(error), param) from error
        finally:
            self.files_in_hand -= 1
        return event

    async def _opened(self, data: Any) -> EncodedPicture:
        is_small = len(data) <= QUICK_JPEG_BYTES
        if is_small and data.startswith(b"\xff\xd8"):
            return EncodedPicture(data)
        return await self.run(partial(EncodedPicture, data), is_heavy=not is_small)

    async def _fitted(self, turn: Turn) -> Turn:
        images = []
        for data in turn.images:
            picture = await self._opened(data)
            images.append(await self.run(partial(fit, picture, self._budget), picture.is_heavy))
        return replace(turn, images=tuple(images))
