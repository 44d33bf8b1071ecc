import asyncio
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from openai import OpenAI

from gateway.models.echo import Echo
from gateway.reporting import webhooks
from tests.support.backends import SECRET, Receiver, as_caller, ask, hooked, id_of, secret
from tests.support.clients import spoken_turn
from tests.support.media import tone
from tests.support.models import Agent, Answerer
from tests.support.servers import free_port, gateway_for, until
from tests.support.stores import wait_for_port

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(webhooks, "LONGEST_PAUSE_S", 0.01)
    monkeypatch.setattr(webhooks, "POLL_S", 0.05)


async def test_both_webhooks_are_retried_and_verified_and_the_second_can_be_billed(tmp_path):
    async with (
        Receiver(500, 404).running() as backend,
        gateway_for(Answerer(), slots=1, tenants=hooked(tmp_path, backend.url), api_keys=["other"]) as server,
    ):
        token = await secret(server, "shop-key", metadata={"user": "7"})
        async with (
            as_caller(server, "other") as ahead,
            as_caller(server, token, first="session.queued") as call,
        ):
            await asyncio.sleep(0.5)
            await ahead.finish()
            await call.configure(turn_detection=None)
            await until(lambda: backend.events)
            await spoken_turn(call)
            await call.send("session.close", after_playback=True)
            await call.rest()
        await until(lambda: len(backend.events) == 2)
    started, ended = backend.events
    assert (started["type"], ended["type"], started["data"]["id"]) == (
        "call.started",
        "call.ended",
        id_of(call),
    )
    assert len({headers["webhook-id"] for headers, _ in backend.tries}) == 2 and len(backend.tries) == 4
    for headers, body in backend.tries:
        OpenAI(api_key="unused", webhook_secret=SECRET).webhooks.unwrap(body, headers)
    data = ended["data"]
    assert (data["tenant"], data["metadata"], data["reason"]) == ("shop", {"user": "7"}, "client_closed")
    assert data["waited_s"] >= 0.5 and data["slot_s"] > 0 and data["output_tokens"] == 11
    assert [list(turn.values()) for turn in data["transcript"]] == [
        ["user", "a question"],
        ["assistant", "First sentence. Second sentence."],
    ]


@pytest.mark.parametrize(
    ("limit", "why"), [("webhooks.RETRY_FOR_S", "ConnectError"), ("queue.MAX_TENANT_BYTES", "too many")]
)
async def test_a_dead_backend_delays_no_call_and_its_loss_is_logged_and_counted(
    tmp_path, monkeypatch, caplog, limit, why
):
    monkeypatch.setattr(f"gateway.reporting.{limit}", 1)
    async with gateway_for(Echo(), tenants=hooked(tmp_path, f"http://127.0.0.1:{free_port()}")) as server:
        async with as_caller(server, "shop-key") as call:
            assert (await call.finish())[-1]["reason"] == "client_closed"
        await until(lambda: caplog.text.count("a webhook was lost") == 2)
        assert 'duplex_webhooks_lost_total{tenant="shop"}' in (await ask(server, "shop-key", "/metrics")).text
    lost = [record.fields for record in caplog.records if record.message == "a webhook was lost"]
    assert len(lost) == 2 and why in lost[0]["why"]


class Clerk(Agent):
    def respond(self, prompt):
        last = prompt.history[-1] if prompt.history else None
        if last and last.role == "user":
            yield {"tool_call": {"name": prompt.persona.tools[0].name, "arguments": {}}}
        else:
            yield {"audio": tone(0.1, 24_000), "text": last.text if last else "Welcome. "}


async def test_the_example_backend_greets_runs_its_private_tool_and_prints_a_bill(tmp_path):
    port = free_port()
    (file := tmp_path / "tenants.toml").write_text(
        (EXAMPLES / "tenants.toml").read_text().replace("9000", str(port))
    )
    async with gateway_for(Clerk(), tenants=file) as server, httpx.AsyncClient() as http:
        command = [sys.executable, EXAMPLES / "backend.py", file, server.http, str(port)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as backend:
            try:
                await asyncio.to_thread(wait_for_port, port, 60)
                link = (await http.get(f"http://127.0.0.1:{port}/kiosk/call")).headers["location"]
                async with as_caller(server, link.partition("#key=")[2]) as call:
                    await call.next("response.done")
                    await call.type("Where is my order?")
                    while "warehouse" not in call.text():
                        await call.next("response.done")
                    await call.finish()
                assert (await asyncio.to_thread(backend.stdout.readline)).startswith("bill: kiosk ")
                assert (
                    await http.post(f"http://127.0.0.1:{port}/shop/webhook", content=b"{}")
                ).status_code == 401
            finally:
                backend.kill()
    assert call.text() == "Welcome. It left the warehouse today." and "last_order" not in str(call.events)
