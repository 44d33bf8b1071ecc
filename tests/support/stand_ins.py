"""Stand-ins for model servers that cannot run here. They follow what each server's source does."""

import asyncio
import base64
import io
import json
import wave
from contextlib import asynccontextmanager, contextmanager, suppress

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocketDisconnect

from duplex_codecs.pcm import to_wav
from duplex_codecs.resample import resample
from gateway.base.network import listen
from tests.support.clients import b64
from tests.support.media import pieces, tone


class StandIn:
    def __init__(self, **state):
        self.openings, self.units, self.complaints = [], [], []
        self.fault = None  # What to send in place of the next answer.
        self.quiet = False
        vars(self).update(state)

    def require(self, holds, complaint):
        if not holds:
            self.complaints.append(complaint)
            raise WebSocketDisconnect

    async def health(self, _):
        return JSONResponse({"status": "healthy"})

    lifespan = "off"

    def app(self):
        return Starlette(routes=[Route("/health", self.health), *self.routes()])

    @asynccontextmanager
    async def running(self):
        options = {"ws": "websockets-sansio", "lifespan": self.lifespan, "timeout_graceful_shutdown": 1}
        server = uvicorn.Server(uvicorn.Config(self.app(), log_config=None, **options))
        server.capture_signals = contextmanager(lambda: (yield))
        with listen("127.0.0.1", 0) as listener:
            self.url = self.URL.format(listener.getsockname()[1])
            task = asyncio.create_task(server.serve([listener]))
            try:
                yield self
            finally:
                server.should_exit = True
                await task
        assert not self.complaints

    async def socket(self, socket):
        await socket.accept()
        with suppress(WebSocketDisconnect):
            await self.converse(socket)


class FaultyVllmOmni(StandIn):
    """Only for what the real server cannot be made to do: it answers each append with `fault`, or never."""

    URL = "vllm-omni+ws://127.0.0.1:{}"

    def routes(self):
        return [WebSocketRoute("/v1/realtime", self.socket)]

    async def converse(self, socket):
        while (event := await socket.receive_json())["type"] != "session.close":
            if event["type"] == "session.update":
                self.openings.append(event["session"])
                if not self.quiet:
                    await socket.send_json({"type": "session.created"})
            elif self.fault:
                await socket.send_text(self.fault)


class MiniCpm(StandIn):
    """The MiniCPM-o demo's backend. Its model says each unit's audio back, and listens to silence."""

    URL = "minicpm+ws://127.0.0.1:{}/backend"
    # How long the one slot stays taken after a socket has gone with no request to close.
    CLEANUP_S = 0.5
    unit_s = 0
    active = None

    def __init__(self, **state):
        super().__init__(**state)
        self.config, self.configs, self.closed_over_http = {}, [], []

    def routes(self):
        return [
            WebSocketRoute("/backend", self.socket),
            Route("/sessions/{id}/close", self.close, methods=["POST"]),
        ]

    async def health(self, _):
        return JSONResponse({"status": "ready", "backend": "pytorch", "active_session_id": self.active})

    async def close(self, request):
        if request.path_params["id"] != self.active:
            return JSONResponse({"detail": "session not found"}, 404)
        self.closed_over_http.append(self.active)
        self.active = None
        return JSONResponse({"closed": True})

    async def fatal(self, socket, message):
        event = {"type": "session.closed", "reason": "backend_error", "diagnostic": {"message": message}}
        await socket.send_json(event)
        await socket.close(1011)

    async def converse(self, socket):
        first = await socket.receive_json()
        self.require(first["type"] == "session.init", "the first event must open the session")
        if self.active:
            await self.fatal(socket, "backend already has an active session")
            return
        self.openings.append(payload := first["payload"])
        self.config = payload.get("config") or self.config
        self.configs.append(self.config)
        self.require("path" not in json.dumps(list(self.config)), "the config names a file")
        session = self.active = f"s{len(self.openings)}"
        try:
            await socket.send_json({"type": "session.created", "session_id": session, "mode": "full_duplex"})
            self.tokens = 100
            while (event := await socket.receive_json())["type"] == "input.append":
                await self.take(socket, event["input"])
            await self.fatal(socket, f"unsupported message type: {event['type']}")
        finally:
            if self.active == session:
                await asyncio.sleep(self.CLEANUP_S)
                self.active = None

    async def take(self, socket, given):
        audio = np.frombuffer(base64.b64decode(given["audio"], validate=True), "<f4")
        self.require(len(audio) == 16_000 and np.abs(audio).max() <= 1, "not one second of float32")
        pcm = (audio * 32768).astype("<i2").tobytes()
        images = [base64.b64decode(frame, validate=True) for frame in given.get("video_frames", [])]
        self.units.append((pcm, images, given.get("force_listen", False)))
        self.tokens += 20 + 70 * len(images)
        await asyncio.sleep(self.unit_s)
        if self.fault:
            await socket.send_text(self.fault)
        elif not self.quiet:
            speech = np.frombuffer(resample(pcm, 16_000, 24_000), "<i2") / 32768
            listens = given.get("force_listen") or not audio.any()
            for event in self.answer(given, None if listens else speech.astype("<f4").tobytes()):
                await socket.send_json({"type": "response.output.delta", **event})

    def answer(self, given, speech):
        metrics = {"wall_clock_ms": 321.0, "kv_cache_length": self.tokens}
        events = [{"kind": "listen"}]
        if speech:
            events = [{"kind": "text", "text": "word "}, {"kind": "audio", "audio": b64(speech)}]
        return [event | {"input_id": given.get("input_id"), "metrics": metrics} for event in events]


