"""Agent frameworks, really installed and with their default settings, against a scripted model."""

import asyncio
import ssl

import pytest

from gateway.server.tls import choose_certificate
from tests.support.clients import client
from tests.support.frameworks import framework
from tests.support.media import near, opened
from tests.support.models import Agent
from tests.support.servers import gateway_for, until


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        *((name, "openai") for name in ("openai_agents", "openai_agents_js", "pipecat", "livekit")),
        *((name, "gemini") for name in ("google_genai", "pipecat", "livekit")),
        *((name, "live") for name in ("pipecat", "livekit")),
        # It behaves in one way for Gemini 3's names, and in another for all the rest.
        *((f"google_adk {model}", "gemini") for model in ("default", "gemini-3.1-flash-live-preview")),
    ],
)
async def test_a_wait_in_line_a_camera_a_tool_call_and_an_interrupt(name, dialect, tmp_path):
    model, certificate, trust, tls = Agent(), None, {}, {}
    name, _, asked = name.partition(" ")
    if dialect == "gemini":
        certificate = choose_certificate(None, None, tmp_path, "127.0.0.1")
        trust = {"SSL_CERT_FILE": str(certificate.chain)}
        tls = {"ssl": ssl.create_default_context(cafile=certificate.chain)}
    async with (
        gateway_for(model, slots=1, api_keys=["key"], certificate=certificate) as server,
        client(server, "/v1/realtime?token=key", **tls) as ahead,
    ):
        await ahead.configure()
        async with framework(
            name, server.address, "key", dialect, tmp_path, MODEL=asked, **trust
        ) as converse:
            await until(lambda: server.registry.pool.has_queue(""), 90)
            await asyncio.sleep(2)
            await ahead.finish()
            await until(lambda: any(call.admitted for call in server.registry.calls.values()))
            user = await converse()
    assert user["errors"] == []
    assert "sunny in Paris" in user["text"] and user["text"].strip().endswith("Goodbye.")
    # Live has no event for an interrupt, and its sound never stops.
    assert dialect == "live" or (user["interruptions"] >= 1 and 1 < user["heard_s"] < model.reply_s)
    assert user["text"].count("So.") < 2 * model.reply_s - 1 or dialect != "live"
    history = model.prompts[-1].history
    call, result = (turn for turn in history if turn.tool_call)
    assert (call.tool_call.name, result.tool_call.id) == ("get_weather", call.tool_call.id)
    assert history[history.index(result) + 1].text.count("So.") < 2 * model.reply_s - 1
    assert "." not in [turn.text for turn in history]
    if dialect == "live":  # Neither framework sends it pictures.
        return
    # The frameworks send one frame a second.
    assert name != "google_genai" or any(unit.composite for unit in model.units)
    pictures = [image for turn in history for image in turn.images] + [u.base for u in model.units if u.base]
    assert near((last := opened(pictures[-1])).getpixel((last.width // 2, last.height // 2)), (255, 0, 0))
