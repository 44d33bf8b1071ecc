"""One call over WebRTC."""

import asyncio
import logging
import time
from collections import deque

import msgspec
from aiortc import RTCDataChannel, RTCSessionDescription
from msgspec.structs import replace

from duplex import effects as fx
from duplex.errors import CallError
from gateway.base.logs import current_call
from gateway.base.tasks import in_background, race
from gateway.dialects.base import Playout
from gateway.rtc import hooks, sdp
from gateway.rtc.ice import Ice
from gateway.rtc.tracks import add_track
from gateway.transports.webrtc.camera import Camera
from gateway.transports.webrtc.inbound import Inbound
from gateway.transports.webrtc.outbound import Outbound
from gateway.transports.websocket.resumable import ResumableSocket

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 15
# A live peer sends reports at least every few seconds, even when it is muted.
SILENCE_TIMEOUT_S = 12
MAX_UNSENT_BYTES = 4 << 20
MAX_UNREAD_MESSAGES = 256


class Peer:
    def __init__(self, held: ResumableSocket, ice: Ice, first: bytes | None = None) -> None:
        """`first` is a message that came with the offer."""
        self.call = call = held.call
        self._held, self._dialect = held, held.dialect
        self._ice = ice
        self._connection = ice.new_peer()
        self._inbound = Inbound(call)
        self._outbound = Outbound(call, self._announce)
        self._cameras: list[Camera] = []
        self._channel: RTCDataChannel | None = None
        # Events from before the channel opens. A peer that never opens one gets none.
        self._unsent: deque[str] = deque(maxlen=64)
        self._unread: asyncio.Queue[str | bytes] = asyncio.Queue(MAX_UNREAD_MESSAGES)
        self._connected = asyncio.Event()
        self._candidates = 0
        if first:
            self._unread.put_nowait(first)

    async def answer(self, offer: str) -> str:
        """If this raises, `close` is still due."""
        connection = self._connection
        connection.on("datachannel", self._on_channel)
        connection.on("connectionstatechange", self._on_state)
        audio = add_track(connection, self._outbound.track)
        hooks.take_packets(audio.receiver, self._inbound.on_audio_packet)
        usable = sdp.with_candidates_in_reach(offer, self._ice.can_reach)
        try:
            await connection.setRemoteDescription(RTCSessionDescription(usable, "offer"))
            answer = await connection.createAnswer()
        except Exception as error:  # aiortc's SDP parser fails with whatever it happens to hit.
            raise CallError(
                "invalid_offer", f"cannot use the offer: {error or type(error).__name__}"
            ) from error
        videos = [each.receiver for each in connection.getTransceivers() if each.kind == "video"]
        self._cameras = [Camera(receiver, self.call.stats, self.call.media) for receiver in videos]
        self._ice.bind(connection, offer)
        await connection.setLocalDescription(answer)
        if sdp.declines_video(offer, connection.localDescription.sdp):
            message = "The call has no video, because the offer has neither VP8 nor a known H.264 profile."
            log.warning(message, extra={"fields": {"call": self.call.id}})
            self.call.notify(fx.Notice("video_declined", message))
        return sdp.with_error_correction(sdp.with_less_video(connection.localDescription.sdp))

    async def trickle(self, fragment: str) -> None:
        if sdp.ice_names(fragment) - sdp.ice_names(self._connection.remoteDescription.sdp):
            raise CallError("ice_restart_unsupported", "this gateway cannot restart ICE; make a new call")
        candidates = sdp.candidates(fragment)
        self._candidates += len(candidates)
        if self._candidates > sdp.MAX_CANDIDATES:
            raise CallError("too_many_candidates", f"at most {sdp.MAX_CANDIDATES} candidates may be trickled")
        for candidate in candidates:
            if self._ice.can_reach(candidate.ip):
                await self._connection.addIceCandidate(candidate)

    def deliver(self, update: fx.ClientUpdate) -> None:
        """Audio goes on the track, and all else on the data channel."""
        self._outbound.take(update)
        if isinstance(update, fx.Speech):
            update = replace(update, pcm=b"")
        elif isinstance(update, fx.Silence):
            update = replace(update, duration_s=0)
        elif isinstance(update, fx.UnitReport):
            update = self._outbound.add_to(update)
        self._send(update)

    async def run(self) -> None:
        current_call.set(self.call.names)
        cameras = [camera.watch(self._inbound.see) for camera in self._cameras]
        try:
            async with in_background(*cameras, self._read(), self._while_connected()):
                await self._write()
        finally:
            self.call.end("connection_lost")
            await self.close()

    async def close(self) -> None:
        await self._connection.close()

    def _on_state(self) -> None:
        if self._connection.connectionState == "connected":
            self._connected.set()
            self.call.state.is_connected = True
        elif self._connection.connectionState in ("failed", "closed"):
            # Only the peer's own goodbye closes a connection while its call goes on.
            self.call.end("hung_up" if self._connection.connectionState == "closed" else "connection_lost")

    def _on_channel(self, channel: RTCDataChannel) -> None:
        # Clients name it "oai-events", but any first channel will do.
        if self._channel is None or channel.label == "oai-events":
            self._channel = channel
            channel.on("message", self._on_message)
            while self._unsent:
                self._send_text(self._unsent.popleft())

    def _on_message(self, text: str | bytes) -> None:
        if self._unread.full():
            self.call.fail("rate_limit_exceeded", "events arrive faster than they can be handled")
        else:
            self._unread.put_nowait(text)

    async def _while_connected(self) -> None:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await self._connected.wait()
        except TimeoutError:
            self.call.end("connect_timeout")
            return
        await race(self._outbound.play(), self._inbound.keep_time(), self._until_vanished())
        self.call.end("connection_lost")

    async def _until_vanished(self) -> None:
        packets, heard_at = 0, time.monotonic()
        while time.monotonic() - heard_at < SILENCE_TIMEOUT_S:
            await asyncio.sleep(SILENCE_TIMEOUT_S / 6)
            if self._inbound.heard_at > heard_at:
                heard_at = self._inbound.heard_at
                continue
            reports = (await self._connection.getStats()).values()
            received = sum(report.packetsReceived for report in reports if report.type == "transport")
            if received != packets:
                packets, heard_at = received, time.monotonic()

    async def _read(self) -> None:
        while True:
            await self._held.read_from_peer(await self._unread.get())

    async def _write(self) -> None:
        while not isinstance(update := await self.call.next_update(), fx.Ended):
            self.deliver(update)
        if update.reason == "client_closed":
            await self._outbound.played_out()
        self._send(update)
        await asyncio.sleep(0.1 if self._channel else 0)  # Time for the last events to leave.

    def _announce(self, playout: Playout) -> None:
        self._send(playout)
        self.call.side_channels.share(playout)

    def _send(self, update: fx.ClientUpdate) -> None:
        fitted = [
            self._send_text(msgspec.json.encode(each).decode()) for each in self._dialect.encode(update)
        ]
        if all(fitted) or isinstance(update, fx.Notice):
            return
        if isinstance(update, fx.UnitReport) and update.composite:
            self._send(replace(update, composite=None))
        elif isinstance(update, fx.UnitReport) and update.base:
            self._send(replace(update, base=None))
        else:
            self._send(fx.Notice("event_too_large", "An event did not fit the data channel."))

    def _send_text(self, text: str) -> bool:
        """False if it is larger than the peer has said that it takes."""
        if self._channel is None:
            self._unsent.append(text)
        elif self._channel.bufferedAmount > MAX_UNSENT_BYTES:
            self.call.end("slow_client")
        elif self._channel.readyState == "open":
            try:
                self._channel.send(text)
            except (TypeError, ValueError):
                return False
        return True
