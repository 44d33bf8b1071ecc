"""Other people's clients use tools, unchanged, in front of a duplex server's own code."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from gateway.models.cascade.model import Cascade
from tests.support import stand_ins
from tests.support.clients import live_client, microphone
from tests.support.companion import QUESTION, companion, think
from tests.support.frameworks import framework
from tests.support.mcp_server import Home
from tests.support.media import DATA, speech
from tests.support.model_servers import Moshi, VllmOmni
from tests.support.servers import gateway, gateway_for


@asynccontextmanager
async def duplex_gateway(peer, **settings):
    async with (
        companion() as helper,
        peer.running(),
        gateway(peer.url, companion=helper.url, reference_audio=DATA / "q_see.wav", **settings) as server,
    ):
        yield server


async def converse_with(name, server, folder, dialect="openai", **options):
    async with framework(
        name, server.address, "key", dialect, folder, AWAITED="paris", **options
    ) as converse:
        user = await converse()
    assert user["errors"] == []
    return user


async def test_the_python_agents_sdk_with_a_function_tool(tmp_path):
    async with duplex_gateway(VllmOmni()) as server:
        assert (await converse_with("openai_agents", server, tmp_path))["text"].endswith(
            "It is sunny in Paris."
        )


async def test_the_javascript_agents_sdk_with_an_mcp_server_and_an_approval(tmp_path):
    async with Home().running() as home, duplex_gateway(Moshi(), mcp=[f"home={home.url}"]) as server:
        user = await converse_with("openai_agents_js", server, tmp_path, script="mcp_call", MCP_URL=home.url)
    assert user["approvals"] == home.calls == ["light"] and set(user["outputs"]) == {"lit and sunny in Paris"}
    assert user["text"].count("It is lit and sunny in Paris.") == 1


async def test_pipecats_live_service_with_client_delegation(tmp_path):
    answer = [{"content": ">> It is sunny in Paris."}]
    async with (
        stand_ins.ScriptedChat(lambda _: answer).running() as backend,
        duplex_gateway(Moshi()) as server,
    ):
        options = {"script": "delegating_call", "BACKEND_URL": backend.url.removeprefix("chat+")}
        user = await converse_with("pipecat", server, tmp_path, "live", **options)
    assert user["text"].strip().endswith("It is sunny in Paris.")
    assert QUESTION in str(backend.openings[0]["messages"])  # The transcript came before the delegation.


@pytest.mark.parametrize("model", ["duplex", "cascade"])
async def test_open_webui_through_its_five_steps(model, tmp_path):
    async with companion() as helper:
        cascade = await asyncio.to_thread(Cascade, **helper.urls)
        async with duplex_gateway(VllmOmni()) if model == "duplex" else gateway_for(cascade) as server:
            # The plain path works too, as long as the caller is not queued.
            user = await converse_with(
                "open_webui", server, tmp_path, "/standard/v1" if model == "duplex" else "/v1"
            )
    assert user["text"].startswith("[status] Hello there.") and "[call_id] It is" in user["text"]
    assert "input_item_id" not in user["text"]  # The duplex model's guess was never heard.


@pytest.mark.parametrize("kind", ["client", "responses"])
@pytest.mark.parametrize("model", ["duplex", "turn-based"])
async def test_lives_delegations_follow_the_transcript(model, kind):
    tools = [{"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {}}}]
    delegation = {"type": kind} | (
        {"responses": {"model": "any", "tools": tools}} if kind == "responses" else {}
    )
    answer = [{"content": "It is sunny."}]
    peer = (
        stand_ins.MiniCpm()
        if model == "duplex"
        else stand_ins.ScriptedChat(lambda body: answer if "sunny" in str(body) else think(body))
    )
    async with duplex_gateway(peer) as server, live_client(server) as call:
        await call.start(delegation=delegation)
        async with microphone(call) as say:
            say(speech("france"))
            created = (await call.next("session.delegation.created"))["delegation"]
            assert created["target"] == kind and (call.text("input") == QUESTION or kind == "responses")
            if kind == "client":
                await call.send(
                    "session.commentary.append", content="It is sunny.", delegation_id=created["id"]
                )
            else:
                while "item" not in (event := (await call.next("response.event"))["event"]):
                    pass
                result = {
                    "type": "function_call_output",
                    "call_id": event["item"]["call_id"],
                    "output": "sunny",
                }
                await call.send("response.item.create", item=result)
                await call.send("response.create")
            await call.until("sunny")
    assert not call.errors()
