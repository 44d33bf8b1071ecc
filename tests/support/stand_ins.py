"""Stand-ins for GPU model servers. Each echoes its audio, and refuses what the real one refuses."""

import asyncio
import base64
import io
import json
import math
import wave
from contextlib import asynccontextmanager, contextmanager, suppress

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocketDisconnect

from duplex_codecs.pcm import to_wav
from duplex_codecs.resample import resample
from gateway.network import listen
from tests.support.clients import b64
from tests.support.media import opened, pieces
from tests.support.vllm_omni import vllm_omni


class StandIn:
    def __init__(self):
        self.openings, self.units, self.received, self.complaints = [], [], [], []
        self.sessions = 0
        self.fault = None  # What to send in place of the next answer.
        self.quiet = False

    def require(self, holds, complaint):
        if not holds:
            self.complaints.append(complaint)
            raise WebSocketDisconnect

    @asynccontextmanager
    async def running(self):
        async def health(_):
            return JSONResponse({"data": [{"id": "Qwen/Qwen3-Omni"}]})

        app = Starlette(routes=[Route("/health", health), Route("/v1/models", health), *self.routes()])
        server = uvicorn.Server(
            uvicorn.Config(
                app, log_config=None, ws="websockets-sansio", lifespan="off", timeout_graceful_shutdown=1
            )
        )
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
        with suppress(WebSocketDisconnect):
            await self.converse(socket)


class VllmOmni(StandIn):
    """Judges messages with vllm-omni's own parsers, and answers with its own event classes' fields."""

    URL = "vllm-omni+ws://127.0.0.1:{}"

    def routes(self):
        return [WebSocketRoute("/v1/realtime", self.socket)]

    async def converse(self, socket):
        protocol = vllm_omni("protocol.realtime")
        await socket.accept()
        self.require(socket.query_params.get("autostart") == "0", "a default session would open")
        first = await socket.receive_json()
        if first["type"] == "session.close":
            return
        self.require(first["type"] == "session.update", "the first event must open the session")
        session = first["session"]
        self.require(protocol.validate_realtime_session_audio_formats(session) is None, "bad formats")
        self.require(session["extra_body"]["auto_response"] is True, "no auto_response")
        refusal = (
            "resource_exhausted"
            if self.sessions
            else None
            if session.get("ref_audio")
            else "ref_audio_required"
        )
        if refusal:
            await socket.send_json({"type": "error", "error": {"code": refusal, "message": "refused"}})
            return
        self.require(session["ref_audio"].startswith("data:audio/wav;base64,"), "ref_audio is not inline")
        self.openings.append(session)
        self.sessions += 1
        try:
            await socket.send_json({"type": "session.created", "session": session | {"id": "upstream"}})
            await self.stream(
                socket,
                protocol,
                protocol.apply_realtime_session_defaults(protocol.RealtimeInputDefaults(), session),
            )
        finally:
            self.sessions -= 1

    async def stream(self, socket, protocol, defaults):
        seq, speaking = 0, False

        async def send(type, **fields):
            nonlocal seq
            seq += 1
            await socket.send_json({"type": type, "server_event_seq": seq, **fields})

        while (event := await socket.receive_json())["type"] != "session.close":
            self.received.append(event["type"])
            if event["type"] in ("session.event_ack", "playback.ack"):
                continue
            self.require(
                event["type"] == "input_audio_buffer.append", f"{event['type']} would cost the context"
            )
            frames = event.get("video_frames", [])
            self.require(
                not frames or protocol.validate_realtime_video_frames(frames, None) is None, "bad frames"
            )
            append = protocol.decode_audio_append(event, defaults=defaults)
            self.require(
                (append.sample_rate_hz, len(append.audio)) == (16_000, 64_000), "not one unit at 16 kHz"
            )
            images, pcm = list(map(base64.b64decode, frames)), base64.b64decode(event["audio"])
            self.require(
                not images or math.prod(opened(images[0]).size) <= 448 * 448, "the base would be sliced"
            )
            self.units.append((pcm, images, event.get("force_listen", False)))
            if self.fault:
                await socket.send_text(self.fault)
            elif self.quiet:
                continue
            elif event.get("force_listen") or not pcm.strip(b"\0"):
                await send(
                    "response.listen",
                    **({"response_id": "r"} if speaking else {}),
                    response={"status": "listening"},
                )
                speaking = False
            else:
                speaking = True
                await send(
                    "response.output_audio.delta",
                    response_id="r",
                    delta=b64(resample(pcm, 16_000, 24_000)),
                    sample_rate_hz=24_000,
                )
                await send("response.output_audio_transcript.delta", response_id="r", delta="word ")
        await send("session.closed", reason="client")


class MiniCpm(StandIn):
    URL = "minicpm+ws://127.0.0.1:{}/backend"

    def routes(self):
        async def close(request):
            self.received.append(request.url.path)
            return JSONResponse({})

        return [
            WebSocketRoute("/backend", self.socket),
            Route("/sessions/{id}/close", close, methods=["POST"]),
        ]

    async def converse(self, socket):
        if self.sessions:
            await socket.close()
            return
        self.sessions += 1
        try:
            await socket.accept()
            await self.stream(socket)
        finally:
            self.sessions -= 1

    async def stream(self, socket):
        async def output(kind, **fields):
            await socket.send_json({"type": "response.output.delta", "kind": kind, **fields})

        first = await socket.receive_json()
        if first["type"] == "session.close":
            return
        self.require(
            first["type"] == "session.init"
            and "path" not in json.dumps(list(first["payload"].get("config", {}))),
            "bad opening",
        )
        self.openings.append(first["payload"])
        await socket.send_json({"type": "session.created", "session_id": "s1", "mode": "full_duplex"})
        while (event := await socket.receive_json())["type"] != "session.close":
            self.require(event["type"] == "input.append", "unknown event")
            given = event["input"]
            audio = np.frombuffer(base64.b64decode(given["audio"], validate=True), "<f4")
            self.require(len(audio) == 16_000 and np.abs(audio).max() <= 1, "not one second of float32")
            pcm = (audio * 32768).astype("<i2").tobytes()
            self.units.append(
                (
                    pcm,
                    [base64.b64decode(f, validate=True) for f in given.get("video_frames", [])],
                    given.get("force_listen", False),
                )
            )
            if self.fault:
                await socket.send_text(self.fault)
            elif self.quiet:
                continue
            elif given.get("force_listen") or not audio.any():
                await output("listen")
            else:
                await output("text", text="word ")
                for half in pieces(
                    resample(pcm, 16_000, 24_000), 24_000
                ):  # Outputs are not one to one with inputs.
                    await output(
                        "audio", audio=b64((np.frombuffer(half, "<i2") / 32768).astype("<f4").tobytes())
                    )
        await socket.send_json({"type": "session.closed", "session_id": "s1", "reason": "stopped"})


class Chat(StandIn):
    URL = "chat+http://127.0.0.1:{}/v1"

    def __init__(self, wav=False):
        super().__init__()
        self.wav, self.aborted, self.status = wav, asyncio.Event(), 200

    def routes(self):
        return [Route("/v1/chat/completions", self.complete, methods=["POST"])]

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
        self.require(body["model"] == "Qwen/Qwen3-Omni" and body["stream"] is True, "wrong model")
        self.require(len(urls["audio_url"]) <= 4 and len(urls["image_url"]) <= 8, "too many sounds or images")
        self.require(all(url.startswith("data:") for found in urls.values() for url in found), "not inline")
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
