import shutil
import socket
from contextlib import asynccontextmanager

import pytest
import uvloop
from playwright.async_api import async_playwright

from duplex_codecs.pcm import to_wav
from tests.support.media import shape, silence


def pytest_asyncio_loop_factories():
    """The loop that `serve` uses. Its UDP sockets differ from asyncio's."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def in_a_network_of_its_own():
    assert "nowhere" in [name for _, name in socket.if_nameindex()], "run these with: scripts/test tests/web"


@pytest.fixture
def browser(tmp_path):
    """Opens the page in real Chromium, with a microphone and a camera that play files."""

    @asynccontextmanager
    async def open_page(
        url, sound=None, picture=None, script=None, flags=("--use-fake-ui-for-media-stream",), **options
    ):
        (tmp_path / "microphone.wav").write_bytes(to_wav(sound or silence(1), 16_000))
        (tmp_path / "camera.mjpeg").write_bytes((picture or shape("red")) * 2)
        arguments = [
            "--use-fake-device-for-media-stream",
            f"--use-file-for-fake-audio-capture={tmp_path}/microphone.wav%noloop",
            f"--use-file-for-fake-video-capture={tmp_path}/camera.mjpeg",
            "--disable-features=WebRtcHideLocalIpsWithMdns",
            *flags,
        ]
        async with async_playwright() as playwright:
            chromium = await playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=arguments
            )
            page = await chromium.new_page(**options)
            page.set_default_timeout(60_000)
            errors = []
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
            if script:
                await page.add_init_script(script)
            await page.goto(url)
            yield page
            await chromium.close()
        assert not errors

    return open_page
