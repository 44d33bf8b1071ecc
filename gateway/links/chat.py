"""The link to a turn-based omni model on streaming chat completions."""

import asyncio
import io
import re
import wave
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
from msgspec.structs import replace

from duplex import Capabilities, Cue, Prompt, Turn, Unit
from duplex.contract import CHARACTERS_PER_TOKEN, Answer, Done, Failure, Output, Request, Stop
from duplex.errors import Refusal
from duplex.history import fitting
from duplex.input.recent_media import RecentMedia
from duplex.timeline import RATE
from duplex_codecs.pcm import to_wav
from gateway.base.tasks import in_background, race
from gateway.links.base import Backend, LinkError
from gateway.protocols import completions
from gateway.protocols.inline import data_url
from gateway.protocols.minicpm import plain_word
from gateway.protocols.shown import with_pictures

# vLLM-Omni's Qwen3 deployment takes 4 sounds and 8 images in a prompt; image items may use 4 of those.
SPOKEN_TURNS = 4
ASSUMED_CONTEXT_TOKENS = 32_768
# The rest of the context is for the reply.
PROMPT_SHARE = 0.75
# Qwen2.5-Omni's figures, which are higher than Qwen3-Omni's.
TOKENS_PER_S = 25
TOKENS_PER_IMAGE = 256
# The server fails a request for any other voice, and lists its own only then.
KNOWN_VOICES = {"qwen3-omni": {"aiden", "chelsie", "ethan"}, "qwen2.5-omni": {"chelsie", "ethan"}}
_WRONG_VOICE = re.compile(r"Invalid speaker .*Supported: ([\w ,-]+)")

CAPABILITIES = Capabilities(
    name="chat",
    slots=4,
    duplex=False,
    short_units=True,
    features=frozenset(
        {
            "instructions",
            "voice",
            "temperature",
            "max_output_tokens",
            "sampling",
            "text_input",
            "image_input",
            "tools",
        }
    ),
    sampling_keys=frozenset(
        {"top_p", "top_k", "min_p", "seed", "repetition_penalty", "presence_penalty", "frequency_penalty"}
    ),
)


