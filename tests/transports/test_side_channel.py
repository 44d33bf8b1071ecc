"""A backend that joins a browser's call with `?call_id=`."""

import httpx
import pytest

from tests.support.clients import client, run_tools
from tests.support.models import WEATHER, Agent
from tests.support.peers import rtc_client
from tests.support.servers import gateway_for


async def secret_of(server, key):
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {key}"}) as http:
        return (await http.post(f"{server.http}/v1/realtime/client_secrets")).json()["value"]


async def test_a_backend_runs_the_tools_of_a_webrtc_call():
    async with (
        gateway_for(Agent(reply_s=1), api_keys=["key"]) as server,
        rtc_client(server, await secret_of(server, "key")) as browser,
    ):
        call_id = browser.transport.location.rpartition("/")[2]
        async with client(server, f"/v1/realtime?call_id={call_id}&token=key") as backend:
            await backend.send("session.update", session={"tools": [WEATHER]})
            await backend.next("session.updated")
            await browser.type("Is it raining in Paris?")
            await run_tools(backend, "sunny")
            await browser.next("output_audio_buffer.stopped")
            await browser.send("session.close")
            await backend.rest()
    assert browser.text() == backend.text() == "It is sunny. So."
    assert browser.audio() and not backend.audio() and backend.events[-1]["type"] == "session.closed"


@pytest.mark.parametrize(("token", "code"), [("other", "call_not_found"), (None, "invalid_api_key")])
async def test_only_the_calls_own_key_joins_it(token, code):
    async with (
        gateway_for(Agent(), api_keys=["key", "other"]) as server,
        client(server, "/v1/realtime?token=key") as call,
    ):
        token, call_id = token or await secret_of(server, "key"), call.events[0]["session"]["id"]
        async with client(server, f"/v1/realtime?call_id={call_id}&token={token}", first=None) as intruder:
            assert len(await intruder.rest()) == 1
    assert intruder.errors() == [code]
