import asyncio
import re
import time

import numpy as np
import pytest
from playwright.async_api import expect

from bench.utterances import say
from gateway.access import keys
from gateway.models.echo import Echo
from gateway.transports.webrtc import peer
from tests.support.clients import client
from tests.support.media import near, opened, rms, samples, silence, speech, tone
from tests.support.models import Answerer, Witness
from tests.support.network import Relay
from tests.support.servers import gateway, gateway_for, until

both_transports = pytest.mark.parametrize("transport", ["WebSocket", "WebRTC"])
expect.set_options(timeout=60_000)
# Noise suppression would take a steady test tone for a hum.
UNPROCESSED = """const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = (asked) =>
    open(asked.audio ? {audio: {echoCancellation: false}} : asked);"""
# A microphone into which the test speaks at a moment of its choice.
OWN_MICROPHONE = """const real = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (asked) => {
    if (!asked.audio) return real(asked);
    const context = new AudioContext(), output = context.createMediaStreamDestination();
    const hum = new ConstantSourceNode(context, { offset: 0 });
    hum.connect(output);
    hum.start();
    window.speak = (samples) => {
        const buffer = context.createBuffer(1, samples.length, 16000);
        buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
        const source = new AudioBufferSourceNode(context, { buffer });
        source.connect(output);
        source.start();
    };
    return output.stream;
};"""


async def start(page, transport="WebSocket", state="Listening|Hearing|Speaking"):
    await page.get_by_label(transport).check()
    await page.get_by_role("button", name="Start call").click()
    if state:
        await expect(page.locator("#state")).to_have_text(re.compile(state))


async def loudness(page, holds):
    """The meter is fed by the signal that goes to the loudspeaker."""
    async with asyncio.timeout(60):
        while not holds(await page.locator("#level-model").evaluate("meter => meter.value")):
            await asyncio.sleep(0.02)


@both_transports
@pytest.mark.timeout(600)
async def test_a_spoken_question_gets_a_spoken_answer_that_names_the_colour(cascade, browser, transport):
    # The file plays from the moment that the microphone opens, so the question must outwait the connecting.
    async with browser(cascade.http, silence(10) + speech("colour") + silence(1)) as page:
        await start(page, transport)
        await loudness(page, lambda value: value > 0.5)
        await expect(page.locator("#captions .user").first).to_contain_text("shape")
        await expect(page.locator("#captions .assistant").first).to_contain_text(re.compile(r"\bred\b", re.I))
        await expect(page.locator("#base")).to_be_visible()
        await expect(page.locator("#facts")).to_have_text(f"cascade · {transport} · echo cancellation on")


@both_transports
@pytest.mark.timeout(600)
async def test_a_lone_stop_silences_an_answer_for_good(cascade, browser, transport):
    async with browser(cascade.http, script=OWN_MICROPHONE) as page:
        await start(page, transport)
        await page.get_by_role("textbox", name="Message").fill("Tell me a long story about a dragon.")
        await page.keyboard.press("Enter")
        await loudness(page, lambda value: value > 0.5)
        await page.evaluate(
            "(samples) => speak(samples)", samples(say("Stop.", "en_US-john-medium")).tolist()
        )
        await expect(page.locator("#captions .user").last).to_contain_text(re.compile("stop", re.I))
        await expect(page.locator("#captions .assistant").first).to_have_class(re.compile("interrupted"))
        await expect(page.locator("#state")).to_have_text("Listening")
        await asyncio.sleep(2)
        assert await page.locator("#level-model").evaluate("meter => meter.value") < 0.05
        await expect(page.locator("#captions .assistant:not(:empty)")).to_have_count(1)


class Markup(Answerer):
    TEXT = "<img src=x onerror=document.title=1><b>bold</b>"

    def respond(self, prompt):
        self.prompts.append(prompt)
        yield {"audio": tone(0.1, 24_000), "text": self.TEXT}
        yield {"audio": tone(100, 24_000), "text": " never heard"}


