"""The page shows the call's real state when people hurry and things break."""

import asyncio
import time

import httpx
import pytest
from playwright.async_api import expect

from gateway.access import keys
from gateway.models.echo import Echo
from gateway.rtc import hooks
from tests.support.clients import client
from tests.support.media import opened, tone
from tests.support.models import Answerer, Witness
from tests.support.network import Relay
from tests.support.servers import gateway, gateway_for, until, worker
from tests.support.stores import two_gateways
from tests.web.test_page import both_transports, loudness, start

TRACKS = """window.tracks = [];
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (asked) => {
    const stream = await open(asked);
    tracks.push(...stream.getTracks());
    return stream;
};"""
LIVE = "tracks.filter((track) => track.readyState === 'live').map((track) => [track.kind, track.enabled])"


class Storyteller(Answerer):
    def respond(self, prompt):
        for number in range(120):
            yield {"audio": tone(0.5, 24_000), "text": f" w{number}"}


async def test_on_a_slow_link_speech_is_sent_only_a_little_ahead_and_the_caption_ends_with_the_sound(browser):
    count = """window.sent_s = 0;
    WebSocket = class extends WebSocket { constructor(...given) { super(...given);
        this.addEventListener("message", ({ data }) => { const event = JSON.parse(data);
            if (event.session) window.rate = event.session.audio.output.format.rate;
            if (event.type === "response.output_audio.delta") sent_s += event.delta.length * 3 / 8 / rate;
        }); } };"""
    async with (
        gateway_for(Storyteller()) as server,
        Relay(server.address, 2_000_000) as relay,
        browser(relay.http, script=count) as page,
    ):
        await start(page)
        await page.get_by_label("Type a message").fill("A story")
        await page.keyboard.press("Enter")
        await expect(page.locator("#captions .assistant")).to_contain_text("w5")
        await page.keyboard.press("Escape")
        await loudness(page, lambda value: value == 0)
        heard = (await page.locator("#captions .interrupted").inner_text()).split()
        assert 0 <= await page.evaluate("sent_s") - len(heard) / 2 < 2.5 and len(heard) >= 3


async def test_controls_and_devices_agree_through_a_hurried_users_clicks(browser, caplog):
    caplog.set_level("INFO", "gateway")
    async with gateway_for(model := Answerer()) as server, browser(server.http, script=TRACKS) as page:
        await start(page, "WebRTC")
        await page.keyboard.press("m")
        await page.get_by_role("button", name="Hang up").dblclick()
        await until(lambda: "call ended" in caplog.text)
        assert (await page.locator("#state").inner_text(), await page.evaluate(LIVE)) == ("Not connected", [])
        assert [record.fields["reason"] for record in caplog.records if record.message == "call ended"] == [
            "hung_up"
        ]
        await start(page)
        await page.evaluate(
            "['switch', 'switch', 'camera-off'].forEach((id) => document.getElementById(id).click())"
        )
        await expect(page.locator("#camera-off")).to_have_attribute("aria-pressed", "true")
        await expect(page.locator("#mute")).to_have_attribute("aria-pressed", "false")
        await page.wait_for_function(f"() => String({LIVE}) === 'audio,true'")

        await page.get_by_label("Instructions").press_sequentially("Be kind.")
        await expect(page.locator("#applied")).to_have_text("applied")
        await page.evaluate(
            "tracks.findLast(({ kind }) => kind === 'audio').dispatchEvent(new Event('ended'))"
        )
        await page.get_by_role("button", name="Reconnect").click()
        await expect(page.locator("#mute")).to_be_enabled()
        await page.get_by_label("Type a message").fill("Hi")
        await page.keyboard.press("Enter")
        await until(lambda: model.prompts)
    assert model.prompts[0].persona.instructions == "Be kind."


@pytest.mark.parametrize("size", [(360, 640), (640, 360)])
async def test_on_a_phone_the_controls_and_a_notice_are_in_view_and_nothing_moves(browser, size):
    async with (
        gateway_for(Echo(), api_keys=["k"]) as server,
        browser(server.http, viewport={"width": size[0], "height": size[1]}) as page,
    ):
        boxes = [await page.locator("#controls").bounding_box()]
        await page.locator("#start").click()
        for part in ("#key", "#notice", "#controls"):
            await expect(page.locator(part)).to_be_in_viewport(ratio=1)
        boxes.append(await page.locator("#controls").bounding_box())
        await page.keyboard.type("k\n")
        await expect(page.locator("#facts")).to_contain_text("echo")
        assert boxes == [await page.locator("#controls").bounding_box()] * 2


