"""Every use of aiortc's and aioice's private parts. Both are pinned, and each hook has a test."""

import asyncio
import dataclasses
import math
import socket
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from aioice import ice
from aioice.candidate import Candidate, candidate_foundation, candidate_priority
from aiortc import RTCPeerConnection, RTCRtpCodecParameters, RTCRtpReceiver
from aiortc.codecs import CODECS
from aiortc.jitterbuffer import JitterFrame
from aiortc.rate import AimdRateControl, BandwidthUsage
from aiortc.rtcrtpreceiver import StreamStatistics
from aiortc.rtp import RtpPacket

from duplex_codecs.opus import CLOCK_RATE as OPUS_CLOCK_RATE

SERVER_WAIT_S = 1
RECEIVE_BUFFER_BYTES = 1 << 20
MAX_UNREAD_DATAGRAMS = 2000
KEYFRAME_RETRY_S = 1.0
# In bits a second. The first is what browsers start a call with.
ASSUMED_BITRATE, ASSUMED_BITRATE_WHEN_CONGESTED = 300_000, 100_000


def bind(
    peer: RTCPeerConnection,
    open_sockets: Callable[[], Sequence[socket.socket]],
    public_ip: str | None,
    local_peer: tuple[str, int] | None = None,
) -> None:
    """Make ICE use these sockets. By itself aioice takes a random port on every interface except loopback.

    `local_peer` gets one more, on its own address. That one is connected to it, so the system lets in no
    one else. Call this just before `setLocalDescription`.
    """
    transports = [transceiver.receiver.transport for transceiver in peer.getTransceivers()]
    transports += [peer.sctp.transport] if peer.sctp else []
    for transport in set(transports):
        connection: Any = transport.transport._connection
        connection.get_component_candidates = partial(
            _gather, connection, open_sockets, public_ip, local_peer
        )


@cache
def accept_more_h264() -> None:
    """aiortc lists only what its encoder makes. Cameras send Main and High, which FFmpeg decodes too."""
    listed = CODECS["video"][-2]
    profiles = [(profile, mode) for profile in ("4d001f", "64001f", "640c1f") for mode in "10"]
    for number, (profile, mode) in enumerate([*profiles, ("42001f", "0"), ("42e01f", "0")], 110):
        parameters = listed.parameters | {"profile-level-id": profile, "packetization-mode": mode}
        CODECS["video"].append(dataclasses.replace(listed, payloadType=number, parameters=parameters))


class _BoundedProtocol(ice.StunProtocol):
    def datagram_received(self, data: bytes | str, addr: tuple[Any, ...]) -> None:
        # aioice's queue has no bound, so a datagram is dropped when it is this long.
        if self.receiver._queue.qsize() < MAX_UNREAD_DATAGRAMS:
            super().datagram_received(data, addr)


async def _gather(
    connection: ice.Connection,
    open_sockets: Callable[[], Sequence[socket.socket]],
    public_ip: str | None,
    local_peer: tuple[str, int] | None,
    component: int,
    addresses: list[str],
) -> list[Candidate]:
    async def listen(announced: str | None, **where: Any) -> ice.StunProtocol:
        transport, protocol = await asyncio.get_running_loop().create_datagram_endpoint(
            lambda: _BoundedProtocol(connection), **where
        )
        bound = transport.get_extra_info("socket")
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
        address, port = bound.getsockname()[:2]
        foundation = candidate_foundation("host", "udp", address)
        priority = candidate_priority(component, "host")
        protocol.local_candidate = Candidate(
            foundation, component, "udp", priority, announced or address, port, "host"
        )
        connection._protocols.append(protocol)
        return protocol

    protocols = [await listen(public_ip, sock=bound) for bound in open_sockets()]
    private = (
        [await listen(None, local_addr=(local_peer[0], 0), remote_addr=local_peer)] if local_peer else []
    )

    async def reflexive(protocol: ice.StunProtocol) -> list[Candidate]:
        assert connection.stun_server
        async with asyncio.timeout(SERVER_WAIT_S):
            return [(await ice.server_reflexive_candidate(protocol, connection.stun_server))[0]]

    # With no addresses, aioice's own method gathers only the TURN relay.
    relayed = ice.Connection.get_component_candidates(connection, component, [], timeout=SERVER_WAIT_S)
    asking = [
        protocol for protocol in protocols if connection.stun_server and "." in protocol.local_candidate.host
    ]
    found = await asyncio.gather(relayed, *map(reflexive, asking), return_exceptions=True)
    extra = [candidate for result in found if isinstance(result, list) for candidate in result]
    return [protocol.local_candidate for protocol in protocols + private] + extra


