"""The default model: Whisper, a language model and Piper, overlapped with the user's speech.

The image is encoded while the user speaks, the words are transcribed during the silence that ends the
turn, and the first clause is spoken while the rest is being written.
"""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from duplex import Capabilities, Cue, Model, Open, Prompt, Turn, Unit
from duplex.contract import Feature
from duplex.errors import CallError
from duplex.input.recent_media import RecentMedia
from duplex.model import Envelope
from duplex.timeline import RATE
from duplex_codecs.change import differs
from gateway.models.cascade import loading, watching
from gateway.models.cascade.camera_watcher import CameraWatcher
from gateway.models.cascade.history import last_request
from gateway.models.cascade.speaking import say, speak
from gateway.models.cascade.stages import Camera, Recognition
from gateway.protocols.chat_completions import Piece

FEATURES: frozenset[Feature] = frozenset(
    {
        "instructions",
        "voice",
        "speed",
        "temperature",
        "max_output_tokens",
        "transcription",
        "partial_transcripts",
        "text_input",
        "image_input",
        "set_sentences",
    }
)
# Transcribing at every pause of a longer turn would fall behind the speaker.
LONGEST_EARLY_TRANSCRIPTION = 15 * RATE
# In a moving scene, the question's image is encoded anew at most this often.
REFRESH_SAMPLES = 3 * RATE


