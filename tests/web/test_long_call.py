"""A long video call from the page, over WebRTC, to vLLM-Omni's own server code."""

import asyncio
import itertools
import random
from collections import deque

import pytest
from playwright.async_api import expect

from gateway.rtc import hooks
from tests.support import long_call
from tests.support.media import DATA, solid
from tests.support.model_servers import VllmOmni
from tests.support.servers import gateway
from tests.web.test_page import UNPROCESSED, start

BLOCK_S = 0.1
# Notes the time and the pitch of each 100 ms that the browser plays. Silence has a pitch of 0.
EAR = """window.heard = [];
RTCPeerConnection = class extends RTCPeerConnection {
    constructor(options) {
        super(options);
        this.addEventListener("track", async ({ track }) => {
            const context = new AudioContext({ sampleRate: 48000 });
            await context.audioWorklet.addModule("/ear.js");
            const ear = new AudioWorkletNode(context, "ear");
            ear.port.onmessage = ({ data }) => heard.push([performance.now() / 1000, data]);
            const source = context.createMediaStreamSource(new MediaStream([track]));
            source.connect(ear).connect(context.destination);
        });
    }
};
const add = AudioWorklet.prototype.addModule;
AudioWorklet.prototype.addModule = function (url) {
    return add.call(this, url !== "/ear.js" ? url : URL.createObjectURL(new Blob([`
        registerProcessor("ear", class extends AudioWorkletProcessor {
            count = 0; rises = 0; high = false;
            process([[input]]) {
                for (const sample of input ?? []) {
                    if (!this.high && sample > 0.1) [this.high, this.rises] = [true, this.rises + 1];
                    if (sample < -0.1) this.high = false;
                    if (++this.count % 4800 === 0) { this.port.postMessage(10 * this.rises); this.rises = 0; }
                }
                return true;
            }
        });`], { type: "text/javascript" })));
};"""


def add_jitter(monkeypatch):
    """Datagrams to the gateway are up to 150 ms late, and stay in order."""
    receive, chance, held = hooks._BoundedProtocol.datagram_received, random.Random(1), deque()

    def release():
        while held:
            receive(*held.popleft())

    def hold(*datagram):
        if not held:
            asyncio.get_running_loop().call_later(chance.uniform(0, long_call.JITTER_S), release)
        held.append(datagram)

    monkeypatch.setattr(hooks._BoundedProtocol, "datagram_received", hold)


@pytest.mark.timeout(long_call.SECONDS + 120)
async def test_every_second_arrives_once_and_every_answer_whole(browser, monkeypatch):
    add_jitter(monkeypatch)
    # At 30 frames a second, red rises by 30 each second and starts again every 6.
    camera = b"".join(solid((red, 0, 128), (640, 480)) for red in range(40, 220))
    sound, interrupted_at = long_call.microphone(16_000, long_call.SECONDS + 20), {}
    async with (
        VllmOmni(**long_call.PEER_OPTIONS).running() as peer,
        gateway(peer.url, reference_audio=DATA / "q_see.wav") as server,
        browser(server.http, sound, camera, UNPROCESSED + EAR, bypass_csp=True) as page,
    ):
        await start(page, "WebRTC")
        for answer in long_call.ANSWERS:
            words = [f"a{answer}w{word}" for word in range(long_call.WORDS)]
            shown = " ".join(words[:2] if long_call.is_interrupted(answer) else words)
            await page.wait_for_function(
                "(text) => captions.textContent.includes(text)", arg=shown, polling=50
            )
            if long_call.is_interrupted(answer):
                await page.keyboard.press("Escape")
                interrupted_at[answer] = await page.evaluate("performance.now() / 1000")
        await expect(page.locator("#state")).to_have_text("Listening")
        await asyncio.sleep(1)
        await expect(page.get_by_role("alert")).to_be_hidden()
        heard, (session,) = await page.evaluate("heard"), await peer.sessions()

    units = session["units"][1:]  # The camera's first keyframe may come too late for the first.
    assert len(units) > long_call.SECONDS - 10
    long_call.check_every_second_came_once(units)
    reds = [unit["frames"][0]["colour"][0] for unit in units]
    assert all(
        10 < after - before < 60 or after < before - 120 for before, after in itertools.pairwise(reds)
    ), str(reds)

    # Cycles are counted, so a gap inside an answer does not change its length.
    sounds = []
    for time_s, hz in (block for block in heard if block[1]):
        if not sounds or time_s - sounds[-1]["ended_at"] > 1.5:
            sounds.append({"cycles": 0})
        sounds[-1].update(ended_at=time_s, cycles=sounds[-1]["cycles"] + hz * BLOCK_S)
    assert len(sounds) == len(long_call.ANSWERS)
    for answer, played in enumerate(sounds):
        if long_call.is_interrupted(answer):
            assert played["ended_at"] < interrupted_at[answer] + 0.7  # What was already on its way.
        else:
            assert played["cycles"] / long_call.pitch(answer) == pytest.approx(long_call.REPLY_S, abs=0.3)
