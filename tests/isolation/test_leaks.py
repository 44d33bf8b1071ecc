"""What one caller, or anyone else on the machine, must not learn of another's call or do to it."""

import httpx

from tests.support.clients import client


async def test_a_gateway_without_keys_lists_no_calls(echo):
    async with client(echo) as call, httpx.AsyncClient() as http:
        answer = await http.get(f"{echo.http}/v1/realtime/calls")
    assert answer.status_code == 401 and call.events[0]["session"]["id"] not in answer.text
