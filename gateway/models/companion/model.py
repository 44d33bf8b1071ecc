"""Transcribes, speaks, summarises and calls tools for a model that cannot."""

import threading
from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import replace

from duplex import Capabilities, Cue, Model, Open, Prompt, Turn, Unit
from duplex.contract import Feature
from duplex.errors import CallError
from duplex.model import Envelope
from gateway.base import progress
from gateway.models.cascade import loading
from gateway.models.cascade.remote_chat import RemoteLanguageModel
from gateway.models.cascade.speaking import say, speak
from gateway.models.companion import tool_use
from gateway.models.companion.summary import Summariser

# A call uses it only between turns. docs/performance.md has how many calls a core keeps up with.
SLOTS = 64
REMOTE_TURNS_AT_ONCE = 8
MAX_FRAMES = 8
GREET = "Greet the user in one short sentence."


class Companion(Model):
    def __init__(
        self,
        stt: str = loading.WHISPER,
        tts: str = loading.VOICES,
        language: str | None = None,
        device: str = "cpu",  # A GPU is likely to be full of the model that it serves.
        stt_url: str | None = None,
        stt_model: str | None = None,
        llm_url: str | None = None,
        llm_model: str | None = None,
        tts_url: str | None = None,
        tts_model: str | None = None,
        tts_voice: str = "alloy",
        only: str = "transcription,set_sentences",
    ) -> None:
        """`only` has the features that are wanted. The stages that none of them needs are not loaded."""
        wanted, features = set(only.split(",")), set[Feature]()
        self._transcriber = self._synthesiser = self._language_model = None
        with loading.without_collection():
            if "transcription" in wanted:
                self._transcriber = loading.transcriber(stt, stt_url, stt_model, device)
                features.add("transcription")
            if llm_url:
                progress.step("step 2 of 3, the language model (a server)")
                self._language_model = RemoteLanguageModel(llm_url, llm_model)
                features |= {"summaries", "text_input", "tools"}
            if wanted - {"transcription", "summaries"}:
                self._synthesiser = loading.synthesiser(tts, tts_url, tts_model, tts_voice)
                features.add("set_sentences")
        # Whisper uses every core for one turn, so turns that wait in order are all done sooner.
        self._transcribing = threading.Semaphore(REMOTE_TURNS_AT_ONCE if stt_url else 1)
        self._language = language
        self.capabilities = Capabilities(
            name="companion", slots=SLOTS, duplex=False, short_units=True, features=frozenset(features)
        )

    def open(self, call: Open) -> None:
        self._language = call.persona.language or self._language
        self._heard_language = self._language
        self._synthesiser = self._synthesiser and self._synthesiser.for_call()
        self._chat = self._language_model.new_chat() if self._language_model else None
        self._summariser = Summariser(self._chat) if self._chat else None
        self._audio, self._frames = b"", list[bytes]()

    def listen(self, unit: Unit) -> Iterator[Envelope]:
        """A unit is one whole turn, or one frame for the next summary."""
        self._audio, self._frames = unit.pcm, [*self._frames, *unit.images][-MAX_FRAMES:]
        return iter(())

    def cue(self, cue: Cue) -> Iterator[Envelope]:
        assert self._transcriber
        pcm, self._audio, known = self._audio, b"", self._transcriber.languages
        try:
            if self._language and known and self._language not in known:
                raise CallError("invalid_value", f"Whisper does not know the language {self._language!r}")
            with self._transcribing:
                text, self._heard_language = self._transcriber.transcribe(
                    pcm, self._language, self._heard_language
                )
        except CallError as refusal:
            yield {"transcript": "", "warning": f"The turn could not be transcribed: {refusal.message}"}
        else:
            yield {"transcript": text, "language": self._heard_language}

    def respond(self, prompt: Prompt) -> Iterator[Envelope]:
        if prompt.task == "summarise":
            assert self._summariser
            frames, self._frames = self._frames, []
            return self._summariser.summarise(prompt, frames)
        if prompt.task == "choose_tools":
            assert self._chat
            return tool_use.choose_tools(self._chat, prompt)
        assert self._synthesiser
        # The model's voice is not one of ours, and its sampling settings are not the chat server's.
        prompt = replace(prompt, persona=replace(prompt.persona, voice=None, sampling=None))
        return say(prompt, self._synthesiser, self._language) if prompt.task == "say" else self._reply(prompt)

    def _reply(self, prompt: Prompt) -> Iterator[Envelope]:
        assert self._chat and self._synthesiser
        if prompt.task == "report_results":
            if not (wanted := (yield from tool_use.still_wanted(self._chat, prompt))):
                return
            prompt = wanted
        greet = [] if prompt.history or prompt.persona.instructions else [Turn("", "system", GREET)]
        pieces = self._chat.complete([*tool_use.conversation(prompt), *greet], prompt.persona)
        with closing(speak(pieces, prompt, self._synthesiser, self._heard_language, None, {})) as spoken:
            yield from spoken
