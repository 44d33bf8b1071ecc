"""Units at a glance: a card each, with both images and the waveform."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from duplex import Unit
from duplex_codecs import EncodedPicture

COLUMNS = 3
UNITS_PER_SHEET = 60
MARGIN = 12
PICTURE = (224, 168)
WAVE_HEIGHT = 40
CARD = (2 * PICTURE[0] + 3 * MARGIN, PICTURE[1] + WAVE_HEIGHT + 5 * MARGIN)


class ContactSheets:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cards: list[Image.Image] = []
        self._saved = 0

    def add(self, unit: Unit) -> None:
        self._cards.append(_card(unit))
        if len(self._cards) == UNITS_PER_SHEET:
            self.save()

    def save(self) -> None:
        if not self._cards:
            return
        columns, rows = min(COLUMNS, len(self._cards)), -(-len(self._cards) // COLUMNS)
        sheet = Image.new("RGB", (columns * (CARD[0] + 2), rows * (CARD[1] + 2)), "#c8ccd2")
        for place, card in enumerate(self._cards):
            sheet.paste(card, (place % COLUMNS * (CARD[0] + 2) + 1, place // COLUMNS * (CARD[1] + 2) + 1))
        self._saved += 1
        sheet.save(
            self._folder / f"contact-sheet{f'-{self._saved}' if self._saved > 1 else ''}.jpg", quality=88
        )
        self._cards.clear()


def _card(unit: Unit) -> Image.Image:
    card = Image.new("RGB", CARD, "#eef0f3")
    draw, font = ImageDraw.Draw(card), ImageFont.load_default(13)
    for left, name, jpeg in (
        (MARGIN, f"{unit.index:04}  base", unit.base),
        (PICTURE[0] + 2 * MARGIN, "composite", unit.composite),
    ):
        label = f"{name}: none"
        if jpeg:
            picture = EncodedPicture(jpeg)
            width, height = picture.size
            scale = min(PICTURE[0] / width, PICTURE[1] / height)
            size = max(1, int(width * scale)), max(1, int(height * scale))
            card.paste(Image.fromarray(picture.pixels(size)), (left, 3 * MARGIN - 4))
            label = f"{name} {width}x{height}"
        draw.text((left, MARGIN), label, "#1d2330", font)
    middle = CARD[1] - MARGIN - WAVE_HEIGHT // 2
    for x, part in enumerate(np.array_split(unit.audio, CARD[0] - 2 * MARGIN), MARGIN):
        reach = float(np.abs(part).max(initial=0)) * WAVE_HEIGHT / 2
        draw.line((x, middle - reach, x, middle + reach), "#2f6fed")
    return card
