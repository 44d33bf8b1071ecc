"""A draining gateway hands its calls to another."""

import asyncio
from contextlib import AsyncExitStack, ExitStack

from gateway.models.echo import Echo
from gateway.transports.websocket import endpoint
from tests.dialects.test_gemini import live
from tests.support.backends import (
    SECRET,
    Receiver,
    as_backend,
    as_caller,
    ask,
    id_of,
    resume,
    secret,
    tenants_file,
)
from tests.support.media import level, solid
from tests.support.models import WEATHER, Agent, Witness
from tests.support.servers import command, until
from tests.support.stores import StoreServer, two_gateways
from tests.support.vllm_omni import vllm_omni


async def test_a_call_keeps_its_slot_settings_terms_conversation_open_tool_and_bill(tmp_path):
    model = Agent(reply_s=1)
    async with Receiver().running() as hooks, AsyncExitStack() as stack:
        enter, file = (
            stack.enter_async_context,
            tenants_file(tmp_path, shop={"webhook_url": hooks.url, "webhook_secret": SECRET}),
        )
        old, new = await enter(two_gateways(model, slots=1, tenants=file, record=tmp_path / "calls"))
        session = {"instructions": "Hidden.", "tools": [WEATHER]}
        token = await secret(
            old, "shop-key", session, locked=True, backend_tools=True, metadata={"user": "7"}
        )
        call = await enter(as_caller(old, token, "&resumable=1"))
        await call.configure(rate=8000)
        backend = await enter(as_backend(old, "shop-key", call))
        await call.type("Rain in Paris?")
        await call.frame(solid("red"))
        await call.configure(rate=8000)
        asked = await backend.next("response.function_call_arguments.done")
        waiting = await enter(as_caller(new, "shop-key", first="session.queued"))

        await old.app.drain(4)
        await call.rest()
        assert call.socket.close_code == 1012 and call.warnings() == ["server_moving"]
        assert (await backend.rest())[-1]["reason"] == "moved" and not call.all("session.closed")
        again = await enter(as_caller(new, token, "&resume_call=1", first=None))
        resumed = await resume(call, again)
        backend = await enter(as_backend(new, "shop-key", call))
        assert (await backend.next("response.function_call_arguments.done"))["call_id"] == asked["call_id"]
        item = {"type": "function_call_output", "call_id": asked["call_id"], "output": "sunny"}
        await backend.send("conversation.item.create", item=item)
        await backend.send("response.create")
        await again.next("response.done")
        listed = (await ask(new, "shop-key", "/v1/realtime/calls")).json()["data"]
        assert [each["state"] for each in listed] == ["live", "waiting"]
        await again.finish()
        await waiting.next("session.created")
        await until(lambda: len(hooks.events) == 3)
    assert again.text() == "It is sunny. So." and len(again.audio()) == 16_000 and not again.warnings()
    assert resumed["session"]["instructions"] == "" and "get_weather" not in str(again.events)
    assert (model.prompts[-1].persona.instructions, model.prompts[-1].history[0].text) == (
        "Hidden.",
        "Rain in Paris?",
    )
    assert model.units[-1].base, "a frame that no unit had yet was lost"
    started, ended = (each for each in hooks.events if each["data"]["id"] == id_of(call))
    assert ended["data"]["started_at"] == started["data"]["started_at"] and ended["data"]["slot_s"] > 2
    assert (
        len(ended["data"]["transcript"]) == 4
        and len(list((tmp_path / "calls").glob(f"*{id_of(call)}*"))) == 2
    )


async def test_vllm_omnis_client_goes_on_by_itself_even_by_way_of_the_draining_gateway():
    duplex, model = vllm_omni("clients.duplex"), Witness()
    async with two_gateways(model) as (old, new):
        async with duplex.DuplexClient(old.url, model="any") as call:
            await call.stream_pcm(level(5, 1.5), realtime=False)
            resumed = asyncio.ensure_future(call.wait_for("session.resumed", timeout_s=30))
            draining = asyncio.create_task(old.app.drain(4))
            await resumed
            await call.stream_pcm(level(5, 1.5), realtime=False)
            await until(lambda: len(model.units) == 3)
            assert new.registry.calls and not old.registry.calls
        await draining
    assert [(unit.index, unit.pcm) for unit in model.units] == [(index, level(5)) for index in range(3)]


async def test_a_gemini_call_is_told_to_go_away_and_its_handle_resumes_it_elsewhere():
    async with two_gateways(model := Agent()) as (old, new):
        async with live(old, sessionResumption={}, systemInstruction="Be kind.") as first:
            await first.send(realtime_input={"text": "I am here."})
            await first.next("turnComplete")
            await old.app.drain(20)
            assert (await first.closed())[0] == 1012 and first.all("goAway") == [{"timeLeft": "10s"}]
        handle = {"handle": first.all("sessionResumptionUpdate")[-1]["newHandle"]}
        async with live(new, sessionResumption=handle) as second:
            await second.send(realtime_input={"text": "Still?"})
            await second.next("generationComplete")
    assert first.all("setupComplete") == second.all("setupComplete")
    assert [turn.text for turn in model.prompts[-1].history] == ["I am here.", "Hello.", "Still?"]


async def test_a_call_that_cannot_move_is_warned_and_kept_until_the_drain_ends():
    async with two_gateways(Echo(), api_keys=["key"]) as (old, new):
        new.registry.tenants._by_id = {}  # It has other keys, so it refuses to adopt.
        async with as_caller(old, "key") as plain, as_caller(old, "key", "&resumable=1") as call:
            draining = asyncio.create_task(old.app.drain(4))
            assert (await call.next("gateway.warning"))["code"] == "server_moving"
            for each in (plain, call):
                assert (await each.next("gateway.warning"))["code"] == "server_draining"
                await each.append(level(5, 2))
                await each.next("response.output_audio.delta")
                assert not draining.done()
            await draining
            assert (await call.rest())[-1]["reason"] == "server_shutdown"


async def test_a_gemini_resume_during_a_drain_gets_another_go_away(echo, monkeypatch):
    monkeypatch.setattr(endpoint, "WARN_AGAIN_S", 0.1)
    async with live(echo, sessionResumption={}) as first:
        handle = {"handle": (await first.next("sessionResumptionUpdate"))["newHandle"]}
        draining = asyncio.create_task(echo.app.drain(20))
        await first.next("goAway")
    async with live(echo, sessionResumption=handle) as second:
        await second.next("goAway")
        await second.send(gatewayClose={})
        await draining


async def test_a_forwarded_side_channel_outlives_a_sigterm_and_is_told_when_the_owner_dies(tmp_path):
    with StoreServer() as store, ExitStack() as stack:
        flags = ["serve", "--store", store.url, "--api-key", "key"]
        stack.enter_context(command(tmp_path, "worker", "--model", "echo", "--store", store.url))
        owner = stack.enter_context(command(tmp_path, *flags))
        other = stack.enter_context(command(tmp_path, *flags, "--api-key", "extra"))
        async with as_caller(owner, "key") as call, as_backend(other, "key", call) as backend:
            async with as_backend(other, "extra", call, first="error") as stranger:
                assert stranger.errors() == ["call_not_found"]
            other.terminate()
            await until(lambda: "draining" in other.log.read_text())
            await asyncio.sleep(1.5)
            await backend.type("Still there?")
            await backend.next("response.done")
            owner.kill()
            assert (await backend.rest())[-1]["error"]["code"] == "gateway_lost"
        await until(lambda: other.poll() == 0)
