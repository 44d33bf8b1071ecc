"""When two things are wrong at once, the page names the cause, and a developer's mistake names itself."""

import asyncio
import re
import time

import httpx
import pytest
from playwright.async_api import expect

from gateway.access import keys
from gateway.models.echo import Echo
from tests.support.clients import client
from tests.support.media import shape, tone
from tests.support.models import Answerer, Witness
from tests.support.network import Relay
from tests.support.servers import gateway, gateway_for, until, worker
from tests.web.test_page import both_transports, start
from tests.web.test_trouble import LIVE, TRACKS, Storyteller


async def type_in(page, text):
    await page.get_by_label("Type a message").fill(text)
    await page.keyboard.press("Enter")


async def one_call_link(server):
    async with httpx.AsyncClient() as http:
        minted = await http.post(
            f"{server.http}/v1/realtime/client_secrets?key=k", json={"gateway": {"one_call": True}}
        )
    return f"/#key={minted.json()['value']}"


async def test_a_lost_worker_outranks_the_backlog_behind_it_and_is_not_taken_for_loading(browser):
    served = await (first := worker(Echo())).__aenter__()
    async with gateway(served.url) as server, browser(server.http) as page:
        await start(page)
        await first.__aexit__(None, None, None)
        await asyncio.sleep(6)
        assert "The model is gone" in await page.get_by_role("alert").inner_text()
        await page.reload()
        await expect(page.get_by_role("alert")).to_contain_text("No model is available")


async def test_a_restart_is_named_and_so_is_a_gateway_that_is_down(browser):
    async with (
        gateway_for(Echo()) as old,
        gateway_for(Echo()) as new,
        Relay(old.address) as relay,
        browser(relay.http) as page,
    ):
        await start(page)
        relay.lead_to(new.address)
        relay.cut()
        await expect(page.get_by_role("alert")).to_contain_text("gateway has restarted")
        relay.shut()
        await page.get_by_role("button", name="Call again").click()
        await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        await expect(page.get_by_role("button", name="Call again")).to_be_visible()


async def test_a_message_that_arrives_twice_after_a_stall_brings_no_notice(browser):
    twice = """const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (text) {
        if (text.includes('"conversation.item.create"')) send.call(this, text);
        send.call(this, text);
    };"""
    async with gateway_for(Answerer()) as server, browser(server.http, script=twice) as page:
        await start(page)
        await type_in(page, "Hello")
        await expect(page.locator("#captions .assistant")).to_contain_text("Second")
        assert await page.get_by_role("alert").is_hidden()


async def test_a_caller_in_line_keeps_the_place_through_a_cut_that_outlasts_a_one_call_secret(
    browser, monkeypatch
):
    async with (
        gateway_for(Answerer(), slots=1, api_keys=["k"]) as server,
        Relay(server.address) as relay,
        browser(relay.http + await one_call_link(server)) as page,
    ):
        async with client(server, "/v1/realtime?key=k"):
            await start(page, state="Waiting")
            await type_in(page, "Hello")
            await expect(page.locator("#captions .pending")).to_have_text("Hello")
            await page.locator("#camera-off").click()
            await expect(page.locator("#placeholder")).to_be_visible()
            waiting = set(server.registry.calls)
            monkeypatch.setattr(keys, "time", lambda: time.time() + 3600)
            relay.cut()
            await asyncio.sleep(1)
            await expect(page.locator("#state")).to_have_text("Waiting")
            assert set(server.registry.calls) == waiting
        await expect(page.locator("#captions .assistant")).to_contain_text("First sentence.")
        assert not await page.locator("#captions .pending").count()


async def test_a_one_call_link_still_works_after_webrtc_has_failed(browser):
    blocked = """const set = RTCPeerConnection.prototype.setRemoteDescription;
    RTCPeerConnection.prototype.setRemoteDescription = function ({sdp}) {
        return set.call(this, {type: "answer", sdp: sdp.replace(/a=ice-pwd:../g, "a=ice-pwd:xx")});
    };"""
    async with (
        gateway_for(Echo(), api_keys=["k"]) as server,
        browser(server.http + await one_call_link(server), script=blocked) as page,
    ):
        await start(page, "WebRTC")
        await page.get_by_role("button", name="Hang up").click()
        await start(page, state=None)
        await expect(page.get_by_role("alert")).to_contain_text("has been used")


@both_transports
async def test_a_page_that_was_frozen_goes_on(browser, transport):
    async with gateway_for(model := Witness()) as server, browser(server.http, bypass_csp=True) as page:
        await start(page, transport)
        states = await page.evaluate("""async () => { const seen = [];
            new MutationObserver(() => seen.push(state.textContent)).observe(state, { childList: true });
            for (const end = performance.now() + 16000; performance.now() < end;);
            await new Promise((resolve) => setTimeout(resolve, 1500));
            return seen; }""")
        heard = len(model.units)
        await until(lambda: len(model.units) > heard)
    assert not {"Reconnecting…", "Not connected"} & set(states) and len(model.openings) == 1


