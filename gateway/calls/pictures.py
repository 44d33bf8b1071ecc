"""Decodes, scales and tiles the frames that the slicer has chosen."""

import asyncio
import time
from typing import Any

from msgspec.structs import replace

from duplex import events as ev
from duplex.contract import Capabilities, Turn, Unit
from duplex.effects import UnitReport
from duplex.input.slicer import Slice
from duplex_codecs import EncodedPicture, MediaError, composite, fit
from duplex_codecs.pictures import Picture


def render(chosen: Slice, budget: int) -> tuple[Unit, list[MediaError]]:
    """The unit, and an error for each frame that was left out because it is damaged."""
    errors: list[MediaError] = []

    def fitted(picture: Any, most: int) -> bytes | None:
        try:
            return fit(EncodedPicture(picture) if isinstance(picture, bytes) else picture, most)
        except MediaError as error:
            errors.append(error)
            return None

    frames = [] if chosen.base is None else [chosen.base, *chosen.cells]
    base = tiled = None
    while frames and base is None:
        base = fitted(frames.pop(0), budget)
    if chosen.composite is not None:
        tiled = fitted(chosen.composite, 2 * budget)
    elif frames:
        cells: list[Picture] = [EncodedPicture(cell) if isinstance(cell, bytes) else cell for cell in frames]
        try:
            tiled = composite(cells, budget)
        except MediaError:
            intact = [cell for cell in cells if fitted(cell, 64)]
            tiled = composite(intact, budget) if intact else None
    unit = Unit(
        chosen.index, chosen.start, chosen.pcm, base, tiled, chosen.epoch, chosen.force_listen, chosen.filler
    )
    return unit, errors


class PictureWork:
    """One call's picture work, off the event loop."""

    def __init__(self, image_budget: int | None) -> None:
        self._operators_budget = image_budget
        self.reset_for(Capabilities())

    def reset_for(self, model: Capabilities) -> None:
        self._budget = model.image_budget if self._operators_budget is None else self._operators_budget
        # Only units in flight are kept, and the session bounds those.
        self._rendered: dict[int, tuple[Unit, float]] = {}

    async def render(self, chosen: Slice) -> tuple[Unit, list[MediaError]]:
        if not chosen.frame_count:
            return render(chosen, 0)
        started = time.monotonic()
        unit, errors = await asyncio.to_thread(render, chosen, self._budget)
        self._rendered[unit.index] = unit, time.monotonic() - started
        return unit, errors

    async def with_fitted_images(self, event: ev.ClientEvent) -> ev.ClientEvent:
        if isinstance(event, ev.AddItem) and event.turn.images:
            return replace(event, turn=await self._fitted(event.turn))
        if isinstance(event, ev.Respond) and event.input:
            return replace(
                event,
                input=tuple(
                    [each if isinstance(each, str) else await self._fitted(each) for each in event.input]
                ),
            )
        return event

    async def _fitted(self, turn: Turn) -> Turn:
        images = [await asyncio.to_thread(fit, EncodedPicture(image), self._budget) for image in turn.images]
        return replace(turn, images=tuple(images))

    def add_to(self, report: UnitReport, with_pictures: bool) -> UnitReport:
        if rendered := self._rendered.pop(report.index, None):
            unit, tile_s = rendered
            report = replace(report, tile_s=tile_s)
            if with_pictures:
                report = replace(report, base=unit.base, composite=unit.composite)
        return report