class Cascade(Model):
    def __init__(
        self,
        stt: str = loading.WHISPER,
        vlm: str | None = None,
        tts: str = loading.VOICES,
        language: str | None = None,
        llm_url: str | None = None,
        llm_model: str | None = None,
        device: str = "auto",
        stt_url: str | None = None,
        stt_model: str | None = None,
        tts_url: str | None = None,
        tts_model: str | None = None,
        tts_voice: str = "alloy",
        llm: str | None = None,
        router: str | None = None,
    ) -> None:
        with loading.without_collection():
            self._transcriber = loading.transcriber(stt, stt_url, stt_model, device)
            self._language_model = loading.language_model(llm, vlm, router, llm_url, llm_model, device)
            self._synthesiser = loading.synthesiser(tts, tts_url, tts_model, tts_voice)
        self._language = language
        self._watcher: CameraWatcher | None = None
        self.capabilities = Capabilities(
            name="cascade",
            slots=2,
            duplex=False,
            short_units=True,
            image_budget=512 * 512,
            features=FEATURES | {"tools"} if self._language_model.offers_tools else FEATURES,
            history_characters=self._language_model.history_characters,
            voices=self._synthesiser.voices,
            languages=self._transcriber.languages,
        )

    def open(self, call: Open) -> None:
        self._language = call.persona.language or self._language
        if self._language and self._language not in (self.capabilities.languages or [self._language]):
            raise CallError("invalid_value", f"Whisper does not know the language {self._language!r}")
        self._persona = call.persona
        self._chat = self._language_model.new_chat()
        self._synthesiser = self._synthesiser.for_call()
        self._watcher = CameraWatcher(self._chat, self._language_model.misses_small_things)
        self._watcher.watch(call.memo or None)
        self._media = RecentMedia()
        self._history: tuple[Turn, ...] | None = None  # Set while the user speaks.
        self._turn_start = 0
        self._prepared: Unit | None = None
        self._heard: tuple[tuple[int, int], Recognition] = (0, 0), Recognition("", self._language)
        self._stt_s = 0.0

    def listen(self, unit: Unit) -> Iterator[Envelope]:
        assert self._watcher
        self._media.add(unit)
        self._watcher.look(unit)
        if found := self._watcher.take_found():
            yield {"speak_up": watching.report(found), "memo": ""}
        yield self._watch_state()
        seen = self._media.seen(self._turn_start) if self._history is not None else []
        if seen and self._needs_preparing(seen[-1]):
            self._prepared = seen[-1]
            self._prepare(seen[-1].base)

    def cue(self, cue: Cue) -> Iterator[Envelope]:
        assert self._watcher
        with self._watcher.paused():
            yield from self._follow(cue)

    def _follow(self, cue: Cue) -> Iterator[Envelope]:
        self._turn_start = cue.start
        if cue.kind == "started":
            self._history, self._prepared = cue.history, None
            self._prepare(None)
        elif cue.kind == "committed":
            self._history = None
            yield self._transcript(cue)
        elif cue.end - cue.start <= LONGEST_EARLY_TRANSCRIPTION:
            heard = self._transcript(cue)
            # Dots tell the gateway to wait. Whisper itself ends anything with a full stop or a question mark.
            text, history = heard["transcript"], self._history
            # There is no history for speech over a reply, whose end nobody is waiting for.
            may_go_on = " " in text and heard.get("language") in (None, "en")
            if history is not None and may_go_on and self._chat.expects_more(history, self._persona, text):
                heard = {**heard, "transcript": f"{text.rstrip('.?!')}..."}
            yield heard

    def respond(self, prompt: Prompt) -> Iterator[Envelope]:
        assert self._watcher
        self._watcher.prepare(None)
        language = self._heard[1].language
        if prompt.task == "say":
            yield from say(prompt, self._synthesiser, self._language)
            return
        if language and not self._synthesiser.speaks(language):
            yield {"warning": f"No voice speaks the language {language!r}; add one with the option tts=."}
        stages = {"transcription": self._stt_s if prompt.history and prompt.history[-1].spoken else 0.0}
        most = self._language_model.max_sentences
        if prompt.note and self._watcher.evidence:
            yield {"image": self._watcher.evidence}
        with (
            self._watcher.paused(),
            closing(speak(self._pieces(prompt), prompt, self._synthesiser, language, most, stages)) as spoken,
        ):
            yield from spoken
        yield self._watch_state()

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def _watch_state(self) -> Envelope:
        assert self._watcher
        return {"busy": self._watcher.is_busy, "memo": self._watcher.watched or ""}

    def _prepare(self, frame: bytes | None) -> None:
        assert self._watcher
        self._watcher.prepare(partial(self._chat.prepare, self._history or (), self._persona, frame))

    def _needs_preparing(self, unit: Unit) -> bool:
        last = self._prepared
        if last is None or last.base is None or unit.base is None:
            return True
        # A unit with no audio is the gateway's snapshot of the moment when speech began.
        is_due = not unit.pcm or unit.start - last.start >= REFRESH_SAMPLES
        return is_due and differs(unit.base, last.base)

    def _pieces(self, prompt: Prompt) -> Generator[Piece, None, None]:
        assert self._watcher
        prompt = replace(prompt, history=prompt.history or (Turn("", "user", "Hello."),))
        asked, is_spoken = last_request(prompt.history), prompt.history[-1].spoken
        if asked and is_spoken and not (prompt.note or any(turn.text for turn in asked)):
            return  # It was only a noise.
        seen = self._media.seen(self._turn_start if is_spoken else None)
        prepared, self._prepared = self._prepared, None
        frame = ((is_spoken and prepared) or seen[-1]).base if seen else None
        camera = Camera(seen, frame, self._watcher.watched, partial(self._watch, seen))
        yield from self._chat.reply(prompt, camera, self._heard[1].language)

    def _watch(self, seen: list[Unit], thing: str | None) -> None:
        assert self._watcher
        self._watcher.watch(thing)
        for unit in seen:  # On a slow machine, the thing may have come and gone since the user asked.
            self._watcher.look(unit)

    def _transcript(self, cue: Cue) -> Envelope:
        if self._heard[0] != (cue.start, cue.end):
            started, last_language = time.monotonic(), self._heard[1].language
            try:
                pcm = self._media.audio(cue)
                words = self._transcriber.transcribe(pcm, self._language, last_language)
            except CallError as refusal:  # A server's hiccup costs this turn, and not the call.
                return {"transcript": "", "warning": f"The turn could not be transcribed: {refusal.message}"}
            self._heard, self._stt_s = ((cue.start, cue.end), words), time.monotonic() - started
        return {"transcript": self._heard[1].text, "language": self._heard[1].language}
