"""Every word on the page is true, for as long as it is shown."""

import asyncio

from playwright.async_api import expect

from gateway.models.echo import Echo
from tests.support.clients import client
from tests.support.models import Answerer
from tests.support.network import Relay
from tests.support.servers import free_port, gateway, gateway_for, until, worker
from tests.support.stores import two_gateways
from tests.web.test_page import start
from tests.web.test_trouble import LIVE, TRACKS

NO_MODEL = "No model is available. The call connects when one is."


def says(page, text):
    return expect(page.locator("#notice-text")).to_have_text(text)


async def test_a_remote_worker_that_is_down_is_neither_loading_nor_full(browser):
    async with worker(Echo()) as served:
        served.draining = True
        async with (
            gateway(served.url, f"ws://127.0.0.1:{free_port()}", wait=False) as server,
            browser(server.http) as page,
        ):
            await start(page, state="Waiting")
            await says(page, NO_MODEL)
            served.draining = False
            await expect(page.get_by_role("alert")).to_be_hidden()


async def test_a_queued_caller_learns_that_the_worker_has_died(browser):
    served = await (first := worker(Echo(), slots=2)).__aenter__()
    async with gateway(served.url) as server, client(server), client(server), browser(server.http) as page:
        await start(page, state="Waiting")
        await says(page, "Every slot is taken. You are number 1 in the queue.")
        await first.__aexit__(None, None, None)
        await says(page, NO_MODEL)


async def test_a_lost_worker_is_told_of_again_after_a_cut_and_beyond_the_queues_time(browser):
    gone, served = "The model is gone", await (first := worker(Echo())).__aenter__()
    async with (
        gateway(served.url, max_wait_s=1) as server,
        Relay(server.address) as relay,
        browser(relay.http) as page,
    ):
        await start(page)
        await first.__aexit__(None, None, None)
        await expect(page.get_by_role("alert")).to_contain_text(gone)
        relay.cut(half_open=True)
        await expect(page.get_by_role("alert")).to_contain_text("Reconnecting")
        await expect(page.get_by_role("alert")).to_contain_text(gone)
        await expect(page.locator("#state")).to_have_text("Model lost")


async def test_the_warning_of_a_shutdown_goes_once_the_call_has_moved(browser):
    async with (
        two_gateways(Answerer()) as (old, new),
        Relay(old.address) as front,
        browser(front.http) as page,
    ):
        await start(page)
        old.registry.warn_of_drain(*old.registry.calls.values())
        await expect(page.get_by_role("alert")).to_contain_text("shutting down")
        front.lead_to(new.address)
        await old.app.drain(20)
        await until(lambda: new.registry.calls)
        await expect(page.get_by_role("alert")).to_be_hidden()
        await expect(page.locator("#state")).to_have_text("Listening")


async def test_a_full_queue_and_a_shutdown_offer_to_call_again(browser):
    async with gateway_for(Echo(), slots=1, max_waiting=0) as server, browser(server.http) as page:
        again = page.get_by_role("button", name="Call again")
        async with client(server):
            await start(page, state=None)
            await again.wait_for()
        await until(lambda: not server.registry.calls)
        await again.click()
        await expect(page.locator("#facts")).to_contain_text("echo")
        await server.app.drain(0)
        await says(page, "The gateway was shut down. Call again once it is back.")
        assert await again.is_visible()


async def test_a_camera_that_was_off_stays_off_and_a_phones_labels_can_be_read(browser, tmp_path):
    share = """navigator.mediaDevices.getDisplayMedia = async () =>
        document.createElement("canvas").captureStream();"""
    phone = {"viewport": {"width": 360, "height": 740}}
    async with (
        gateway_for(Echo(), record=tmp_path / "calls") as server,
        browser(server.http, script=TRACKS + share, **phone) as page,
    ):
        await start(page)
        await page.click("#camera-off")
        await page.click("#share")
        await expect(page.locator("#share")).to_have_attribute("aria-pressed", "true")
        await page.click("#switch")
        await asyncio.sleep(1)
        assert await page.evaluate(LIVE) == [["audio", True]]
        await page.screenshot(path=tmp_path / "phone.png")
        assert (
            await page.locator("#mute").evaluate("tool => parseFloat(getComputedStyle(tool).fontSize)") >= 12
        )
