import asyncio
import os
import subprocess
import sys
from pathlib import Path

from playwright.async_api import expect

from tests.support.models import Answerer
from tests.support.servers import free_port, gateway_for
from tests.support.stores import wait_for_port


async def test_the_tutorials_own_page_is_greeted_with_its_secrets_instructions(browser, caplog):
    site = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "uvicorn", "own_page:app", "--app-dir", "examples", "--port", str(port)]
    async with gateway_for(model := Answerer(), api_keys=["k"], allowed_origins=[site]) as server:
        variables = os.environ | {"GATEWAY": server.http, "DUPLEX_API_KEY": "k"}
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=variables) as own:
            try:
                await asyncio.to_thread(wait_for_port, port, 60)
                async with browser(site) as page:
                    await page.get_by_role("button").click()
                    await expect(page.locator("p")).to_contain_text("First sentence.", timeout=60_000)
                async with browser(site.replace("127.0.0.1", "localhost")) as page:
                    await page.get_by_role("button").click()
                    await expect(page.locator("p")).to_contain_text(
                        "--allow-origin http://localhost", timeout=60_000
                    )
                    assert "http://localhost" in caplog.text and "--allow-origin" in caplog.text
            finally:
                own.terminate()
    assert model.prompts[0].persona.instructions == "You are a museum guide."