class ChatLink:
    """The server keeps no history, so each request carries the conversation."""

    def __init__(self, backend: "ChatBackend") -> None:
        self.capabilities = backend.capabilities
        self._backend = backend
        self._media = RecentMedia()
        self._sounds: dict[str, bytes] = {}
        self._turn_start = 0
        self._answers: asyncio.Queue[Answer] = asyncio.Queue(64)
        self._prompt: asyncio.Queue[Prompt] = asyncio.Queue(1)
        self._stopped = asyncio.Event()

    async def send(self, request: Request) -> None:
        match request:
            case Unit():
                self._media.add(request)
                await self._answers.put(Done(request.index, worker_s=0))
            case Cue(kind="committed"):
                self._keep_turn(request)
            case Prompt():
                await self._prompt.put(request)
            case Stop():
                self._stopped.set()
                while not self._prompt.empty():
                    self._prompt.get_nowait()

    async def receive(self) -> Answer:
        return await self._answers.get()

    async def answer_prompts(self) -> None:
        while True:
            prompt = await self._prompt.get()
            self._stopped.clear()
            # A stop cancels the request, which drops the connection and so aborts it on the server.
            await race(self._answer(prompt), self._stopped.wait())

    def _keep_turn(self, cue: Cue) -> None:
        sound = to_wav(self._media.audio(cue), RATE)
        self._sounds = dict([*self._sounds.items(), (cue.item_id, sound)][-SPOKEN_TURNS:])
        self._turn_start = cue.start

    async def _answer(self, prompt: Prompt) -> None:
        if prompt.history and (last := prompt.history[-1]).role == "user" and not last.images:
            seen = self._media.seen(self._turn_start if last.spoken else None)
            shown = await asyncio.to_thread(with_pictures, last, seen)
            prompt = replace(prompt, history=(*prompt.history[:-1], shown))
        try:
            try:
                await self._complete(prompt)
            except Refusal as refusal:
                if not (listed := _WRONG_VOICE.search(refusal.message)):
                    raise
                self._backend.voices = frozenset(listed[1].split(", "))
                await self._complete(prompt)
        except Refusal as refusal:
            await self._answers.put(Failure(refusal.code, refusal.message, prompt.epoch))
        else:
            await self._answers.put(Output(prompt.epoch, end_of_turn=True))

    async def _complete(self, prompt: Prompt) -> None:
        backend, reader, spare = self._backend, completions.StreamReader(), b""
        url, body = backend.endpoint("chat/completions"), self._body(prompt)
        request = backend.options.http.stream(
            "POST", url, json=body, headers=backend.headers, timeout=completions.TIMEOUT
        )
        with completions.named_failures():
            async with request as response:
                if response.is_error:
                    raise completions.refusal_for(
                        response.status_code, await anext(response.aiter_bytes(), b"")
                    )
                async for data in response.aiter_bytes():
                    for piece in reader.feed(data):
                        pcm, rate = _samples(piece)
                        # A piece may end in the middle of a sample.
                        pcm, whole = spare + pcm, (len(spare) + len(pcm)) // 2 * 2
                        spare = pcm[whole:]
                        output = Output(
                            prompt.epoch,
                            pcm[:whole],
                            rate,
                            piece.text,
                            metadata={"usage": piece.usage} if piece.usage else {},
                            tool_calls=(piece.tool_call,) if piece.tool_call else (),
                        )
                        await self._answers.put(output)
            reader.finish()

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        persona, backend, turns = prompt.persona, self._backend, list(prompt.history)
        system = [Turn("", "system", persona.instructions)] if persona.instructions else []
        turns = fitting(
            turns, PROMPT_SHARE * backend.context_tokens - sum(map(self._tokens, system)), self._tokens
        )
        messages = completions.messages(system + turns, self._message)
        body = completions.request_body(backend.served_model or "", messages, persona)
        for name, value in (persona.sampling or {}).items():
            if isinstance(value, str):
                raise Refusal("invalid_value", f"the sampling setting {name} must be a number")
            body[name] = value
        if persona.voice and (backend.voices is None or persona.voice.lower() in backend.voices):
            body["voice"] = plain_word(persona.voice, "the voice")
        return body | (
            {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}}
            if prompt.speaks
            else {"modalities": ["text"]}
        )

    def _tokens(self, turn: Turn) -> float:
        seconds = len(self._sounds.get(turn.id, b"")) / 2 / RATE
        return (
            len(turn.text) / CHARACTERS_PER_TOKEN
            + seconds * TOKENS_PER_S
            + len(turn.images) * TOKENS_PER_IMAGE
        )

    def _message(self, turn: Turn) -> dict[str, Any]:
        if sound := self._sounds.get(turn.id):
            return completions.message(
                turn, {"type": "audio_url", "audio_url": {"url": data_url("audio/wav", sound)}}
            )
        return completions.message(
            turn if turn.text or turn.images else replace(turn, text="(an earlier message)")
        )


def _samples(piece: completions.Piece) -> tuple[bytes, int]:
    """A piece's audio and its rate. Servers send either bare PCM16 or a small WAV file."""
    if not piece.audio.startswith(b"RIFF"):
        return piece.audio, piece.rate or CAPABILITIES.sample_rate
    try:
        with wave.open(io.BytesIO(piece.audio)) as wav:
            if wav.getsampwidth() != 2:
                raise ValueError("its WAV chunks are not 16-bit")
            frames = np.frombuffer(wav.readframes(wav.getnframes()), "<i2").reshape(-1, wav.getnchannels())
            return frames.mean(axis=1).astype("<i2").tobytes(), wav.getframerate()
    except (wave.Error, EOFError) as error:
        raise ValueError(f"a WAV chunk cannot be read: {error}") from error


class ChatBackend(Backend):
    context_tokens = ASSUMED_CONTEXT_TOKENS
    voices: frozenset[str] | None = None
    _probed = False

    @property
    def capabilities(self) -> Capabilities:
        return replace(CAPABILITIES, name=self.served_model or CAPABILITIES.name, voices=self.voices)

    def endpoint(self, name: str) -> str:
        return self.parts._replace(path=f"{self.parts.path.rstrip('/') or '/v1'}/{name}").geturl()

    async def probe(self) -> Capabilities:
        response = await self.get(self.endpoint("models"))
        try:
            served = self.choose_model(completions.models(response))
        except ValueError as error:
            raise LinkError(
                self.name, "it lists no models, as an OpenAI-compatible server does under /v1"
            ) from error
        self.context_tokens = self.context_size(
            served.max_model_len if served else None, ASSUMED_CONTEXT_TOKENS
        )
        for family, voices in KNOWN_VOICES.items():
            if served and self.voices is None and family in f"{served.id} {served.root}".lower():
                self.voices = frozenset(voices)
        self._probed = True
        return self.capabilities

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[ChatLink]:
        if not self._probed:
            await self.probe()
        link = ChatLink(self)
        async with in_background(link.answer_prompts()):
            yield link
