"""Whisper's word errors when WebRTC packets are lost, with each way of filling the gaps."""

import random
import re

from bench import utterances
from duplex.rtp.timeline import AudioTimeline
from duplex_codecs.opus import OpusDecoder, OpusEncoder
from duplex_codecs.pcm import to_floats
from tests.support.media import pieces, silence


class LeavesSilence(OpusDecoder):
    def conceal(self, samples, following):
        return bytes(2 * samples)


def received(pcm, loss_percent, decoder, corrects, seed):
    chance, encoder = random.Random(seed), OpusEncoder(16_000, loss_percent if corrects else 0)
    timeline, heard = AudioTimeline(16_000, decoder(16_000), 0), b""
    for number, piece in enumerate(pieces(silence(0.2) + pcm + silence(0.3), 640)[:-1]):
        packet = encoder.encode(piece)
        if chance.random() >= loss_percent / 100:
            heard += timeline.add(320 * number, packet, number / 50)
    return heard


def word_errors(said, heard):
    said, heard = (re.findall(r"[\w']+", text.lower()) for text in (said, heard))
    row = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for place, other in enumerate(heard):
            row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (word != other)))
    return row[-1]


async def loss():
    import transformers

    from gateway.models.cascade.hardware import choose_hardware
    from gateway.models.cascade.whisper import Whisper

    transformers.logging.set_verbosity_error()
    whisper = Whisper("openai/whisper-tiny", choose_hardware("cpu"))
    texts = [
        (text.replace("|", " "), voice) for text, voice in utterances.half(utterances.HESITATIONS, False)
    ]
    sounds = [utterances.say(*each) for each in texts]
    words = sum(len(text.split()) for text, _ in texts)
    ways = {
        "silence": (LeavesSilence, False),
        "concealment": (OpusDecoder, False),
        "FEC": (OpusDecoder, True),
    }
    for percent in (0, 5, 10):
        for name, way in ways.items() if percent else [("no gaps", (OpusDecoder, False))]:
            heard = (received(pcm, percent, *way, seed) for seed, pcm in enumerate(sounds))
            errors = sum(
                word_errors(text, whisper.read(to_floats(pcm), "en").text)
                for (text, _), pcm in zip(texts, heard, strict=True)
            )
            print(f"{percent}% lost, {name}: {errors} errors in {words} words, {errors / words:.1%}")