@both_transports
async def test_by_keyboard_a_reply_plays_stays_text_and_is_silenced(browser, transport):
    model = Markup()
    async with gateway_for(model) as server, browser(server.http) as page:
        await page.get_by_label("Instructions").fill("Be kind.")
        await page.get_by_label(transport).check()
        await page.locator("#start").press("Enter")
        await page.get_by_label("Type a message").fill("<i>hi</i>")
        await page.keyboard.press("Enter")
        await loudness(page, lambda value: value > 0.5)
        await asyncio.sleep(0.5)
        await expect(page.locator("#state")).to_have_text("Speaking")
        await page.keyboard.press("Escape")
        await loudness(page, lambda value: value == 0)
        await expect(page.locator("#state")).to_have_text("Listening")
        await expect(page.locator("#captions p")).to_have_text(["<i>hi</i>", Markup.TEXT])
        assert await page.locator("#captions :is(img, b, i)").count() == 0
        await page.get_by_role("button", name="Hang up").click()
        await until(lambda: not server.registry.calls)
    assert model.prompts[0].persona.instructions == "Be kind."


async def test_a_still_scene_does_not_lower_the_bitrate_that_webrtc_may_use(browser):
    model = Witness()
    spy = """RTCPeerConnection = class extends RTCPeerConnection {
        constructor(options) { super(options); window.connection = this; }
    };"""
    async with gateway_for(model) as server, browser(server.http, script=spy) as page:
        await start(page, "WebRTC")
        await until(lambda: sum(bool(unit.base) for unit in model.units) > 6)  # Estimates begin after 3 s.
        stats = await page.evaluate("async () => [...(await connection.getStats()).values()]")
    # It is about 330,000 unless a busy machine looks like congestion, and 30,000 without our hook.
    assert max(entry.get("availableOutgoingBitrate", 0) for entry in stats) > 80_000


@both_transports
async def test_the_controls_change_what_the_model_gets(browser, transport):
    model = Witness()

    async def soon(holds):
        seen = len(model.units)
        await until(lambda: any(map(holds, model.units[seen:])))

    screen = """navigator.mediaDevices.getDisplayMedia = async () => {
        const canvas = document.createElement("canvas"), pen = canvas.getContext("2d");
        setInterval(() => { pen.fillStyle = "blue"; pen.fillRect(0, 0, 300, 150); }, 100);
        return canvas.captureStream();
    };"""
    async with (
        gateway_for(model) as server,
        browser(server.http, tone(90), script=UNPROCESSED + screen) as page,
    ):
        await start(page, transport)
        await expect(page.locator("#composite")).to_be_visible()
        await expect(page.locator("#timeline li").first).to_contain_text("ms")
        await soon(lambda unit: rms(unit.pcm) > 1000)
        await page.keyboard.press("m")
        await page.get_by_role("button", name="Camera off").click()
        await soon(lambda unit: rms(unit.pcm) < 10 and not unit.base)
        await page.get_by_role("button", name="Share").click()
        await soon(lambda unit: unit.base and near(opened(unit.base).getpixel((5, 5)), (0, 0, 255), 40))
        for name in ("Share", "Camera off", "Switch"):  # The camera was off, and comes on only when asked.
            await page.get_by_role("button", name=name).click()
        await soon(lambda unit: unit.base and near(opened(unit.base).getpixel((5, 5)), (255, 255, 255), 40))


@pytest.mark.parametrize("rate", [44_100, 48_000])
async def test_a_hidden_tab_keeps_sending_at_the_devices_own_rate(browser, rate):
    # Headless Chromium never hides a tab, so what hiding stops is stopped by hand.
    script = f"""{UNPROCESSED}
    AudioContext = class extends AudioContext {{ constructor() {{ super({{sampleRate: {rate}}}); }} }};
    requestAnimationFrame = setTimeout = setInterval = requestIdleCallback = () => 0;"""
    model = Witness()
    async with gateway_for(model) as server, browser(server.http, tone(60), script=script) as page:
        await page.evaluate("document.getElementById('start').click()")
        await until(lambda: sum(bool(unit.base and unit.composite) for unit in model.units) >= 3)
    assert np.argmax(np.abs(np.fft.rfft(samples(model.units[2].pcm)))) == pytest.approx(440, abs=2)


