"""The page, through each link to that server's own code."""

import pytest

from tests.support.clients import client
from tests.support.media import silence, speech
from tests.support.model_servers import EVERY_KIND, one_slot_and_a_spare
from tests.support.servers import until
from tests.web.test_page import UNPROCESSED, loudness, start


@pytest.mark.timeout(400)
@pytest.mark.parametrize("kind", EVERY_KIND)
async def test_the_page_waits_talks_interrupts_and_fails_over(browser, kind):
    # The file plays from the moment that the microphone opens, so the question comes again and again.
    questions = (speech("see") + silence(6)) * 20
    async with (
        EVERY_KIND[kind]().running() as peer,
        one_slot_and_a_spare(peer) as server,
        browser(server.http, questions, script=UNPROCESSED) as page,
    ):
        async with client(server):
            await start(page, state="Waiting")
        await loudness(page, lambda value: value > 0.5)
        (call,) = server.registry.calls.values()
        await page.keyboard.press("Escape")
        await loudness(page, lambda value: value == 0)
        assert call.session.state.playback.epoch > 0
        first = call._worker.lease.ticket.worker
        server.lose_worker()
        await until(lambda: call._worker.lease.ticket.worker not in (None, first))
        await loudness(page, lambda value: value > 0.5)
        assert not call.ended.is_set()