class LlamaCppOmni(MiniCpm):
    """Names no unit, ends each spoken one with `response.done`, and sends its audio after that."""

    def answer(self, given, speech):
        if not speech:
            return [{"kind": "listen"}]
        audio = [{"kind": "audio", "audio": b64(half)} for half in pieces(speech, 48_000)]
        return [{"kind": "text", "text": "word "}, {"type": "response.done"}, *audio]


class Chat(StandIn):
    """vLLM-Omni's chat completions with a Qwen omni model, which says the last sound back."""

    URL = "chat+http://127.0.0.1:{}/v1"

    model, max_model_len, voices = "Qwen/Qwen3-Omni", 65_536, ("aiden", "chelsie", "ethan")
    owned_by = "vllm"

    def __init__(self, wav=False, **state):
        super().__init__(**state)
        self.wav, self.aborted, self.status = wav, asyncio.Event(), 200

    def routes(self):
        async def models(_):
            served = {"id": self.model, "owned_by": self.owned_by, "max_model_len": self.max_model_len}
            return JSONResponse({"data": [served]})

        return [Route("/v1/models", models), Route("/v1/chat/completions", self.complete, methods=["POST"])]

    async def complete(self, request):
        body = await request.json()
        self.openings.append(body)
        self.authorization = request.headers.get("authorization")
        parts = [
            part
            for message in body["messages"]
            if isinstance(message["content"], list)
            for part in message["content"]
        ]
        urls = {
            kind: [part[kind]["url"] for part in parts if part["type"] == kind]
            for kind in ("audio_url", "image_url")
        }
        self.require(body["model"] == self.model and body["stream"] is True, "wrong model")
        self.require(len(urls["audio_url"]) <= 4 and len(urls["image_url"]) <= 8, "too many sounds or images")
        self.require(all(url.startswith("data:") for found in urls.values() for url in found), "not inline")
        if (voice := body.get("voice", self.voices[0]).lower()) not in self.voices:
            message = f"Invalid speaker '{voice}'. Supported: {', '.join(self.voices)}"
            return JSONResponse({"error": {"message": message}}, 400)
        if self.status != 200:
            return JSONResponse({"error": {"message": "no"}}, self.status)
        pcm, images = b"", [base64.b64decode(url.partition(",")[2]) for url in urls["image_url"]]
        if urls["audio_url"]:
            with wave.open(io.BytesIO(base64.b64decode(urls["audio_url"][-1].partition(",")[2]))) as wav:
                pcm = wav.readframes(wav.getnframes())
        self.units.append((pcm, images, False))
        return StreamingResponse(self.stream(resample(pcm, 16_000, 24_000)), media_type="text/event-stream")

    async def stream(self, pcm):
        def chunk(modality, content, **more):
            event = {"modality": modality, "choices": [{"delta": {"content": content}, **more}]}
            return f"data: {json.dumps(event)}\r\n\r\n"

        try:
            yield ": comment\n\n" + chunk("text", "word ") + chunk("audio", "")
            if self.fault:
                yield self.fault
                return
            for piece in pieces(pcm, 20_000 if self.wav else 4063):
                yield chunk(
                    "audio",
                    b64(to_wav(piece, 24_000) if self.wav else piece),
                    audio_metadata={"sample_rate_hz": 24_000},
                )
            await asyncio.sleep(60 * self.quiet)
            yield chunk("text", None, finish_reason="stop") + "data: [DONE]\n\n"
        except asyncio.CancelledError:
            self.aborted.set()
            raise


