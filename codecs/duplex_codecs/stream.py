"""Audio that arrives or leaves in pieces."""

from duplex_codecs import pcm
from duplex_codecs.pcm import SAMPLE_BYTES, AudioFormat
from duplex_codecs.resample import LiveResampler, Resampler


class AudioDecoder:
    """Pieces in `source` format to PCM16 at `rate`. A piece may end in the middle of a sample."""

    def __init__(self, source: AudioFormat, rate: int) -> None:
        self.source = source
        self._resampler = LiveResampler(source.rate, rate)
        self._spare = b""
        self._gathered = bytearray()

    def feed(self, data: bytes, at_least: int = 0) -> bytes:
        """Gives nothing until it can give `at_least` samples: one large conversion is much the cheaper."""
        data = self._spare + data
        whole = len(data) - len(data) % SAMPLE_BYTES[self.source.encoding]
        self._spare = data[whole:]
        self._gathered += pcm.decode(data[:whole], self.source.encoding)
        return self.flush() if self._gives(len(self._gathered), at_least) else b""

    def hold(self, data: bytes, at_least: int) -> bool:
        """`feed`, for PCM16 that would give nothing. If it returns False, it has changed nothing."""
        plain = self.source.encoding == "pcm16" and not self._spare and not len(data) % 2
        if held := plain and not self._gives(len(self._gathered) + len(data), at_least):
            self._gathered += data
        return held

    def _gives(self, gathered_bytes: int, at_least: int) -> bool:
        return gathered_bytes // 2 * self._resampler.to_rate // self.source.rate + 1 >= at_least

    def flush(self) -> bytes:
        gathered, self._gathered = bytes(self._gathered), bytearray()
        return self._resampler.feed(gathered)


class AudioEncoder:
    """Stretches of PCM16, each at any rate, to `target` format."""

    def __init__(self, target: AudioFormat) -> None:
        self.target = target
        self._resampler: Resampler | None = None

    def feed(self, samples: bytes, rate: int) -> bytes:
        tail = b""
        if self._resampler is None or self._resampler.from_rate != rate:
            tail = self.finish()
            self._resampler = Resampler(rate, self.target.rate)
        return tail + pcm.encode(self._resampler.feed(samples), self.target.encoding)

    def finish(self) -> bytes:
        """End a stretch and give its last samples."""
        resampler, self._resampler = self._resampler, None
        return pcm.encode(resampler.finish(), self.target.encoding) if resampler else b""
