"""A session on a stepped clock."""

import msgspec

from duplex import Capabilities, Slice
from duplex import effects as fx
from duplex import events as ev
from duplex.config import Limits
from duplex.context import Context
from duplex.contract import Done
from duplex.session import Session
from duplex.state import SessionState
from tests.support.media import pieces, rms

DUPLEX = Capabilities(sample_rate=16_000, features=frozenset({"instructions"}))
TURN_BASED = Capabilities(
    duplex=False, short_units=True, features=frozenset({"instructions", "text_input", "image_input"})
)


def loudness_meter():
    return lambda pcm: [float(rms(window) > 100) for window in pieces(pcm, 1024)]


def restored(session, started_at, encode_picture=lambda picture: picture.data):
    saved = msgspec.msgpack.encode(session.state, enc_hook=encode_picture)
    return Session(msgspec.msgpack.decode(saved, type=SessionState), started_at, loudness_meter)


class Stepped:
    def __init__(self, capabilities=DUPLEX, meter=loudness_meter, offer=frozenset(), **limits):
        self.now = 0.0
        self.effects = []
        self.takes_speech = True  # As a transport does whose client keeps up.
        self.capabilities = capabilities
        self.session = Session(SessionState(Context("call_test", Limits(**limits))), self.now, meter)
        self._acknowledged = 0
        self(ev.WorkerReady(capabilities, offer))

    def __call__(self, event, at=None):
        self.now = self.now if at is None else at
        effects = self.session.handle(event, self.now)
        self.effects += effects
        for speech in [effect for effect in effects if isinstance(effect, fx.Speech) and self.takes_speech]:
            effects += self(ev.Sent(speech))
        return effects

    def all(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    def codes(self, kind=fx.Problem):
        return [effect.code for effect in self.all(kind)]

    def acknowledge(self):
        """Play a worker that listens and is never behind."""
        while self._acknowledged < len(units := self.all(Slice)):
            self._acknowledged += 1
            self(Done(units[self._acknowledged - 1].index))

    def stream(self, pcm, chunk_bytes=640):
        for chunk in pieces(pcm, chunk_bytes):
            self(ev.Audio(chunk), self.now + len(chunk) / 32_000)
            self.acknowledge()