async def test_each_mistake_in_the_options_works_or_names_itself(browser):
    mistakes = {
        '{ unitReports: "all" }': "unit_reports",
        '{ instructions: "x".repeat(200000) }': "instructions",
        '{ transport: "udp" }': "transport",
        '{ url: "gateway" }': "url",
        '{ url: "localhost:8000" }': "option url",
        '{ video: "#v" }': "option video",
        '{ instrucions: "Hi" }': "option instrucions",
        '{ key: () => { throw "signed out"; } }': "key is a function that failed: signed out",
        '{ key: () => "Internal Server Error" }': "option key gave",
        '{ key: () => "<html>\\n502" }': "option key gave",
        "{ key: () => 7 }": "key",
        '{ key: "k\u2019" }': "not one of this gateway's",
        '{ url: location.href.replace("http", "ws"), video: null }': "works",
        '{ key: async () => ({ value: "k", expires_at: 0 }) }': "works",
    }
    async with (
        gateway_for(Answerer(), api_keys=["k"]) as server,
        browser(server.http, bypass_csp=True) as page,
    ):
        for options, words in mistakes.items():
            assert words in await page.evaluate(f"""async () => {{
                const {{ DuplexCall }} = await import("./client.js");
                const call = new DuplexCall({{ key: "k", ...{options} }});
                return new Promise((resolve) => {{
                    call.on("ended", (cause) => resolve(cause?.message ?? "works"));
                    call.on("session", () => call.hangUp());
                    call.start();
                }}); }}""")


async def test_the_users_last_wish_for_the_camera_holds_and_a_cured_notice_goes(browser):
    slow = """window.refuses = true;
    const ask = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    navigator.mediaDevices.getUserMedia = async (asked) => {
        if (asked.video && refuses) throw new DOMException("", "NotAllowedError");
        if (asked.video) await new Promise((resolve) => setTimeout(resolve, 500));
        return ask(asked);
    };"""
    async with gateway_for(Echo()) as server, browser(server.http, script=TRACKS + slow) as page:
        await start(page)
        await expect(page.get_by_role("alert")).to_contain_text("No camera")
        await page.evaluate("refuses = false")
        await page.locator("#camera-off").click()
        await expect(page.get_by_role("alert")).to_be_hidden()
        for clicks in (["camera-off", "switch"], ["camera-off", "camera-off"]):
            await page.evaluate("(ids) => ids.forEach((id) => document.getElementById(id).click())", clicks)
            await asyncio.sleep(1.5)
            assert await page.evaluate(LIVE) == [["audio", True]]


async def test_a_hang_up_ends_the_caption_with_the_sound_and_a_second_enter_starts_nothing(browser):
    class Talker(Answerer):
        def respond(self, prompt):
            yield {"audio": tone(20, 24_000), "text": "word " * 60 + "end"}

    async with gateway_for(Talker()) as server, browser(server.http) as page:
        refused = []
        page.on("response", lambda response: response.ok or refused.append(response.url))
        await start(page)
        await type_in(page, "A story")
        await expect(page.locator("#captions .assistant")).to_contain_text("word")
        await page.locator("#start").focus()
        await page.evaluate("() => { start.click(); start.click(); }")  # As Enter does.
        await until(lambda: not server.registry.calls)
        await asyncio.sleep(2)
        assert "end" not in await page.locator("#captions .interrupted").inner_text()
        assert await page.locator("#state").inner_text() == "Not connected" and not refused


async def test_a_report_keeps_the_picture_that_caused_it(browser):
    class Reporter(Answerer):
        def respond(self, prompt):
            yield {"image": shape("blue")}
            yield {"text": "I see a cat."}

    async with gateway_for(Reporter()) as server, browser(server.http) as page:
        await start(page)
        await type_in(page, "Watch")
        await expect(page.locator("#captions .assistant img")).to_have_js_property("naturalWidth", 640)


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_on_a_phone_that_is_turned_the_captions_have_room_and_follow(browser, scheme, tmp_path):
    sideways = {"viewport": {"width": 740, "height": 360}, "color_scheme": scheme}
    async with gateway_for(Storyteller()) as server, browser(server.http, **sideways) as page:
        await start(page)
        for number in range(8):
            await type_in(page, f"Message {number}, " * 5)
        await page.set_viewport_size({"width": 360, "height": 740})
        await page.evaluate("scrollTo(0, 0)")
        await expect(page.locator("#captions .assistant").last).to_contain_text(re.compile("w3"))
        await expect(page.locator("#captions .assistant").last).to_be_in_viewport(ratio=0.9)
        await page.screenshot(path=tmp_path / "phone.png")
        assert (await page.locator("#captions").bounding_box())["height"] > 200
