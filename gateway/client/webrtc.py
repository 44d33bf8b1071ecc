"""A client's call over WebRTC."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from fractions import Fraction
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

import av
import httpx
import msgspec
import pybase64
from aiortc import RTCSessionDescription
from aiortc.rtp import RtpPacket

from duplex.timeline import RATE
from duplex_codecs import EncodedPicture
from duplex_codecs.opus import OpusDecoder, OpusEncoder, duration_s
from gateway.base.errors import UserError
from gateway.base.network import address_towards
from gateway.client.dialects import Message, OpenAIClientDialect
from gateway.client.script import AudioStep, ControlStep, FrameStep, Step
from gateway.client.transport import REPLY_RATE, endpoint, unreachable
from gateway.rtc import hooks
from gateway.rtc.ice import Ice
from gateway.rtc.tracks import PacketTrack, add_track

CONNECT_TIMEOUT_S = 15
PACKET_BYTES = 2 * RATE // 50
# Packets made in advance cannot answer a request for a keyframe, so keyframes come often.
KEYFRAME_EVERY = 10


class Rtp(NamedTuple):
    kind: str
    time_s: float
    payload: bytes


class Packetiser:
    """Steps to Opus and VP8."""

    def __init__(self) -> None:
        self._opus = OpusEncoder(RATE)
        self._vp8: av.VideoCodecContext | None = None
        self._pcm = b""
        self._packets = 0

    def packets(self, step: AudioStep | FrameStep) -> list[Rtp]:
        if isinstance(step, FrameStep):
            return self._picture(step)
        packets, self._pcm = [], self._pcm + step.pcm
        while len(self._pcm) >= PACKET_BYTES:
            packets.append(Rtp("audio", self._packets / 50, self._opus.encode(self._pcm[:PACKET_BYTES])))
            self._pcm, self._packets = self._pcm[PACKET_BYTES:], self._packets + 1
        return packets

    def _picture(self, step: FrameStep) -> list[Rtp]:
        picture = EncodedPicture(step.image)
        if self._vp8 is None:
            self._vp8 = vp8 = av.CodecContext.create("libvpx", "w")
            vp8.width, vp8.height = picture.size
            vp8.pix_fmt, vp8.time_base, vp8.framerate = "yuv420p", Fraction(1, RATE), Fraction(5)
            vp8.bit_rate, vp8.gop_size = 400_000, KEYFRAME_EVERY
            vp8.options = {"deadline": "realtime", "lag-in-frames": "0", "cpu-used": "-6"}
        frame = av.VideoFrame.from_ndarray(
            picture.pixels((self._vp8.width, self._vp8.height)).copy(), "rgb24"
        )
        frame.pts, frame.time_base = step.at, Fraction(1, RATE)
        return [Rtp("video", step.at / RATE, bytes(packet)) for packet in self._vp8.encode(frame)]


class WebRtcTransport:
    """Speech from the audio track is handed on as if it had come in delta events."""

    media_lag_s = 0.1

    def __init__(self, ice: Ice, decodes: bool) -> None:
        self._decodes = decodes
        self.connection = ice.new_peer()
        self.opened = asyncio.Event()
        self.location = ""
        self.lost_s = 0.0
        self._sequence: int | None = None
        self._tracks = {kind: PacketTrack(kind) for kind in ("audio", "video")}
        self._packetiser = Packetiser()
        self._opus = OpusDecoder(REPLY_RATE)
        self._received: asyncio.Queue[Message | None] = asyncio.Queue(10_000)
        hooks.take_packets(add_track(self.connection, self._tracks["audio"]).receiver, self._on_packet)
        add_track(self.connection, self._tracks["video"], "sendonly")
        self._channel = self.connection.createDataChannel("oai-events")
        self._channel.on("open", self.opened.set)
        self._channel.on("message", lambda text: self._put(msgspec.json.decode(text)))
        self.connection.on("connectionstatechange", self._on_state)

    async def send(self, message: Message | bytes) -> None:
        if self._channel.readyState == "open":
            self._channel.send(
                (message if isinstance(message, bytes) else msgspec.json.encode(message)).decode()
            )

    async def play(self, step: Step) -> None:
        if isinstance(step, ControlStep):
            for message in OpenAIClientDialect().messages(step):
                await self.send(message)
        else:
            for packet in self._packetiser.packets(step):
                self.push(packet)

    def push(self, packet: Rtp) -> None:
        self._tracks[packet.kind].push(packet.payload, packet.time_s)

    async def receive(self) -> Message | None:
        return await self._received.get()

    def _on_packet(self, packet: RtpPacket) -> None:
        pcm = self._opus.decode(packet.payload) if self._decodes else b""
        if self._sequence is not None:
            skipped = (packet.sequence_number - self._sequence - 1 + 2**15) % 2**16 - 2**15
            self.lost_s += skipped * duration_s(packet.payload)  # One that comes late takes its share back.
        self._sequence = packet.sequence_number
        if pcm.strip(b"\0"):
            delta = pybase64.b64encode_as_string(pcm)
            self._put({"type": "response.output_audio.delta", "delta": delta})

    def _on_state(self) -> None:
        if self.connection.connectionState in ("failed", "closed"):
            self._put(None)

    def _put(self, message: Message | None) -> None:
        if self._received.full():
            self._received.get_nowait()
        self._received.put_nowait(message)


@asynccontextmanager
async def webrtc_transport(
    url: str, api_key: str | None, http: httpx.AsyncClient, decodes: bool = True
) -> AsyncIterator[WebRtcTransport]:
    url = endpoint(url, "http", "/calls")
    headers = {"Content-Type": "application/sdp"} | (
        {"Authorization": f"Bearer {api_key}"} if api_key else {}
    )
    try:
        ice = Ice(address_towards(urlsplit(url).hostname or ""))
    except OSError as error:
        raise unreachable(url, error) from error
    transport = WebRtcTransport(ice, decodes)
    try:
        ice.bind(transport.connection)
        await transport.connection.setLocalDescription(await transport.connection.createOffer())
        try:
            response = await http.post(
                url, content=transport.connection.localDescription.sdp, headers=headers
            )
        except httpx.HTTPError as error:
            raise unreachable(url, error) from error
        if response.status_code != 201:
            raise UserError(f"the call was refused with HTTP {response.status_code}: {_cause(response)}")
        transport.location = urlsplit(urljoin(url, response.headers.get("Location", ""))).path
        await transport.connection.setRemoteDescription(RTCSessionDescription(response.text, "answer"))
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await transport.opened.wait()
        except TimeoutError:
            raise UserError(
                "WebRTC could not connect: open the gateway's UDP ports or use --transport ws"
            ) from None
        yield transport
    finally:
        await transport.connection.close()


def _cause(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])[:300]
    except (ValueError, KeyError, TypeError):
        return "it is not a gateway; check --url"
