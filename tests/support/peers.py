"""WebRTC clients on loopback."""

import asyncio
import time
from contextlib import asynccontextmanager

import av
import httpx
import numpy as np
from aiortc import AudioStreamTrack, RTCRtpSender, RTCSessionDescription, VideoStreamTrack

from gateway.base.tasks import in_background
from gateway.client.script import AudioStep, FrameStep
from gateway.client.webrtc import webrtc_transport
from gateway.rtc.ice import Ice
from tests.support.clients import Client
from tests.support.media import pieces

SDP = {"Content-Type": "application/sdp"}


class LineClient(Client):
    """The project's own WebRTC client, with the helpers of the WebSocket one."""

    def __init__(self, transport):
        self.transport, self.events, self.sent = transport, [], 0

    async def send(self, type, **fields):
        await self.transport.send({"type": type, **fields})

    async def next(self, *types, timeout_s=30):
        async with asyncio.timeout(timeout_s):
            while event := await self.transport.receive():
                self.events.append(event)
                if event["type"] in types:
                    return event
        return None

    async def append(self, data, **_):
        started = time.monotonic()
        for count, piece in enumerate(pieces(data, 640), 1):
            await asyncio.sleep(started + count / 50 - time.monotonic())
            await self.transport.play(AudioStep(0, piece))
            self.sent += 320

    async def frame(self, image):
        await self.transport.play(FrameStep(0, image, self.sent))


@asynccontextmanager
async def rtc_client(server, api_key=None, first="session.created"):
    async with (
        httpx.AsyncClient(timeout=30) as http,
        webrtc_transport(server.http, api_key, http) as transport,
    ):
        call = LineClient(transport)
        if first:
            await call.next(first)
        yield call


class Red(VideoStreamTrack):
    async def recv(self):
        frame = av.VideoFrame.from_ndarray(np.full((120, 160, 3), (255, 0, 0), np.uint8), "rgb24")
        frame.pts, frame.time_base = await self.next_timestamp()
        return frame


class Beep(AudioStreamTrack):
    async def recv(self):
        frame = await super().recv()
        frame.planes[0].update((np.sin(np.arange(frame.samples) * np.pi / 8) * 9000).astype("<i2").tobytes())
        return frame


@asynccontextmanager
async def stock_peer(video=None, on_event=None):
    """aiortc as people use it, with its own codecs and jitter buffer. Only `on_event` adds a data channel."""
    ice = Ice("127.0.0.1")
    peer = ice.new_peer()
    peer.heard = []
    audio = peer.addTransceiver(Beep())
    if video:
        codecs = RTCRtpSender.getCapabilities("video").codecs
        peer.addTransceiver(Red(), "sendonly").setCodecPreferences([c for c in codecs if c.mimeType == video])
    if on_event:
        peer.createDataChannel("oai-events").on("message", on_event)
    ice.bind(peer)

    async def listen():
        while not audio.receiver.track:
            await asyncio.sleep(0.01)
        while True:
            try:
                peer.heard.append(np.abs((await audio.receiver.track.recv()).to_ndarray()).max())
            except Exception:
                return

    try:
        await peer.setLocalDescription(await peer.createOffer())
        async with in_background(listen()):
            yield peer
    finally:
        await peer.close()


async def accept(peer, answer):
    await peer.setRemoteDescription(RTCSessionDescription(answer, "answer"))
