"""A model of your own. In this folder: duplex-gateway serve --worker light_meter:LightMeter"""

import io

import numpy as np
from PIL import Image

from duplex import Capabilities, Model


class LightMeter(Model):
    """Beeps once a second: the brighter the image, the higher the note."""

    capabilities = Capabilities(name="light-meter", slots=8, sample_rate=24_000, composites=False)

    def listen(self, unit):
        if unit.base is None or unit.force_listen:
            return
        brightness = np.asarray(Image.open(io.BytesIO(unit.base)).convert("L")).mean() / 255
        beep = 0.3 * np.sin(np.arange(6000) * 2 * np.pi * (200 + 800 * brightness) / 24_000)
        yield {"audio": beep, "text": f"The room is {brightness:.0%} bright.", "end_of_turn": True}
