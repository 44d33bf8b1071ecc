"""OpenAI-compatible servers as the cascade's three stages. None of these needs torch."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar
from urllib.parse import urlsplit

import httpx
import msgspec

from duplex import Persona
from duplex.errors import CallError
from duplex.timeline import RATE
from duplex_codecs.files import decode_audio
from duplex_codecs.pcm import to_wav
from gateway.base.errors import UserError
from gateway.base.worker_spec import shown
from gateway.models.cascade.stages import Recognition, Speech
from gateway.protocols import chat_completions
from gateway.protocols.chat_completions import ServedModel

SPEECH_RATE = 24_000
LONGEST_CLAUSE_S = 120
MODELS_TRIED = 6
# A name, or a weighted mix such as af_bella(2)+af_sky. It cannot be a path.
_VOICE = re.compile(r"(?!.*\.\.)\w[\w +().,-]{0,200}")


class Server(ABC):
    stage: ClassVar[str]  # As the flags name it.
    task: ClassVar[str]  # As a server with several kinds of model names it.

    def __init__(self, url: str, model: str | None) -> None:
        """Each stage is tried once, so that a mistake shows at the start and not in every call."""
        key, named = urlsplit(url).password, f"--{self.stage}-url {shown(url)}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        listed: list[ServedModel] = []
        try:
            self._http = httpx.Client(base_url=shown(url), headers=headers, timeout=chat_completions.TIMEOUT)
            with suppress(ValueError):
                listed = chat_completions.models(self._http.get("models"))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = type(error).__name__
            raise UserError(f"{named} cannot be reached ({cause}): check that it is running") from error
        fitting = [each for each in listed if (each.id == model if model else each.task in (None, self.task))]
        failures = []
        for served in fitting[:MODELS_TRIED] or [ServedModel(model or "")]:
            try:
                self.model = served
                return self._try()
            except CallError as refusal:
                failures.append(f"with {served.id!r}, {refusal.message}" if served.id else refusal.message)
        choices = ", ".join(each.id for each in listed[:20])
        advice = f"give --{self.stage}-model" + (f", one of {choices}" if choices else "")
        raise UserError(f"{named} does not work: {failures[0]}. Check that the URL ends in /v1, and {advice}")

    @abstractmethod
    def _try(self) -> None:
        """Raises `CallError` if `model` does not do this stage's work."""

    def _post(self, path: str, **request: Any) -> bytes:
        response = self._http.post(path, **request)
        if response.is_error:
            raise chat_completions.HttpError(response.status_code, response.content)
        return response.content


class _Transcription(msgspec.Struct):
    text: str


class RemoteTranscriber(Server):
    stage, task = "stt", "automatic-speech-recognition"
    languages: frozenset[str] | None = None

    def transcribe(self, pcm: bytes, language: str | None, likely: str | None = None) -> Recognition:
        url, fields = "audio/transcriptions", {"model": self.model.id, "language": language}
        if (own := str(self._http.base_url).rstrip("/")).endswith("/inference"):
            url, fields = own, {"language": language or "auto"}  # whisper.cpp would otherwise hear English.
        with chat_completions.named_failures():
            files = {"file": ("turn.wav", to_wav(pcm, RATE), "audio/wav")}
            answer = self._post(
                url, data={name: value for name, value in fields.items() if value}, files=files
            )
            return Recognition(msgspec.json.decode(answer, type=_Transcription).text.strip(), language)

    def _try(self) -> None:
        self.transcribe(bytes(2 * RATE), None)


class RemoteSynthesiser(Server):
    stage, task = "tts", "text-to-speech"
    voices: frozenset[str] | None = None

    def __init__(self, url: str, model: str | None, voice: str) -> None:
        self._own_voice = voice
        self._refused_voice: str | None = None
        super().__init__(url, model)

    def for_call(self) -> "RemoteSynthesiser":
        return copy.copy(self)

    def speaks(self, language: str) -> bool:
        return True

    def speak(self, text: str, persona: Persona, language: str | None) -> Speech:
        if (voice := persona.voice) in (None, self._own_voice):
            return Speech(self._say(text, self._own_voice, persona.speed), SPEECH_RATE)
        assert voice
        is_passing = False
        try:
            if voice != self._refused_voice and _VOICE.fullmatch(voice):
                return Speech(self._say(text, voice, persona.speed), SPEECH_RATE)
        except chat_completions.HttpError as refusal:
            if refusal.code != "upstream_refused":
                raise
            is_passing = refusal.status >= 500
        pcm = self._say(text, self._own_voice, persona.speed)  # If this works, it was the voice.
        self._refused_voice = None if is_passing else voice
        return Speech(pcm, SPEECH_RATE, f"The speech server has no voice {voice!r}, so it uses its own.")

    def _try(self) -> None:
        try:
            self._say("Ready.", self._own_voice, None)
        except CallError:
            if not (listed := next(self._listed_voices(), None)):
                raise
            self._say("Ready.", listed, None)
            self._own_voice = listed

    def _listed_voices(self) -> Iterator[str]:
        """speaches lists them with its model, and Kokoro's server on a route of its own."""
        with suppress(httpx.HTTPError, ValueError, KeyError, TypeError):
            for each in self.model.voices or self._http.get("audio/voices").json()["voices"]:
                yield each if isinstance(each, str) else each.get("name") or each["id"]

    def _say(self, text: str, voice: str, speed: float | None) -> bytes:
        # Servers' bare PCM differs in rate, and a WAV states its own.
        body = {"model": self.model.id, "input": text, "voice": voice, "response_format": "wav"}
        with chat_completions.named_failures():
            answer = self._post("audio/speech", json=body | {"speed": speed or 1})
            return decode_audio(answer, SPEECH_RATE, LONGEST_CLAUSE_S)