async def test_playback_is_gapless(browser, echo):
    async with browser(echo.http) as page:
        worst = await page.evaluate("""async () => {
            const { Player } = await import("./player.js");
            const context = new OfflineAudioContext(1, 44100, 44100);
            const player = new Player(context, context.destination);
            for (const length of [1001, 333, 7777, 12345])
                player.add("item", new Int16Array(length).fill(16384));
            const played = (await context.startRendering()).getChannelData(0);
            const start = played.findIndex((x) => x > 0.25);
            return Math.max(...played.slice(start, start + 21456).map((x) => Math.abs(x - 0.5)));
        }""")
    assert worst < 0.001


NO_CAMERA = """const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = (asked) =>
    asked.video ? Promise.reject(new DOMException("", "NotFoundError")) : open(asked);"""


@pytest.mark.parametrize(
    ("options", "words", "state"),
    [
        ({"flags": ["--use-fake-ui-for-media-stream=deny"]}, "microphone is blocked", "Not connected"),
        ({"script": "delete Navigator.prototype.mediaDevices"}, "--self-signed", "Not connected"),
        ({"script": NO_CAMERA}, "audio only", "Listening|Speaking"),
    ],
    ids=["denied", "insecure", "no camera"],
)
async def test_device_trouble_is_explained(browser, echo, options, words, state):
    async with browser(echo.http, **options) as page:
        await start(page, state=None)
        await expect(page.get_by_role("alert")).to_contain_text(words)
        await expect(page.locator("#state")).to_have_text(re.compile(state))


async def test_blocked_autoplay_gets_a_button(browser, echo):
    script = """const play = HTMLAudioElement.prototype.play; let asked = 0;
    HTMLAudioElement.prototype.play = function () {
        return asked++ ? (window.playing = true, play.call(this)) : Promise.reject(new Error());
    };"""
    async with browser(echo.http, script=script) as page:
        await start(page, "WebRTC")
        await page.get_by_role("button", name="Turn on sound").click()
        assert await page.evaluate("window.playing")


async def test_the_page_follows_a_child_worker_as_it_loads(browser, tmp_path):
    async with (
        gateway(f"tests.support.models:SlowToLoad?folder={tmp_path}", wait=False) as server,
        browser(server.http) as page,
    ):
        for number in (1, 2):
            await expect(page.get_by_role("alert")).to_contain_text(
                f"loading: <b>: part {number}.", timeout=60_000
            )
            (tmp_path / str(number)).touch()
        await expect(page.get_by_role("alert")).to_be_hidden(timeout=60_000)


@both_transports
async def test_waiting_in_line_and_then_losing_the_gateway(browser, transport):
    async with gateway_for(Echo(), slots=1) as server, browser(server.http) as page:
        async with client(server):
            await start(page, transport, "Waiting")
            await expect(page.get_by_role("alert")).to_contain_text("number 1 in the queue")
        await expect(page.get_by_role("alert")).to_be_hidden()
        await server.app.drain(0)
        await expect(page.get_by_role("alert")).to_contain_text("shut down")


async def test_unreachable_webrtc_says_so_and_goes_on_over_websocket(browser):
    drop_candidates = """const set = RTCPeerConnection.prototype.setRemoteDescription;
    RTCPeerConnection.prototype.setRemoteDescription = function ({sdp}) {
        return set.call(this, {type: "answer", sdp: sdp.replace(/a=ice-pwd:../g, "a=ice-pwd:xx")});
    };"""
    async with gateway_for(Echo()) as server, browser(server.http, script=drop_candidates) as page:
        await start(page, "WebRTC", None)
        await expect(page.get_by_role("alert")).to_contain_text("WebRTC could not connect")
        await expect(page.locator("#facts")).to_contain_text("WebSocket")


async def test_the_page_resumes_after_a_cut_and_says_so_when_it_cannot(browser):
    model = Witness()
    async with gateway_for(model) as server, Relay(server.address) as relay, browser(relay.http) as page:
        await start(page)
        await until(lambda: model.units)
        relay.cut()
        await expect(page.locator("#captions")).to_contain_text("unit 3:")
        assert re.findall(r"unit (\d)", await page.locator("#captions").inner_text())[:4] == list("0123")
        assert len(model.openings) == 1
        next(iter(server.registry.calls.values())).end("connection_lost")
        relay.cut()
        await expect(page.get_by_role("alert")).to_contain_text("was lost")


