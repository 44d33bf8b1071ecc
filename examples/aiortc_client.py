"""Plays a file into the gateway with plain aiortc, and records the first reply to reply.wav.

python examples/aiortc_client.py examples/question.mp4 [http://127.0.0.1:8000]
"""

import asyncio
import json
import sys

import httpx
from aiortc import RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.contrib.media import MediaPlayer, MediaRecorder


async def main(file, url="http://127.0.0.1:8000"):
    peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))  # Otherwise aiortc asks a public STUN server.
    player, recorder, played = MediaPlayer(file), MediaRecorder("reply.wav"), asyncio.Event()
    peer.addTransceiver(player.audio)
    peer.addTransceiver(player.video, "sendonly")
    peer.on("track", recorder.addTrack)

    @peer.createDataChannel("oai-events").on("message")
    def on_event(text):
        event = json.loads(text)
        if event["type"] == "response.output_audio_transcript.done":
            print(event["transcript"])
        elif event["type"] == "output_audio_buffer.stopped":
            played.set()

    try:
        await peer.setLocalDescription(await peer.createOffer())
        async with httpx.AsyncClient() as http:
            offer, headers = peer.localDescription.sdp, {"Content-Type": "application/sdp"}
            answer = await http.post(f"{url}/v1/realtime/calls", content=offer, headers=headers)
        await peer.setRemoteDescription(RTCSessionDescription(answer.raise_for_status().text, "answer"))
        await recorder.start()
        async with asyncio.timeout(60):
            await played.wait()
    finally:
        await recorder.stop()
        await peer.close()


asyncio.run(main(*sys.argv[1:]))
