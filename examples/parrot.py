"""A turn-based model. In this folder: duplex-gateway serve --worker parrot:Parrot"""

from duplex import Capabilities, Model


class Parrot(Model):
    """Says the user's last turn back."""

    capabilities = Capabilities(name="parrot", slots=8, sample_rate=16_000, duplex=False, short_units=True)

    def open(self, call):
        self.units, self.turn = [], b""

    def listen(self, unit):
        self.units = [*self.units[-500:], unit]

    def cue(self, cue):
        if cue.kind == "committed":
            self.turn = b"".join(
                unit.pcm for unit in self.units if unit.start + len(unit.pcm) // 2 > cue.start
            )

    def respond(self, prompt):
        yield {"audio": self.turn, "text": "You said that."}
