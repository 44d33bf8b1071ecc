import asyncio
import gc
import threading
import wave
from types import SimpleNamespace

import httpx
import psutil
import pytest
from aiortc.rtp import RtpPacket

from gateway.base.metrics import Metrics
from gateway.base.tasks import in_background
from gateway.calls.stats import CallStats
from gateway.rtc import hooks
from gateway.rtc.ice import Ice
from gateway.transports.webrtc import camera
from gateway.transports.webrtc import peer as server_peer
from tests.support.media import near, opened, rms, shape_image, silence, solid, speech, tone, write_media
from tests.support.models import Answerer, Witness
from tests.support.peers import SDP, accept, rtc_client, stock_peer
from tests.support.servers import command, gateway_for, run, until


async def connect(server, peer):
    async with httpx.AsyncClient(timeout=30) as http:
        await accept(
            peer,
            (
                await http.post(
                    f"{server.http}/v1/realtime/calls", content=peer.localDescription.sdp, headers=SDP
                )
            ).text,
        )


def intercept(sender, drop):
    """Lose the RTP packets of `sender` for which `drop(count)` holds."""
    transport, send, count = sender.transport, sender.transport._send_rtp, 0

    async def lossy(data):
        nonlocal count
        if data[8:12] == sender._ssrc.to_bytes(4, "big") and not 200 <= data[1] <= 207:
            count += 1
            if drop(count):
                return
        await send(data)

    transport._send_rtp = lossy


@pytest.mark.parametrize("codec", ["video/VP8", "video/H264"])
async def test_video_reaches_the_model_although_its_first_keyframe_is_lost(codec):
    model = Witness()
    async with gateway_for(model) as server, stock_peer(codec) as peer:
        await connect(server, peer)
        intercept(peer.getSenders()[1], lambda count: count <= 5)
        await until(lambda: any(unit.composite for unit in model.units))
        assert not [thread for thread in threading.enumerate() if thread.name == "audio-decoder"][
            1:
        ]  # One is the client's.
    unit = model.units[-1]
    assert near(opened(unit.base).getpixel((80, 60)), (255, 0, 0), 25) and rms(unit.pcm) > 3000


async def test_lost_and_muted_audio_keeps_its_length():
    model = Witness()
    async with gateway_for(model) as server, rtc_client(server) as call:
        intercept(
            call.transport.connection.getSenders()[0], lambda count: count % 25 == 0 or 30 < count < 100
        )
        await call.append(tone(0.2) + silence(2) + tone(0.2) + silence(1.2))
        await until(lambda: len(model.units) >= 3)
    heard = b"".join(unit.pcm for unit in model.units)
    loud = [at for at in range(0, len(heard), 640) if rms(heard[at : at + 640]) > 3000]
    assert (loud[-1] - loud[0]) / 32_000 == pytest.approx(2.38, abs=0.05)


async def test_a_reply_plays_to_its_end_before_a_close():
    async with gateway_for(Answerer()) as server, rtc_client(server) as call:
        await call.send("response.create")
        await call.send("session.close")
        await call.next("session.closed")
    kinds = [event["type"] for event in call.events]
    assert (
        kinds.index("output_audio_buffer.started")
        < kinds.index("output_audio_buffer.stopped")
        > kinds.index("response.done")
    )
    loud = [at for at in range(0, len(call.audio()), 480) if rms(call.audio()[at : at + 480]) > 3000]
    assert len(loud) == pytest.approx(200, abs=1)


class LongWinded(Answerer):
    def respond(self, prompt):
        self.prompts.append(prompt)
        yield from ({"audio": tone(0.5, 24_000, level=0.05), "text": f" {n}."} for n in range(40))


@pytest.mark.parametrize("by", ["event", "speech"])
async def test_an_interrupt_silences_a_finished_reply_and_cuts_it_where_it_was_without_acks(by):
    async with gateway_for(LongWinded()) as server, rtc_client(server) as call:
        await call.send("response.create")
        item = (await call.next("response.done"))["response"]["output"][0]
        while len(call.audio()) < 48_000:
            await call.next("response.output_audio.delta")
        async with in_background(
            call.send("output_audio_buffer.clear") if by == "event" else call.append(speech("stop"))
        ):
            await call.next("output_audio_buffer.cleared")
        played_s = len(call.audio()) / 48_000
        await asyncio.sleep(0.3)
        await call.send("conversation.item.retrieve", item_id=item["id"])
        heard = (await call.next("conversation.item.retrieved"))["item"]["content"][0]["transcript"]
    assert rms(call.audio()[round(24_000 * (played_s + 0.1)) * 2 :]) < 30
    assert abs(len(heard.split()) - played_s / 0.5) <= 1.2


