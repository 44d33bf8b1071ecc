"""Agent frameworks, really installed and with their default settings, against a scripted model."""

import asyncio

import pytest

from tests.support.clients import client
from tests.support.frameworks import framework
from tests.support.media import near, opened
from tests.support.models import Agent
from tests.support.servers import gateway_for, until


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("openai_agents", "openai"),
        ("openai_agents_js", "openai"),
        ("pipecat", "openai"),
        ("livekit", "openai"),
    ],
)
async def test_a_wait_in_line_a_camera_a_tool_call_and_an_interrupt(name, dialect, tmp_path):
    model = Agent()
    async with (
        gateway_for(model, slots=1, api_keys=["key"]) as server,
        client(server, "/v1/realtime?token=key") as ahead,
    ):
        await ahead.configure()
        async with framework(name, server.address, "key", dialect, tmp_path) as converse:
            await until(lambda: server.registry.pool.has_line(""), 90)
            await asyncio.sleep(2)
            await ahead.finish()
            await until(lambda: any(call.admitted for call in server.registry.calls.values()))
            user = await converse()
    assert user["errors"] == []
    assert "sunny in Paris" in user["text"] and user["text"].strip().endswith("Goodbye.")
    assert user["interruptions"] >= 1 and 1 < user["heard_s"] < model.reply_s
    history = model.prompts[-1].history
    call, result = (turn for turn in history if turn.tool_call)
    assert (call.tool_call.name, result.tool_call.id) == ("get_weather", call.tool_call.id)
    assert history[history.index(result) + 1].text.count("So.") < 2 * model.reply_s - 1
    pictures = [image for turn in history for image in turn.images] + [u.base for u in model.units if u.base]
    assert near((last := opened(pictures[-1])).getpixel((last.width // 2, last.height // 2)), (255, 0, 0))
