"""The page on a duplex model with a companion."""

from tests.companion.test_mcp import home_gateway
from tests.support.media import silence, speech
from tests.web.test_page import UNPROCESSED, start


async def test_captions_come_in_order_and_a_tool_is_approved_with_its_arguments_as_text(browser, tmp_path):
    async with (
        home_gateway() as server,
        browser(server.http, silence(2) + speech("france") + silence(90), script=UNPROCESSED) as page,
    ):
        await start(page)
        await page.locator("#captions .assistant", has_text="sunny in Paris").wait_for()
        await page.fill("#typed", 'light {"city": "<img src=x>"}')
        await page.press("#typed", "Enter")
        await page.get_by_role("button", name="Allow").wait_for()
        await page.screenshot(path=tmp_path / "approval.png")
        assert server.home.calls == ["weather"] and not await page.locator("#captions img").count()
        await page.get_by_role("button", name="Allow").click()
        await page.locator("#captions .assistant", has_text="lit and sunny").wait_for()
        lines = await page.locator("#captions p").all_text_contents()
    assert [line[:22] for line in lines] == [
        "Is it raining in Paris",
        'Done home: weather{"ci',
        "sunny in Paris",
        'light {"city": "<img s',
        'Done home: light{"city',
        "lit and sunny in <img ",
    ]
