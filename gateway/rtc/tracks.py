"""Tracks that carry packets which are already encoded, so that aiortc runs no encoder thread."""

import asyncio
from fractions import Fraction
from typing import Any

import av
from aiortc import MediaStreamTrack, RTCPeerConnection, RTCRtpSender, RTCRtpTransceiver


class PacketTrack(MediaStreamTrack):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self._time_base = Fraction(1, 48_000 if kind == "audio" else 90_000)
        # It fills only while the connection is not up; old media is then worthless.
        self._packets: asyncio.Queue[av.Packet[Any]] = asyncio.Queue(100)

    def push(self, payload: bytes, time_s: float) -> None:
        packet = av.Packet(payload)
        packet.pts, packet.time_base = round(time_s / self._time_base), self._time_base
        if self._packets.full():
            self._packets.get_nowait()
        self._packets.put_nowait(packet)

    async def recv(self) -> "av.Packet[Any]":
        return await self._packets.get()


def add_track(peer: RTCPeerConnection, track: PacketTrack, direction: str = "sendrecv") -> RTCRtpTransceiver:
    """Audio is Opus and video is VP8."""
    transceiver = peer.addTransceiver(track, direction)
    codecs = RTCRtpSender.getCapabilities(track.kind).codecs
    transceiver.setCodecPreferences(
        [c for c in codecs if c.mimeType in ("audio/opus", "video/VP8", "video/rtx")]
    )
    return transceiver