async def test_truncating_a_reply_that_is_still_playing_clears_it_once():
    async with gateway_for(LongWinded()) as server, rtc_client(server) as call:
        await call.send("response.create")
        item = (await call.next("response.done"))["response"]["output"][0]
        await call.send("conversation.item.truncate", item_id=item["id"], content_index=0, audio_end_ms=100)
        await call.next("output_audio_buffer.cleared")
        await call.send("output_audio_buffer.clear")
        await call.finish()
    assert len(call.all("output_audio_buffer.cleared")) == 1 and len(call.audio()) < 10 * 48_000


async def test_video_is_drained_while_waiting_in_line():
    model = Witness()
    async with (
        gateway_for(model, slots=1) as server,
        rtc_client(server) as first,
        rtc_client(server, first="session.queued") as second,
    ):
        for _ in range(5):
            await second.frame(solid("blue", (1280, 720)))
            await second.append(silence(0.1))
        waiting = list(server.registry.calls.values())[1]
        assert not waiting.state.pending.held
        await first.send("session.close")
        await second.next("session.created")


async def test_every_way_of_ending_returns_everything_to_baseline(monkeypatch):
    monkeypatch.setattr(server_peer, "SILENCE_TIMEOUT_S", 2)

    async def cycle(server, http, ending):
        async with stock_peer("video/VP8") as peer:
            response = await http.post(
                f"{server.http}/v1/realtime/calls", content=peer.localDescription.sdp, headers=SDP
            )
            call_id = response.headers["location"].rpartition("/")[2]
            if ending != "never completed":
                await accept(peer, response.text)
                await until(lambda: peer.connectionState == "connected")
                await asyncio.sleep(0.2)
            if ending == "vanished":
                peer.getSenders()[0].transport.transport._send = lambda data: asyncio.sleep(0)
                await until(lambda: call_id not in server.registry.calls)
        return call_id

    def held():
        gc.collect()
        threads = [
            t for t in threading.enumerate() if not t.name.startswith("asyncio_")
        ]  # Those are a bounded pool.
        return len(asyncio.all_tasks()), len(threads), len(psutil.Process().net_connections("udp"))

    async with gateway_for(Witness()) as server, httpx.AsyncClient(timeout=30) as http:
        await asyncio.sleep(0.3)
        baseline = held()
        for endings in [["clean", "vanished"] * 7] * 5 + [["never completed"] * 17] * 2:
            if "never completed" in endings:  # On a busy machine, the other peers may take longer to connect.
                monkeypatch.setattr(server_peer, "CONNECT_TIMEOUT_S", 4)
            async with asyncio.TaskGroup() as cycles:
                for ending in endings:
                    cycles.create_task(cycle(server, http, ending))
        await until(lambda: not server.registry.calls and server.worker.calls == 0)
        await until(lambda: all(now <= before for now, before in zip(held(), baseline, strict=True)))
        assert (await server.registry.pool.store.groups())[""].busy == 0


async def test_undecoded_frames_are_bounded_and_a_loss_asks_for_one_keyframe():
    peer = Ice("127.0.0.1").new_peer()
    receiver, asked = peer.addTransceiver("video").receiver, []

    async def original(packet, arrival_time_ms):
        receiver._RTCRtpReceiver__decoder_queue.put(
            (SimpleNamespace(name="VP8"), SimpleNamespace(data=b"", timestamp=0))
        )

    async def send_rtcp(packets):
        asked.extend(packets)

    receiver._handle_rtp_packet, receiver._send_rtcp = original, send_rtcp
    receiver._set_rtcp_ssrc(1)
    unread = camera.Camera(receiver, CallStats(Metrics()), None)
    for _ in range(100):
        await receiver._handle_rtp_packet(RtpPacket(ssrc=7), arrival_time_ms=0)
    await peer.close()
    assert len(unread._waiting) == camera.MAX_UNDECODED and [request.media_ssrc for request in asked] == [7]


async def test_unread_datagrams_are_bounded():
    async with stock_peer() as peer:
        connection = peer.getSenders()[0].transport.transport._connection
        connection.is_paired, connection.pair_data_received = (lambda *_: True), (lambda *_: None)
        for _ in range(hooks.MAX_UNREAD_DATAGRAMS + 10):
            connection._protocols[0].datagram_received(b"\x80media", ("127.0.0.1", 9))
        assert connection._queue.qsize() == hooks.MAX_UNREAD_DATAGRAMS


def test_the_call_command_over_webrtc(tmp_path):
    frames = [(n / 10, shape_image("red", (320, 240))) for n in range(20)]
    path = write_media(tmp_path / "clip.mp4", tone(2), frames)
    with command(tmp_path, "serve", "--worker", "echo") as server:
        result = run(
            "call", path, "--url", server.http, "--transport", "webrtc", "--out", tmp_path / "reply.wav"
        )
    assert result.returncode == 0 and "base 320x240, composite 565x" in result.stdout, result
    with wave.open(str(tmp_path / "reply.wav")) as wav:
        assert wav.getnframes() > 1.9 * 24_000 and rms(wav.readframes(40_000)) > 4000
