"""The least that a server on the gateway's libraries can do: receive the input, and decode it."""

import sys

import msgspec
import simplejpeg
import uvicorn
from aiortc import RTCSessionDescription
from starlette.requests import Request
from starlette.responses import Response

from duplex_codecs.opus import OpusDecoder
from duplex_codecs.video import VideoDecoder
from gateway.rtc import hooks
from gateway.rtc.ice import Ice


class Append(msgspec.Struct):
    audio: bytes = b""
    image: bytes = b""


async def app(scope, receive, send):
    if scope["type"] == "http":
        await Response(await answer(await Request(scope, receive).body()), 201)(scope, receive, send)
        return
    await send({"type": "websocket.accept"})
    while (message := await receive())["type"] != "websocket.disconnect":
        if image := decoder.decode(message.get("text") or "{}").image:
            simplejpeg.decode_jpeg(image, fastdct=True, fastupsample=True)


async def answer(offer):
    peers.append(peer := ice.new_peer())
    opus, video = OpusDecoder(16_000), VideoDecoder()
    microphone, camera = (peer.addTransceiver(kind, "recvonly").receiver for kind in ("audio", "video"))
    hooks.take_packets(microphone, lambda packet: opus.decode(packet.payload))
    hooks.take_frames(camera, lambda codec, frame, _: video.decode(codec, frame), lambda _: None)
    await peer.setRemoteDescription(RTCSessionDescription(offer.decode(), "offer"))
    ice.bind(peer)
    await peer.setLocalDescription(await peer.createAnswer())
    return peer.localDescription.sdp


decoder, ice, peers = msgspec.json.Decoder(Append), Ice("127.0.0.1"), []
uvicorn.run(
    app,
    port=int(sys.argv[1]),
    ws="websockets-sansio",
    ws_per_message_deflate=False,
    lifespan="off",
    log_level="error",
)