def take_packets(receiver: RTCRtpReceiver, take: Callable[[RtpPacket], None]) -> None:
    """Give each packet to `take`, on the event loop.

    This skips a decoder thread, and a jitter buffer whose delay never recovers from a loss.
    """
    streams: dict[int, StreamStatistics] = receiver._RTCRtpReceiver__remote_streams  # type: ignore[attr-defined]

    async def handle(packet: RtpPacket, arrival_time_ms: int) -> None:
        if not streams:
            receiver._handle_disconnect()  # Ends the idle decoder thread.
            streams[packet.ssrc] = StreamStatistics(OPUS_CLOCK_RATE)
        # A browser adds error correction only once our reports tell it of losses.
        if statistics := streams.get(packet.ssrc):
            statistics.add(packet)
        take(packet)

    receiver._handle_rtp_packet = handle  # type: ignore[method-assign]


class _RateControl(AimdRateControl):
    def update(
        self, bandwidth_usage: BandwidthUsage, estimated_throughput: int | None, now_ms: int
    ) -> int | None:
        is_congested = bandwidth_usage == BandwidthUsage.OVERUSING
        least = ASSUMED_BITRATE_WHEN_CONGESTED if is_congested else ASSUMED_BITRATE
        return super().update(bandwidth_usage, max(estimated_throughput or 0, least), now_ms)


def leave_room_for_motion(receiver: RTCRtpReceiver) -> None:
    """aiortc takes what a stream uses for what its link can carry, and tells the sender so.

    A still scene uses very little, so a browser would drop the very frames in which something appears.
    """
    receiver._RTCRtpReceiver__remote_bitrate_estimator.rate_control = _RateControl()  # type: ignore[attr-defined]


class _FrameSink:
    """Stands in for the unbounded queue of aiortc's decoder thread, which ends as soon as it reads it."""

    def __init__(self, take: Callable[[str, bytes, int], None]) -> None:
        self._take = take

    def get(self) -> None:
        return None

    def put(self, entry: tuple[RTCRtpCodecParameters, JitterFrame] | None) -> None:
        if entry:
            self._take(entry[0].name.lower(), entry[1].data, entry[1].timestamp)


def take_frames(
    receiver: RTCRtpReceiver, take: Callable[[str, bytes, int], None], count_bytes: Callable[[int], None]
) -> Callable[[bool], None]:
    """Give each whole video frame's codec, data and timestamp to `take`, on the event loop.

    Tell the result whether each gave an image. After one that did not, or when packets bring none for a
    while, the sender is asked for a keyframe.
    """
    original = receiver._handle_rtp_packet
    asked_at = -math.inf
    needed_at: float | None = None

    async def handle(packet: RtpPacket, arrival_time_ms: int) -> None:
        nonlocal asked_at, needed_at
        count_bytes(len(packet.payload))
        now = time.monotonic()
        needed_at = now + KEYFRAME_RETRY_S if needed_at is None else needed_at
        if now >= max(needed_at, asked_at + KEYFRAME_RETRY_S):
            asked_at, needed_at = now, None
            await receiver._send_rtcp_pli(packet.ssrc)
        await original(packet, arrival_time_ms)

    def feedback(decoded: bool) -> None:
        nonlocal needed_at
        # One good image after a bad one does not mend the stream.
        needed_at = None if decoded and needed_at != 0 else 0

    receiver._handle_rtp_packet = handle  # type: ignore[method-assign]
    receiver._RTCRtpReceiver__decoder_queue = _FrameSink(take)  # type: ignore[attr-defined]
    return feedback