class ToolChat(Chat):
    """Calls the first tool twice, as OpenAI's API streams it, and then says the results."""

    async def complete(self, request):
        self.openings.append(body := await request.json())
        if results := [message["content"] for message in body["messages"] if message["role"] == "tool"]:
            deltas = [{"content": f"It is {' and '.join(results)}."}]
        else:
            name = body["tools"][0]["function"]["name"]
            parts = [
                {"index": n, "id": f"id{n}", "function": {"name": name, "arguments": "{"}} for n in (0, 1)
            ]
            parts += [{"index": n, "function": {"arguments": f'"day": {n}}}'}} for n in (0, 1)]
            deltas = [{"tool_calls": [part]} for part in parts]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        chunks.append({"choices": [], "usage": {"prompt_tokens": 70, "completion_tokens": 7}})
        lines = [f"data: {text}\n\n" for text in (*map(json.dumps, chunks), "[DONE]")]
        return StreamingResponse(iter(lines), media_type="text/event-stream")


class ToolChatWithSpeech(ToolChat):
    """It also has OpenAI's speech route, which answers with a second of tone."""

    def routes(self):
        async def speak(request):
            self.spoken = await request.json()
            return Response(to_wav(tone(1, 22_050), 22_050), media_type="audio/wav")

        return [*super().routes(), Route("/v1/audio/speech", speak, methods=["POST"])]


class Speech(StandIn):
    """Both speech stages in one server, with a voice of its own, as speaches has them."""

    URL = "http://127.0.0.1:{}/v1"

    def __init__(self, **state):
        super().__init__(**state)
        self.spoken, self.hears, self.transcript = [], True, "Hello."

    def routes(self):
        async def models(_):
            return JSONResponse(
                {"data": [{"id": "whisper"}, {"id": "kokoro", "voices": [{"name": "af_bella"}]}]}
            )

        async def speak(request):
            self.spoken.append(body := await request.json())
            if body["model"] != "kokoro":
                return JSONResponse({"detail": "Model not found"}, 404)
            if not body["voice"].startswith("af_"):
                return JSONResponse({"detail": f"Voice '{body['voice']}' not found"}, 400)
            return Response(to_wav(tone(0.1), 16_000), media_type="audio/wav")

        async def transcribe(_):
            return (
                JSONResponse({"text": self.transcript})
                if self.hears
                else JSONResponse({"detail": "Busy"}, 500)
            )

        posts = {"/v1/audio/speech": speak, "/v1/audio/transcriptions": transcribe}
        return [Route("/v1/models", models), *(Route(*each, methods=["POST"]) for each in posts.items())]


class ScriptedChat(Chat):
    """`answer` takes a request's body, and returns the reply's deltas, an error text, or (status, text)."""

    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    async def complete(self, request):
        self.openings.append(body := await request.json())
        if not isinstance(deltas := self.answer(body), list):
            status, message = (400, deltas) if isinstance(deltas, str) else deltas
            return JSONResponse({"error": {"message": message}}, status)
        lines = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
        return Response("".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"]))