async def test_each_refusal_names_its_cause_and_a_new_secret_in_the_address_is_used(browser, monkeypatch):
    async with gateway_for(Echo(), api_keys=["k"]) as server, httpx.AsyncClient() as http:

        async def mint():
            return (await http.post(f"{server.http}/v1/realtime/client_secrets?key=k")).json()["value"]

        old = await mint()
        async with browser(server.http, bypass_csp=True) as page:
            for key, words in (("", "needs its API key"), ("slip", "not one of"), (old, "expired")):
                monkeypatch.setattr(keys, "time", lambda: time.time() + 3600)
                await page.evaluate("(key) => { location.hash = `key=${key}`; }", key)
                await start(page, state=None)
                await expect(page.get_by_role("alert")).to_contain_text(words)
            monkeypatch.undo()
            await page.evaluate("(key) => { location.hash = `key=${key}`; }", await mint())
            await start(page)
            elsewhere = server.http.replace("127.0.0.1", "localhost")
            refusal = await page.evaluate(
                """async (url) => { const { DuplexCall } = await import("./client.js");
                    const call = new DuplexCall({ url, key: async () => "k" }), handedBack = [];
                    call.on("unsent", (text) => handedBack.push(text));
                    const ended = new Promise((resolve) => call.on("ended", resolve));
                    call.start();
                    call.say("Hello");
                    return [(await ended).message, handedBack]; }""",
                elsewhere,
            )
    assert "--allow-origin" in refusal[0] and refusal[1] == ["Hello"]


async def test_a_lost_worker_and_its_return_are_announced(browser):
    async with worker(Echo()) as spare:
        spare.draining = True
        first = worker(Echo())
        served = await first.__aenter__()
        async with gateway(served.url, spare.url) as server, browser(server.http) as page:
            await start(page)
            await first.__aexit__(None, None, None)
            await expect(page.locator("#state")).to_have_text("Model lost")
            await expect(page.get_by_role("alert")).to_contain_text("The model is gone")
            spare.draining = False
            await expect(page.get_by_role("alert")).to_contain_text("is back")
            await expect(page.locator("#state")).not_to_have_text("Model lost")


async def test_a_cut_while_in_line_is_noticed_and_the_caller_does_not_queue_behind_itself(browser):
    async with (
        gateway_for(Echo(), slots=1) as server,
        client(server),
        Relay(server.address) as relay,
        browser(relay.http) as page,
    ):
        await start(page, state="Waiting")
        before = set(server.registry.calls)
        relay.go_silent(only=b"Upgrade: websocket")
        await expect(page.locator("#state")).to_contain_text("Reconnecting")
        await expect(page.get_by_role("alert")).to_contain_text("number 1 in the queue")
        await expect(page.locator("#state")).to_have_text("Waiting")
        assert set(server.registry.calls) == before


async def test_an_interrupt_and_instructions_that_a_dead_socket_swallowed_take_effect(browser):
    async with (
        gateway_for(Storyteller()) as server,
        Relay(server.address) as relay,
        browser(relay.http) as page,
    ):
        await start(page)
        await page.get_by_label("Type a message").fill("A story")
        await page.keyboard.press("Enter")
        await expect(page.locator("#captions .assistant")).to_contain_text("w3")
        relay.go_silent(only=b"Upgrade: websocket")
        await page.keyboard.press("Escape")
        await page.get_by_label("Instructions").fill("Be brief.")
        await expect(page.locator("#applied")).to_have_text("applied")
        await expect(page.locator("#captions .interrupted")).not_to_contain_text("w12")


async def test_a_cut_of_webrtc_is_noticed_and_so_is_its_end(browser, monkeypatch):
    async with gateway_for(Answerer()) as server, browser(server.http) as page:
        await start(page, "WebRTC")
        monkeypatch.setattr(hooks._BoundedProtocol, "datagram_received", lambda *_: None)
        monkeypatch.setattr(hooks.ice.Connection, "sendto", lambda *_: asyncio.sleep(0))
        await expect(page.locator("#state")).to_contain_text("Reconnecting")
        monkeypatch.undo()
        await expect(page.locator("#state")).to_have_text("Listening")


@both_transports
async def test_the_page_sends_only_the_pixels_that_the_model_uses_and_an_early_message(browser, transport):
    async with gateway_for(model := Witness(), image_budget=200_000) as server, browser(server.http) as page:
        await start(page, transport, None)
        await page.get_by_label("Type a message").fill("Early")
        await page.keyboard.press("Enter")
        await expect(page.locator("#captions")).to_contain_text("You wrote: Early")
        await until(lambda: sum(bool(unit.composite) for unit in model.units) >= 3)
    base, composite = (opened(image) for image in [unit for unit in model.units if unit.composite][-1].images)
    assert base.width <= 517 and (
        transport == "WebRTC" or (base.width, composite.height <= 400) == (516, True)
    )


@both_transports
async def test_a_call_goes_on_through_another_gateway_when_its_own_drains(browser, transport):
    model = Answerer()
    async with two_gateways(model) as (old, new), Relay(old.address) as front, browser(front.http) as page:
        await start(page, transport)
        for text in ("Before.", "After."):
            await page.get_by_label("Type a message").fill(text)
            await page.keyboard.press("Enter")
            await loudness(page, lambda value: value > 0.5)
            await expect(page.locator("#state")).to_have_text("Listening")
            if text == "Before.":
                front.lead_to(new.address)
                await old.app.drain(20)
        seen = len(model.units)
        await until(lambda: any(unit.base for unit in model.units[seen:]))
        await expect(page.locator("#facts")).to_contain_text(transport)
        await expect(page.locator("#notice")).to_be_hidden()
        await expect(page.locator("#captions p")).to_have_count(4)
    assert [turn.text for turn in model.prompts[-1].history] == [
        "Before.",
        "First sentence. Second sentence.",
        "After.",
    ]
