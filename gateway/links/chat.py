"""The link to a turn-based omni model on streaming chat completions."""

import asyncio
import io
import wave
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import httpx
import numpy as np
from msgspec.structs import replace

from duplex import Capabilities, Cue, Prompt, Turn, Unit
from duplex.contract import Answer, Done, Failure, Output, Request, Stop
from duplex.errors import CallError
from duplex.input.recent_media import RecentMedia
from duplex.timeline import RATE
from duplex_codecs.pcm import to_wav
from gateway.base.tasks import in_background, race
from gateway.links.base import LinkError, WorkerEndpoint
from gateway.prompts.chat_request import ASSUMED_CONTEXT_TOKENS, Chat, ChatRequest, ChatServer
from gateway.prompts.turn_images import with_images
from gateway.protocols import chat_completions

# vLLM-Omni's Qwen3 deployment takes 4 audio clips and 8 images in a prompt; image items may use 4 of those.
SPOKEN_TURNS = 4
NO_AUDIO = (
    "The model server answers in text alone. To give it a voice, put it behind the cascade with --llm-url."
)
KNOWN_VOICES = {"qwen3-omni": {"aiden", "chelsie", "ethan"}, "qwen2.5-omni": {"chelsie", "ethan"}}
# vLLM-Omni drops any other sampling setting without an error.
VLLM_SAMPLING_KEYS = frozenset({"top_p", "top_k", "seed", "presence_penalty", "frequency_penalty"})
SAMPLING_KEYS = VLLM_SAMPLING_KEYS | {"min_p", "repetition_penalty"}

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
)


class ChatLink:
    """The server keeps no history, so each request carries the conversation."""

    def __init__(self, endpoint: "ChatEndpoint") -> None:
        self.capabilities = endpoint.capabilities
        self._endpoint = endpoint
        self._chat = Chat(endpoint.server)
        self._media = RecentMedia()
        self._clips: dict[str, bytes] = {}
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
        audio = to_wav(self._media.audio(cue), RATE)
        self._clips = dict([*self._clips.items(), (cue.item_id, audio)][-SPOKEN_TURNS:])
        self._turn_start = cue.start

    async def _answer(self, prompt: Prompt) -> None:
        # A caption may be wrong, so the model gets it only once the turn's audio is gone.
        heard = (replace(turn, text="") if turn.id in self._clips else turn for turn in prompt.history)
        prompt = replace(prompt, history=tuple(heard))
        if prompt.history and (last := prompt.history[-1]).role == "user" and not last.images:
            seen = self._media.seen(self._turn_start if last.spoken else None)
            shown = await asyncio.to_thread(with_images, last, seen)
            prompt = replace(prompt, history=(*prompt.history[:-1], shown))
        try:
            await self._complete(prompt)
        except CallError as refusal:
            await self._answers.put(Failure(refusal.code, refusal.message, prompt.epoch))
        else:
            await self._answers.put(Output(prompt.epoch, end_of_turn=True))

    async def _complete(self, prompt: Prompt) -> None:
        endpoint, told = self._endpoint, prompt.persona.instructions
        turns = [*([Turn("", "system", told)] if told else []), *prompt.history]
        request = ChatRequest(self._chat, turns, prompt.persona, self._clips, prompt.speaks)
        http, url = endpoint.http, endpoint.url_of("chat/completions")
        with chat_completions.named_failures():
            while True:
                sent = http.build_request(
                    "POST",
                    url,
                    json=request.body(),
                    headers=endpoint.headers,
                    timeout=chat_completions.TIMEOUT,
                )
                try:
                    response = await http.send(sent, stream=True)
                except (httpx.RemoteProtocolError, httpx.ReadError) as error:
                    request.dropped(error)
                    continue
                async with aclosing(response):
                    if not response.is_error:
                        return await self._relay(prompt, request, response)
                    said = await anext(response.aiter_bytes(), b"")
                request.adapt(chat_completions.HttpError(response.status_code, said))

    async def _relay(self, prompt: Prompt, request: ChatRequest, response: httpx.Response) -> None:
        reader, spare, has_audio, has_text = chat_completions.StreamReader(), b"", False, False
        await self._warn(*request.was_taken())
        async for data in response.aiter_bytes():
            for piece in reader.feed(data):
                pcm, rate = _samples(piece)
                # A piece may end in the middle of a sample.
                pcm, whole = spare + pcm, (len(spare) + len(pcm)) // 2 * 2
                spare, has_audio, has_text = pcm[whole:], has_audio or bool(pcm), has_text or bool(piece.text)
                output = Output(
                    prompt.epoch,
                    pcm[:whole],
                    rate,
                    piece.text,
                    metadata={"usage": piece.usage} if piece.usage else {},
                    tool_calls=(piece.tool_call,) if piece.tool_call else (),
                    truncated=piece.truncated,
                )
                await self._answers.put(output)
        reader.finish()
        if prompt.speaks and has_text and not has_audio:
            await self._warn(NO_AUDIO)

    async def _warn(self, *warnings: str) -> None:
        for warning in warnings:
            await self._answers.put(Output(0, warning=warning))


def _samples(piece: chat_completions.Piece) -> tuple[bytes, int]:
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


class ChatEndpoint(WorkerEndpoint):
    voices: frozenset[str] | None = None
    sampling_keys = SAMPLING_KEYS
    server = ChatServer()
    _probed = False

    @property
    def capabilities(self) -> Capabilities:
        return replace(
            CAPABILITIES,
            name=self.served_model or CAPABILITIES.name,
            voices=self.voices,
            sampling_keys=self.sampling_keys,
            history_characters=self.server.history_characters,
        )

    def url_of(self, name: str) -> str:
        return self.parts._replace(path=f"{self.parts.path.rstrip('/') or '/v1'}/{name}").geturl()

    async def probe(self) -> Capabilities:
        response = await self.get(self.url_of("models"))
        try:
            served = self.choose_model(chat_completions.models(response))
        except ValueError as error:
            raise LinkError(
                self.name, "it lists no models, as an OpenAI-compatible server does under /v1"
            ) from error
        context_tokens = self.context_size(served.context_tokens if served else None, ASSUMED_CONTEXT_TOKENS)
        self.server = ChatServer(self.served_model or "", context_tokens)
        self.sampling_keys = VLLM_SAMPLING_KEYS if served and served.owned_by == "vllm" else SAMPLING_KEYS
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
