"""Which of a turn's images a turn-based model is shown, and what it is told about them."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from duplex import Turn, Unit
from duplex_codecs.change import differs, shows_more

MAX_IMAGES = 4
COMPOSITE_NOTE = (
    "(The pictures are from the user's camera, oldest first. One that is a grid holds several moments of one "
    "second: read it left to right, then top to bottom.)"
)


def with_images(turn: Turn, units: Sequence[Unit]) -> Turn:
    """With the base frames and composites in which something changed, spread evenly."""
    pictures: list[bytes] = []
    composites, last_base = set(), None
    for unit in (unit for unit in units if unit.base):
        assert unit.base
        if last_base is None or differs(unit.base, last_base):
            pictures.append(last_base := unit.base)
        if unit.composite and shows_more(unit.composite, unit.base):
            pictures.append(unit.composite)
            composites.add(unit.composite)
    places = np.linspace(len(pictures) - 1, 0, min(len(pictures), MAX_IMAGES)).round().astype(int)
    chosen = tuple(pictures[place] for place in reversed(places))
    text = turn.text if composites.isdisjoint(chosen) else f"{COMPOSITE_NOTE}\n{turn.text}".strip()
    return replace(turn, text=text, images=chosen)