@both_transports
async def test_the_page_asks_for_the_key_and_calls_with_a_client_secret(browser, transport):
    async with gateway_for(Echo(), api_keys=["open sesame"]) as server, browser(server.http) as page:
        await start(page, transport, None)
        await page.get_by_label("API key").fill("open sesame")
        await start(page, transport)


async def test_nothing_overflows_a_phone(browser, echo):
    async with browser(echo.http, viewport={"width": 360, "height": 740}) as page:
        await start(page)
        assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_the_page_notices_a_silent_socket_and_resumes_with_an_expired_secret(browser, monkeypatch):
    model = Answerer()
    async with (
        gateway_for(model, api_keys=["k"]) as server,
        Relay(server.address) as relay,
        browser(f"{relay.http}/#key=k") as page,
    ):
        await start(page)
        (call,) = server.registry.calls
        monkeypatch.setattr(keys, "time", lambda: time.time() + 3600)
        relay.go_silent()
        heard = len(model.units)
        await until(lambda: len(model.units) > heard + 1, 60)
        assert list(server.registry.calls) == [call]


async def test_a_message_typed_while_reconnecting_is_sent_after_the_resume(browser):
    offline = """WebSocket = class extends WebSocket {
        constructor(url, protocols) { super(window.offline ? "ws://127.0.0.1:9" : url, protocols); }
    };"""
    async with (
        gateway_for(Answerer()) as server,
        Relay(server.address) as relay,
        browser(relay.http, script=offline) as page,
    ):
        await start(page)
        await page.evaluate("window.offline = true")
        relay.cut()
        await expect(page.locator("#state")).to_contain_text("Reconnecting")
        await page.get_by_label("Type a message").fill("Still there?")
        await page.keyboard.press("Enter")
        await page.evaluate("window.offline = false")
        await expect(page.locator("#captions .assistant")).to_contain_text("First sentence.")


async def test_the_module_makes_one_call_at_a_time_and_leaves_no_device_on(browser, echo):
    async with browser(echo.http) as page:
        sources, left_on = await page.evaluate("""async () => {
            const { DuplexCall } = await import("./client.js");
            const tracks = [], sources = [], devices = navigator.mediaDevices;
            const open = devices.getUserMedia.bind(devices);
            devices.getUserMedia = devices.getDisplayMedia = async (asked) => {
                const stream = await open(asked);
                tracks.push(...stream.getTracks());
                return stream;
            };
            const call = new DuplexCall();
            call.addEventListener("video", ({ detail }) => sources.push(detail));
            const abandoned = call.start();
            call.hangUp();
            for (let round = 0; round < 2; round++) {
                await Promise.all([abandoned, call.start(), call.start()]);
                while (!call.session) await new Promise((wake) => setTimeout(wake, 20));
                await Promise.all([call.setVideo("next-camera"), call.setVideo("next-camera")]);
                for (const source of ["off", "screen", "unshare"]) await call.setVideo(source);
                call.hangUp();
            }
            return [sources, tracks.filter((track) => track.readyState === "live").length];
        }""")
        await until(lambda: not echo.registry.calls)
    assert (sources, left_on) == (["camera", "camera", "off", "screen", "off"] * 2, 0)


async def test_hanging_up_before_webrtc_connects_gives_the_slot_back(browser, monkeypatch):
    monkeypatch.setattr(peer, "CONNECT_TIMEOUT_S", 600)
    never = "RTCPeerConnection.prototype.setRemoteDescription = () => new Promise(() => {});"
    async with gateway_for(Echo()) as server, browser(server.http, script=never) as page:
        await start(page, "WebRTC", None)
        await until(lambda: server.registry.calls)
        await page.evaluate("dispatchEvent(new Event('pagehide'))")
        await until(lambda: not server.registry.calls)


async def test_a_recorded_call_says_so_while_it_lasts(browser, tmp_path):
    async with gateway_for(Echo(), record=tmp_path / "calls") as server, browser(server.http) as page:
        badge = page.get_by_text("This call is recorded")
        assert await badge.is_hidden()
        await start(page)
        await badge.wait_for()
        await page.screenshot(path=tmp_path / "recorded.png")
        await page.click("#start")
        await badge.wait_for(state="hidden")
