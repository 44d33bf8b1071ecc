"""The default model: Whisper, a vision-language model and Piper, overlapped with the user's speech.

The picture is encoded while the user speaks, the words are transcribed during the silence that ends the
turn, and the first clause is spoken while the rest is being written.
"""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np
from msgspec.structs import asdict

from duplex import Capabilities, Cue, Model, Open, Persona, Prompt, Turn, Unit
from duplex.contract import Feature
from duplex.errors import Refusal
from duplex.input.recent_media import RecentMedia
from duplex.model import Envelope
from duplex.timeline import RATE
from duplex_codecs import EncodedPicture
from gateway.models.cascade import loading
from gateway.models.cascade.clauses import Clauses
from gateway.models.cascade.history import ILLUSTRATED_TURNS, as_shown
from gateway.models.cascade.stages import Words

FEATURES: frozenset[Feature] = frozenset(
    {
        "instructions",
        "voice",
        "speed",
        "temperature",
        "max_output_tokens",
        "transcription",
        "text_input",
        "image_input",
    }
)
# Transcribing at every pause of a longer turn would fall behind the speaker.
LONGEST_EARLY_TRANSCRIPTION = 15 * RATE
# Mean difference of two thumbnails, out of 255, from which the camera shows something else.
NEW_SCENE = 12
# Small models answer these with nonsense; the right answer is silence.
STOP_PHRASE = re.compile(
    r"(\W*\b(stop( it| talking)?|wait(ing)?( a)?( moment| second| minute)?"
    r"|hold on|be quiet|shut up|never mind|please)\b)+\W*",
    re.IGNORECASE,
)


class Cascade(Model):
    def __init__(
        self,
        stt: str = "openai/whisper-base",
        vlm: str | None = None,
        tts: str = "en_US-ljspeech-medium,en_US-john-medium",
        language: str = "en",
        llm_url: str | None = None,
        llm_model: str | None = None,
        device: str = "auto",
        stt_url: str | None = None,
        stt_model: str | None = None,
        tts_url: str | None = None,
        tts_model: str | None = None,
        tts_voice: str = "alloy",
    ) -> None:
        self._transcriber = loading.transcriber(stt, stt_url, stt_model, device)
        self._language_model = loading.language_model(vlm, llm_url, llm_model, device)
        self._synthesiser = loading.synthesiser(tts, tts_url, tts_model, tts_voice)
        self._language = language
        self.capabilities = Capabilities(
            name="cascade",
            slots=2,
            duplex=False,
            short_units=True,
            composites=False,  # Models this small read no motion from one.
            image_budget=512 * 512,
            features=FEATURES | {"tools"} if self._language_model.calls_tools else FEATURES,
            voices=self._synthesiser.voices,
        )

    def open(self, call: Open) -> None:
        self._language = call.persona.language or self._language
        if not self._transcriber.knows(self._language):
            raise Refusal("invalid_value", f"Whisper does not know the language {self._language!r}")
        self._persona = call.persona
        self._chat = self._language_model.new_chat()
        self._media = RecentMedia()
        self._camera: dict[str, bytes] = {}
        self._history: tuple[Turn, ...] | None = None  # Set while the user speaks.
        self._prepared: bytes | None = None
        self._heard: tuple[tuple[int, int], Words] = (0, 0), Words("")
        self._stt_s = 0.0

    def listen(self, unit: Unit) -> Iterable[Envelope]:
        self._media.add(unit)
        picture = self._media.latest_picture()
        if self._history is None or picture is None:
            return ()
        # A unit with no audio is the gateway's snapshot of the moment when speech began.
        if self._prepared is None or not unit.pcm or _differs(picture, self._prepared):
            self._prepared = picture
            turns = [*self._history, Turn("", "user")]
            self._chat.prepare(as_shown(turns, self._persona.instructions, self._camera | {"": picture}))
        return ()

    def cue(self, cue: Cue) -> Iterator[Envelope]:
        if cue.kind == "started":
            self._history, self._prepared = cue.history, None
        elif cue.kind == "committed":
            self._history = None
            yield {"transcript": self._transcribe(cue).text}
        elif cue.end - cue.start <= LONGEST_EARLY_TRANSCRIPTION:
            yield {"transcript": self._transcribe(cue).text}

    def respond(self, prompt: Prompt) -> Iterator[Envelope]:
        last = prompt.history[-1] if prompt.history else Turn("", "user", "Hello.")
        picture, self._prepared = (last.spoken and self._prepared) or self._media.latest_picture(), None
        if last.role == "user" and last.spoken and (not last.text or STOP_PHRASE.fullmatch(last.text)):
            return
        if picture and last.role == "user":
            self._camera = dict([*self._camera.items(), (last.id, picture)][-ILLUSTRATED_TURNS:])
        turns = as_shown(prompt.history or [last], prompt.persona.instructions, self._camera)
        stages = {"transcription": self._stt_s if last.spoken else 0.0}
        yield from self._say(turns, prompt.persona, prompt.speaks, stages)

    def _say(
        self, turns: list[Turn], persona: Persona, speaks: bool, stages: dict[str, float]
    ) -> Iterator[Envelope]:
        splitter = Clauses(self._language_model.max_sentences)
        stages |= {"language_model": 0.0, "speech": 0.0}
        usage: dict[str, int] = {}

        def spoken(clauses: list[str]) -> Iterator[Envelope]:
            for clause in clauses:
                started, metadata = time.monotonic(), {}
                payload: dict[str, object] = {"text": clause}
                if speaks:
                    speech = self._synthesiser.speak(re.sub(r"[*#`_]", " ", clause), persona, self._language)
                    payload["audio"], metadata["audio"] = speech.pcm, {"sample_rate": speech.rate}
                stages["speech"] += time.monotonic() - started
                yield {"payload": payload, "metadata": metadata | {"stages": dict(stages), "usage": usage}}

        started = time.monotonic()
        with closing(self._chat.reply(turns, persona)) as stream:
            for piece in stream:
                usage = piece.usage or usage
                stages["language_model"] += time.monotonic() - started
                yield {}  # An interrupt can only stop a generator where it yields.
                yield from spoken(splitter.feed(piece.text))
                if piece.tool_call:
                    yield from spoken(splitter.flush())
                    yield {"tool_call": asdict(piece.tool_call)}
                if splitter.finished:
                    return
                started = time.monotonic()
        yield from spoken(splitter.flush())
        yield {"metadata": {"usage": usage}}

    def _transcribe(self, cue: Cue) -> Words:
        if self._heard[0] != (cue.start, cue.end):
            started = time.monotonic()
            words = self._transcriber.transcribe(self._media.audio(cue.start, cue.end), self._language)
            self._heard, self._stt_s = ((cue.start, cue.end), words), time.monotonic() - started
        return self._heard[1]


def _differs(one: bytes, other: bytes) -> bool:
    if one is other:
        return False
    first, second = (EncodedPicture(image).pixels((16, 16)).astype(np.int16) for image in (one, other))
    return bool(np.abs(first - second).mean() > NEW_SCENE)
