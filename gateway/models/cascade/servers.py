"""OpenAI-compatible servers as the cascade's three stages. None of these needs torch."""

import logging
import re
from collections.abc import Generator, Iterator, Sequence
from urllib.parse import urlsplit

import httpx
import msgspec
from msgspec.structs import replace

from duplex import Persona, Turn
from duplex.errors import Refusal
from duplex.timeline import RATE
from duplex_codecs.files import decode_sound
from duplex_codecs.pcm import to_wav
from gateway.base.errors import UserError
from gateway.base.worker_spec import shown
from gateway.models.cascade.stages import Speech, Words, question_about
from gateway.protocols import completions
from gateway.protocols.minicpm import plain_word
from gateway.protocols.shown import COMPOSITE_NOTE

log = logging.getLogger(__name__)

SPOKEN_STYLE = "You are in a voice call. Answer briefly, in plain spoken sentences."
SPEECH_RATE = 24_000
LONGEST_CLAUSE_S = 120
# How servers refuse a picture for a model that reads only text.
_TEXT_ONLY = re.compile(r"image input|multimodal|not support (vision|images?)", re.IGNORECASE)


class _Server:
    def __init__(self, stage: str, url: str, model: str | None) -> None:
        key = urlsplit(url).password
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            self._http = httpx.Client(base_url=shown(url), headers=headers, timeout=completions.TIMEOUT)
            self._model = model or completions.models(self._http.get("models").raise_for_status())[0].id
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, IndexError) as error:
            raise UserError(
                f"--{stage}-url {shown(url)} lists no model ({type(error).__name__}): "
                f"check that it is running and that the URL ends in /v1, or give --{stage}-model"
            ) from error


class RemoteLanguageModel(_Server):
    """It keeps no state, so it is every call's `Chat` as well."""

    max_sentences: int | None = None
    is_large = True
    _takes_pictures = True

    def new_chat(self) -> "RemoteLanguageModel":
        return self

    def prepare(self, turns: Sequence[Turn]) -> None:
        """The protocol has no way to work ahead."""

    def expects_more(self, text: str) -> bool:
        """Asking a server at every pause would cost more time than it saves."""
        return False

    def sees(self, picture: bytes, thing: str) -> bool:
        if not self._takes_pictures:
            return False
        asked = [Turn("", "user", question_about(thing), (picture,))]
        answer = self._stream(asked, Persona(temperature=0, max_output_tokens=4))
        return "yes" in "".join(piece.text for piece in answer).lower()

    def reply(self, turns: Sequence[Turn], persona: Persona) -> Generator[completions.Piece, None, None]:
        if self._takes_pictures:
            try:
                yield from self._stream(turns, persona)
                return
            except Refusal as refusal:
                if not (_TEXT_ONLY.search(refusal.message) and any(turn.images for turn in turns)):
                    raise
                log.warning("the language model takes no pictures, so it gets none: %s", refusal.message)
                self._takes_pictures = False
        without = [replace(turn, text=turn.text.removeprefix(COMPOSITE_NOTE), images=()) for turn in turns]
        yield from self._stream(without, persona)

    def _stream(self, turns: Sequence[Turn], persona: Persona) -> Iterator[completions.Piece]:
        style = [] if turns[0].role == "system" else [Turn("", "system", SPOKEN_STYLE)]
        body = completions.request_body(self._model, completions.messages([*style, *turns]), persona)
        reader = completions.StreamReader()
        with (
            completions.named_failures(),
            self._http.stream("POST", "chat/completions", json=body) as response,
        ):
            if response.is_error:
                raise completions.refusal_for(response.status_code, next(response.iter_bytes(), b""))
            for data in response.iter_bytes():
                yield from reader.feed(data)
            reader.finish()


class _Transcription(msgspec.Struct):
    text: str


class RemoteTranscriber(_Server):
    languages: frozenset[str] | None = None

    def transcribe(self, pcm: bytes, language: str | None, likely: str | None = None) -> Words:
        fields = {"model": self._model} | ({"language": language} if language else {})
        with completions.named_failures():
            files = {"file": ("turn.wav", to_wav(pcm, RATE), "audio/wav")}
            answer = _content(self._http.post("audio/transcriptions", data=fields, files=files))
            return Words(msgspec.json.decode(answer, type=_Transcription).text.strip(), language)


class RemoteSynthesiser(_Server):
    voices: frozenset[str] | None = None
    default_voice = "alloy"

    def speaks(self, language: str) -> bool:
        return True

    def speak(self, text: str, persona: Persona, language: str | None) -> Speech:
        voice = plain_word(persona.voice or self.default_voice, "the voice")
        # Servers' bare PCM differs in rate, and a WAV states its own.
        body = {"model": self._model, "input": text, "voice": voice, "response_format": "wav"}
        with completions.named_failures():
            answer = _content(self._http.post("audio/speech", json=body | {"speed": persona.speed or 1}))
            return Speech(decode_sound(answer, SPEECH_RATE, LONGEST_CLAUSE_S), SPEECH_RATE)


def _content(response: httpx.Response) -> bytes:
    if response.is_error:
        raise completions.refusal_for(response.status_code, response.content)
    return response.content
