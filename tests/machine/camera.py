"""Invariant 12. Every frame has a colour of its own, so it can be found in a base frame or a composite."""

import io
import itertools

from PIL import Image

from duplex.effects import Notice, UnitReport
from tests.support.media import solid

SECOND = 16_000


class Camera:
    def __init__(self, check):
        self._check = check
        self._colours = itertools.product(range(1, 7), repeat=3)
        self._shown_at, self._unseen = {}, set()

    def new_frame(self, position):
        colour = next(self._colours)
        # A later frame of the same second may take the place of an earlier one.
        self._unseen = {each for each in self._unseen if position - self._shown_at[each] >= SECOND} | {colour}
        self._shown_at[colour] = position
        return solid(tuple(40 * part for part in colour))

    def excuse(self):
        self._unseen.clear()

    def session_decided(self, effect):
        is_shed = isinstance(effect, UnitReport) and effect.shed_frames
        if is_shed or (isinstance(effect, Notice) and effect.code == "turn_too_long"):
            self.excuse()

    def model_got(self, unit):
        for image in filter(None, (unit.base, unit.composite)):
            coarse = Image.open(io.BytesIO(image)).convert("RGB").point(lambda value: round(value / 40))
            for count, colour in coarse.getcolors(1000):
                if count > coarse.width * coarse.height / 12 and len(set(colour)) + min(colour) > 1:
                    at, end = self._shown_at.get(colour), unit.start + len(unit.pcm) // 2
                    self._check(at is not None, "12: the model got a frame that its caller never sent")
                    self._check(end - 3 * SECOND < (at or 0) <= end, "12: a frame came in the wrong unit")
                    self._unseen.discard(colour)

    def check_seen(self, position):
        """The model has had all the audio up to there."""
        overdue = [each for each in self._unseen if position - self._shown_at[each] >= 2 * SECOND]
        self._check(not overdue, "12: a frame was lost")
