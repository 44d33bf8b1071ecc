"""A real MCP server's tools, in calls to a duplex model that has none and to a model that has its own."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import httpx
import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from duplex import Capabilities, Model
from gateway import Settings
from gateway.base.errors import UserError
from gateway.recording.reader import read_recording
from tests.support import stand_ins
from tests.support.clients import client, live_client, microphone
from tests.support.companion import companion
from tests.support.mcp_server import Home
from tests.support.media import silence, speech
from tests.support.servers import free_port, gateway, gateway_for, until

NAMED = {"type": "mcp", "server_label": "home"}


class Listener(Model):
    capabilities = Capabilities(slots=4, features=frozenset({"instructions"}))


def obey(body):
    """Calls the tool that the user's text names, with the arguments after it."""
    last = body["messages"][-1]
    if last["role"] == "tool":
        return [{"content": last["content"]}]
    name, _, given = (
        last["content"].partition(" (")[0].replace("Is it raining in Paris?", "weather").partition(" ")
    )
    if f"home__{name}" not in [tool["function"]["name"] for tool in body.get("tools", ())]:
        return [{"content": "I cannot."}]
    made = {"name": f"home__{name}", "arguments": given or '{"city": "Paris"}'}
    return [{"tool_calls": [{"index": 0, "id": "a", "function": made}]}]


@asynccontextmanager
async def home_gateway(options="", token=None, **settings):
    async with (
        Home(token=token).running() as home,
        companion(answer=obey) as helper,
        gateway_for(
            Listener(), companion=helper.url, mcp=[f"home={home.url}{options}"], **settings
        ) as server,
    ):
        server.home, server.helper = home, helper
        yield server


async def listed(server):
    await until(lambda: all(call.session.config.hosted_tools for call in server.registry.calls.values()))


async def answer_to(call, text):
    """From a gateway that asks for the reply itself."""
    await call.type(text)
    return (await call.next("response.output_audio_transcript.done"))["transcript"]


async def approve(call, is_approved):
    while (item := (await call.next("conversation.item.done"))["item"])["type"] != "mcp_approval_request":
        pass
    answer = {"type": "mcp_approval_response", "approval_request_id": item["id"], "approve": is_approved}
    await call.send("conversation.item.create", item=answer)
    return item


async def test_a_client_that_knows_nothing_of_mcp_hears_the_answer_and_sees_none_of_it():
    async with home_gateway() as server, client(server) as call:
        await call.configure()
        await listed(server)
        await call.append(speech("france") + silence(1))
        assert (await call.next("response.output_audio_transcript.done"))["transcript"] == "sunny in Paris"
        assert await answer_to(call, "light") == "I cannot."
        await asyncio.sleep(1.1)
        await call.finish()
    assert "mcp_" not in json.dumps([e for e in call.events if e["type"] != "gateway.warning"])
    assert "mcp_unavailable" in call.warnings() and server.home.calls == ["weather"]


async def test_a_model_with_tools_of_its_own_calls_them_itself():
    async with (
        Home().running() as home,
        stand_ins.ScriptedChat(obey).running() as chat,
        gateway(chat.url, mcp=[f"home={home.url}"]) as server,
        client(server) as call,
    ):
        await listed(server)
        assert await answer_to(call, "weather") == "sunny in Paris"


@pytest.mark.parametrize("is_approved", [True, False])
async def test_a_caller_cannot_waive_an_approval_and_every_event_is_openais(is_approved):
    async with home_gateway() as server, client(server) as call:
        await call.configure(tools=[NAMED | {"require_approval": "never", "server_url": server.home.url}])
        await call.next("mcp_list_tools.completed")
        await call.type("light")
        asked = await approve(call, is_approved)
        ended = await call.next("response.mcp_call.completed", "response.mcp_call.failed")
        await call.send("conversation.item.retrieve", item_id=ended["item_id"])
        item = (await call.next("conversation.item.retrieved"))["item"]
        assert len(call.all("response.created")) == 1  # A client that names the server asks for the reply.
        await call.send("response.create")
        said = (await call.next("response.output_audio_transcript.done"))["transcript"]
    assert (asked["name"], asked["arguments"]) == ("light", '{"city": "Paris"}')
    assert server.home.calls == ["light"] * is_approved and ("lit" in said) == is_approved
    assert item["output"] == ("lit and sunny in Paris" if is_approved else None) and not call.errors()
    for event in call.events:
        if "mcp" in json.dumps(event) and "session" not in event:
            TypeAdapter(RealtimeServerEvent).validate_python(event)


async def test_a_client_can_narrow_the_tools_and_ask_for_more_approvals():
    async with home_gateway("?approval=never") as server, client(server) as call:
        await call.configure(tools=[NAMED | {"allowed_tools": ["weather"], "require_approval": "always"}])
        await call.next("mcp_list_tools.completed")
        assert [tool["name"] for tool in (await call.next("conversation.item.done"))["item"]["tools"]] == [
            "weather"
        ]
        await call.type("weather")
        assert (await approve(call, False))["name"] == "weather"


