"""Pipecat as a pass-through, at its cheapest: no RTVI or turn tracking, and no deflate.

Where a call has them, it runs its own Silero and decodes the frames. It tiles nothing and has no worker.

It runs in the peers' environment and speaks just enough of the gateway's routes for the same client.
"""

import asyncio
import collections
import io
import sys

import aioice.ice
import msgspec
import pybase64
import uvicorn
from fastapi import FastAPI, Request, Response, WebSocket
from loguru import logger
from PIL import Image
from pipecat.audio.utils import create_stream_resampler
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import (
    InputAudioRawFrame,
    InputImageRawFrame,
    OutputAudioRawFrame,
    VADUserStartedSpeakingFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.audio.vad_processor import VADProcessor
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.serializers.base_serializer import FrameSerializer
from pipecat.transports.base_transport import TransportParams
from pipecat.transports.smallwebrtc.connection import SmallWebRTCConnection
from pipecat.transports.smallwebrtc.transport import SmallWebRTCTransport
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport
from pipecat.workers.runner import WorkerRunner

AUDIO = {"audio_in_enabled": True, "audio_out_enabled": True, "audio_out_10ms_chunks": 10}
app, calls, seen = FastAPI(), set(), collections.Counter()


class Appends(FrameSerializer):
    def __init__(self, rate):
        super().__init__()
        self._rate = rate
        self._resampler = create_stream_resampler()

    async def serialize(self, frame):
        if not isinstance(frame, OutputAudioRawFrame):
            return None
        return msgspec.json.encode({"type": "response.output_audio.delta", "delta": frame.audio}).decode()

    async def deserialize(self, data):
        message = msgspec.json.decode(data)
        if "image" in message:
            picture = Image.open(io.BytesIO(pybase64.b64decode(message["image"])))
            return InputImageRawFrame(picture.tobytes(), picture.size, "RGB")
        audio = pybase64.b64decode(message.get("audio", ""))
        audio = audio and await self._resampler.resample(audio, self._rate, 16_000)
        return InputAudioRawFrame(audio, 16_000, 1) if audio else None


class PassThrough(FrameProcessor):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, InputAudioRawFrame):
            await self.push_frame(OutputAudioRawFrame(frame.audio, frame.sample_rate, 1))
        elif isinstance(frame, InputImageRawFrame):
            seen["frames"] += 1
        else:
            seen["turns"] += isinstance(frame, VADUserStartedSpeakingFrame)
            await self.push_frame(frame, direction)


async def run(transport, detects):
    detector = [VADProcessor(vad_analyzer=SileroVADAnalyzer())] if detects else []
    worker = PipelineWorker(
        Pipeline([transport.input(), *detector, PassThrough(), transport.output()]),
        params=PipelineParams(audio_in_sample_rate=16_000, audio_out_sample_rate=24_000),
        enable_rtvi=False,
        enable_turn_tracking=False,
        idle_timeout_secs=None,
    )

    @transport.event_handler("on_client_disconnected")
    async def end(*_):
        await worker.cancel()

    await WorkerRunner(handle_sigint=False).run(worker)


@app.websocket("/v1/realtime")
async def websocket(socket: WebSocket, rate: int, detects: bool):
    await socket.accept()
    settings = FastAPIWebsocketParams(serializer=Appends(rate), **AUDIO)
    await run(FastAPIWebsocketTransport(socket, settings), detects)


@app.post("/v1/realtime/calls")
async def webrtc(request: Request):
    connection = SmallWebRTCConnection(ice_servers=[])
    await connection.initialize((await request.body()).decode(), "offer")
    transport = SmallWebRTCTransport(connection, TransportParams(video_in_enabled=True, **AUDIO))

    @transport.event_handler("on_client_connected")
    async def watch(*_):
        await transport.capture_participant_video(framerate=5)

    calls.add(asyncio.create_task(run(transport, request.headers["detects"] == "1")))
    return Response(connection.get_answer()["sdp"], 201)


@app.get("/seen")
async def counts():
    return seen


logger.remove()
aioice.ice.get_host_addresses = lambda **_: ["127.0.0.1"]
uvicorn.run(
    app, port=int(sys.argv[1]), ws="websockets-sansio", ws_per_message_deflate=False, log_level="error"
)
