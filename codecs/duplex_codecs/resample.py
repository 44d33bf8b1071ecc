"""Streaming sample rate conversion of mono PCM16.

This is libswresample, which holds back 2 ms at most. soxr holds back 20 to 120 ms,
and every turn would wait that much longer.
"""

import av
import av.filter

LIVE_DELAY_MS = 3
# A second at 24 kHz. Each block has a fixed cost, but FFmpeg keeps several buffers of the largest size.
BLOCK_BYTES = 48_000


class Resampler:
    """One stream. Any chunking of the input gives the same output."""

    def __init__(self, from_rate: int, to_rate: int) -> None:
        self.from_rate, self.to_rate = from_rate, to_rate
        self._graph = _graph(from_rate, to_rate) if from_rate != to_rate else None
        self._samples_in = 0
        self._samples_out = 0
        self._ready = bytearray()

    def feed(self, pcm: bytes) -> bytes:
        if self._graph is None:
            return pcm
        self._samples_in += len(pcm) // 2
        self._convert(pcm)
        return self._take_owed()

    def finish(self) -> bytes:
        """End the stream with the samples held back, so that it lasts as long as its input."""
        if self._graph is None:
            return b""
        self._convert(bytes(2 * (self.from_rate // 50)))
        return self._take_owed()

    def _convert(self, pcm: bytes) -> None:
        if self._graph is None or not pcm:
            return
        for at in range(0, len(pcm), BLOCK_BYTES):
            block = pcm[at : at + BLOCK_BYTES]
            frame = av.AudioFrame("s16", "mono", len(block) // 2)
            frame.sample_rate = self.from_rate
            frame.planes[0].update(block)
            self._graph.push(frame)
        try:
            # A pull that finds nothing raises, which costs as much as the conversion.
            while len(self._ready) < 2 * self._owed and isinstance(
                converted := self._graph.pull(), av.AudioFrame
            ):
                self._ready += memoryview(converted.planes[0])[: 2 * converted.samples]
        except av.BlockingIOError:
            pass

    @property
    def _owed(self) -> int:
        return self._samples_in * self.to_rate // self.from_rate - self._samples_out

    def _take_owed(self) -> bytes:
        pcm = bytes(self._ready[: 2 * self._owed])
        del self._ready[: len(pcm)]
        self._samples_out += len(pcm) // 2
        return pcm


class LiveResampler(Resampler):
    """Gives a second out for every second in, at once, by running `LIVE_DELAY_MS` late."""

    def __init__(self, from_rate: int, to_rate: int) -> None:
        super().__init__(from_rate, to_rate)
        self._ready += bytes(2 * (to_rate * LIVE_DELAY_MS // 1000))


def resample(pcm: bytes, from_rate: int, to_rate: int) -> bytes:
    resampler = Resampler(from_rate, to_rate)
    return resampler.feed(pcm) + resampler.finish()


def _graph(from_rate: int, to_rate: int) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1  # The default starts a thread per core for every stream.
    graph.link_nodes(
        graph.add_abuffer(sample_rate=from_rate, format="s16", layout="mono"),
        graph.add("aresample", str(to_rate)),
        graph.add("abuffersink"),
    ).configure()
    return graph
