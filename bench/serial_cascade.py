"""The cascade's own models, run one after another on whole units: the baseline for its overlapping."""

import time

from msgspec.structs import replace

from duplex.timeline import RATE
from gateway.models.cascade.model import Cascade

# Voice detection commits this long after the end of the span that it reports.
COMMIT_DELAY_S = 0.416


class SerialCascade(Cascade):
    def __init__(self):
        super().__init__()
        self.capabilities = replace(self.capabilities, short_units=False)

    def listen(self, unit):
        self._media.add(unit)
        self._unit_edge = unit.start + RATE

    def cue(self, cue):
        if cue.kind == "committed":
            time.sleep(max(0, (self._unit_edge - cue.end) / RATE - COMMIT_DELAY_S))
            yield from super().cue(cue)

    def respond(self, prompt):
        yield from list(super().respond(prompt))