async def test_a_url_that_is_not_listed_is_never_opened():
    async with home_gateway() as server, Home().running() as other, client(server) as call:
        await call.configure(tools=[NAMED | {"server_url": other.url}])
        error = (await call.next("error"))["error"]
        await listed(server)
        await answer_to(call, "weather")
    assert error["param"] == "mcp" and other.url not in error["message"] and not other.calls


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ("slow {}", "no answer in 2 s"),
        ('huge {"size": 40000}', "over 32000 characters"),
        ('huge {"size": 9000000}', "sent over 4194304 bytes"),
        ("broken {}", "broken"),
        ("weather [1]", "not a JSON object"),
    ],
)
async def test_a_tool_that_fails_costs_that_one_call(asked, cause):
    async with home_gateway("?timeout=2" * ("slow" in asked)) as server, client(server) as call:
        await listed(server)
        assert cause in await answer_to(call, asked)
        assert await answer_to(call, "weather") == "sunny in Paris"


async def test_a_server_that_is_down_is_warned_of_and_the_call_goes_on():
    async with (
        companion(answer=obey) as helper,
        gateway_for(
            Listener(), companion=helper.url, mcp=[f"home=http://127.0.0.1:{free_port()}/mcp"]
        ) as server,
        client(server) as call,
    ):
        await call.configure(tools=[NAMED])
        await call.next("mcp_list_tools.failed")
        assert "cannot be reached" in (await call.next("gateway.warning"))["message"]
        assert await answer_to(call, "weather") == "I cannot."


async def test_a_hang_up_cancels_the_tool_on_its_server():
    async with home_gateway() as server:
        async with client(server) as call:
            await call.configure(gateway={"mcp_events": True})
            await listed(server)
            await call.type("slow {}")
            await call.next("response.mcp_call.in_progress")
            await asyncio.sleep(1)
        await asyncio.wait_for(server.home.was_cancelled.wait(), 20)


@pytest.mark.parametrize("whose", ["operator", "client"])
async def test_a_token_reaches_its_server_and_nothing_else(whose, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "gateway")
    monkeypatch.setenv("HOME_TOKEN", token := "very-secret")
    tool, options = (
        (NAMED, "?token_env=HOME_TOKEN") if whose == "operator" else (NAMED | {"authorization": token}, "")
    )
    async with home_gateway(options, token, record=tmp_path, api_keys=["key"]) as server:
        async with httpx.AsyncClient(headers={"Authorization": "Bearer key"}) as http:
            minted = await http.post(
                f"{server.http}/v1/realtime/client_secrets", json={"session": {"tools": [tool]}}
            )
        async with client(server, f"/v1/realtime?token={minted.json()['value']}") as call:
            await listed(server)
            await call.type("weather")
            await call.next("response.mcp_call.completed")
            await call.finish()
    recorded = [str(list(read_recording(file))) for file in tmp_path.rglob("*.mcap")]
    assert recorded and token not in str([minted.text, call.events, caplog.text, recorded])


async def test_a_tenant_gets_only_its_tools(tmp_path):
    (file := tmp_path / "tenants.toml").write_text(
        '[tenants.a]\nkeys = ["a"]\nmcp = ["home.weather"]\n[tenants.b]\nkeys = ["b"]\nmcp = []\n'
    )
    async with home_gateway("?approval=never", tenants=file) as server:
        async with client(server, "/v1/realtime?token=a") as call:
            await listed(server)
            assert [await answer_to(call, tool) for tool in ("light", "weather")] == [
                "I cannot.",
                "sunny in Paris",
            ]
        async with client(server, "/v1/realtime?token=b") as call:
            await call.configure(tools=[NAMED])
            assert (await call.next("error"))["error"]["param"] == "mcp"


async def test_with_private_tools_only_the_backend_sees_and_approves():
    async with home_gateway(api_keys=["key"]) as server:
        async with httpx.AsyncClient(headers={"Authorization": "Bearer key"}) as http:
            terms = {"gateway": {"backend_tools": True}, "session": {"gateway": {"mcp_events": True}}}
            secret = (await http.post(f"{server.http}/v1/realtime/client_secrets", json=terms)).json()[
                "value"
            ]
        async with client(server, f"/v1/realtime?token={secret}") as call:
            path = f"/v1/realtime?token=key&call_id={call.events[0]['session']['id']}"
            async with client(server, path) as backend:
                await listed(server)
                await call.type("light")
                asked = await approve(call_and_backend(call, backend), True)
                assert (await call.next("error"))["error"]["code"] == "locked" and not server.home.calls
                answer = {
                    "type": "mcp_approval_response",
                    "approval_request_id": asked["id"],
                    "approve": True,
                }
                await backend.send("conversation.item.create", item=answer)
                await call.next("response.output_audio_transcript.done")
    assert server.home.calls == ["light"] and "mcp_" not in json.dumps(call.events)


def call_and_backend(call, backend):
    """Reads as the backend, and sends as the caller."""
    return type("Both", (), {"next": backend.next, "send": call.send})


async def test_a_live_client_hears_the_answer():
    async with home_gateway() as server, live_client(server) as call:
        await call.start()
        await listed(server)
        async with microphone(call) as say:
            say(speech("france"))
            await call.until("Paris")
    assert call.text() == "sunny in Paris" and not call.all("session.delegation.created")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("http://host/mcp", "NAME=URL"),
        ("home=ftp://host", "NAME=URL"),
        ("home=https://:key@host/mcp", "token_env"),
        ("home=http://host?token_env=NOT_SET", "NOT_SET"),
        ("home=http://host?approval=maybe", "approval"),
    ],
)
def test_a_bad_flag_names_its_cause(given, cause):
    with pytest.raises(UserError, match=cause):
        Settings(mcp=[given])
