"""Finds where there is speech with Silero, and when each word of it is said with Whisper."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duplex.input.turn_detector import HYSTERESIS, VAD_WINDOW
from duplex.timeline import RATE
from duplex_codecs.pcm import to_floats
from duplex_codecs.resample import Resampler, resample
from gateway.base.errors import UserError
from gateway.models.silero import Silero, packaged_model

DEFAULT_MODEL = "openai/whisper-small"
VOICED = 0.5
# Speech is one stretch across pauses up to this long, and a shorter stretch than the second is a click.
PAUSE_S, CLICK_S = 0.5, 0.1
BLOCK_S = 10
LONGEST_PIECE_S = 28  # Whisper hears 30 s at a time.
MARGIN_S = 0.15
SHORTEST_WORD_S = 0.02

# Gives the samples between two times.
Audio = Callable[[float, float], NDArray[np.int16]]


class Span(NamedTuple):
    start_s: float
    end_s: float


class Word(NamedTuple):
    text: str
    start_s: float
    end_s: float


class WordTimer:
    def __init__(self, name: str, rate: int) -> None:
        vad_model, self._rate = packaged_model(), rate
        if not (vad_model and importlib.util.find_spec("transformers")):
            raise UserError(
                "timing words needs the models extra: run `pip install '.[models]'` in the project's folder"
            )
        from gateway.models.timed_whisper import TimedWhisper  # It imports torch.

        self._vad, self._whisper = Silero(vad_model), TimedWhisper(name)

    def speech(self, audio: Audio, duration_s: float) -> list[Span]:
        spans: list[Span] = []
        window_s, bar = VAD_WINDOW / RATE, VOICED
        for number, probability in enumerate(self._probabilities(audio, duration_s)):
            start_s, end_s = round(number * window_s, 3), round(min(duration_s, (number + 1) * window_s), 3)
            bar = VOICED * HYSTERESIS if probability >= bar else VOICED
            if bar < VOICED:
                continues = spans and start_s - spans[-1].end_s <= PAUSE_S
                spans.append(Span(spans.pop().start_s if continues else start_s, end_s))
        return [span for span in spans if span.end_s - span.start_s > CLICK_S]

    def words(self, audio: Audio, spans: list[Span]) -> list[Word]:
        """Whisper hears words in silence, so it is given only the stretches of speech."""
        return [
            word for span in spans for piece in self._pieces(audio, span) for word in self._read(audio, piece)
        ]

    def _probabilities(self, audio: Audio, duration_s: float) -> Iterator[float]:
        meter, resampler, pcm = self._vad.meter(), Resampler(self._rate, RATE), b""
        for start_s in range(0, math.ceil(duration_s), BLOCK_S):
            pcm += resampler.feed(audio(start_s, min(duration_s, start_s + BLOCK_S)).tobytes())
            whole = len(pcm) - len(pcm) % (2 * VAD_WINDOW)
            yield from meter(pcm[:whole]) if whole else ()
            pcm = pcm[whole:]

    def _pieces(self, audio: Audio, span: Span) -> Iterator[Span]:
        """Long speech is cut at its quietest tenth of a second, so as not to split a word."""
        start_s = span.start_s
        while span.end_s - start_s > LONGEST_PIECE_S:
            tenths = np.arange(start_s + LONGEST_PIECE_S / 2, start_s + LONGEST_PIECE_S - 1, 0.1)
            cut_s = float(min(tenths, key=lambda at: np.abs(audio(at - 0.05, at + 0.05), dtype=float).sum()))
            yield Span(start_s, cut_s)
            start_s = cut_s
        yield Span(start_s, span.end_s)

    def _read(self, audio: Audio, piece: Span) -> Iterator[Word]:
        origin_s = max(0, piece.start_s - MARGIN_S)
        samples = to_floats(resample(audio(origin_s, piece.end_s + MARGIN_S).tobytes(), self._rate, RATE))
        earliest_s = piece.start_s
        for text, start_s, end_s in self._whisper.read(samples):
            start_s = max(min(origin_s + start_s, piece.end_s - SHORTEST_WORD_S), earliest_s)
            earliest_s = end_s = max(min(origin_s + end_s, piece.end_s), start_s + SHORTEST_WORD_S)
            yield Word(text, round(start_s, 3), round(end_s, 3))
