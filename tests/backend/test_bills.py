"""A bill arrives whatever happens to the gateway or the receiver, and says what really happened."""

import asyncio
import os
import stat
import time
from collections import Counter
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from duplex import Capabilities, Model, conversation
from gateway.base.errors import UserError
from gateway.models.echo import Echo
from gateway.pool.valkey import ValkeyStore
from gateway.reporting import queue, webhooks
from gateway.reporting.queue import SqliteQueue, ValkeyQueue, Webhook
from gateway.transports.websocket import resumable
from tests.dialects.test_gemini import live
from tests.support.backends import Receiver, as_caller, follow, hooked, id_of
from tests.support.media import level, tone
from tests.support.models import Answerer
from tests.support.servers import gateway, gateway_for, hasty, started, until, worker
from tests.support.stores import StoreServer

KEY = "shop-key"


@asynccontextmanager
async def billing(folder, model, **options):
    async with (
        Receiver(**options).running() as hooks,
        gateway_for(model, tenants=hooked(folder, hooks.url)) as server,
    ):
        server.hooks = hooks
        yield server


async def bill_of(server):
    await until(lambda: server.hooks.bills)
    return server.hooks.bills[0]


def texts(bill):
    return [turn["text"] for turn in bill["transcript"]]


@pytest.fixture(params=["sqlite", "valkey"])
def store_url(request):
    if request.param == "sqlite":
        yield None
    else:
        with StoreServer() as store:
            yield store.url


async def test_a_killed_gateways_calls_are_billed_up_to_their_last_checkpoint(tmp_path, store_url):
    async with Receiver().running() as hooks, worker(Echo()) as served:
        flags = ["serve", "--worker", served.url, "--tenants", hooked(tmp_path, hooks.url)]
        flags += ["--store", store_url] if store_url else []
        async with hasty(tmp_path, *flags) as first, as_caller(first, KEY) as call:
            began = time.monotonic()
            await call.type("Hello")
            await asyncio.sleep(5)
            first.kill()
            lived_s = time.monotonic() - began
        async with hasty(tmp_path, *flags):
            await until(lambda: hooks.bills, 40)
    (bill,) = hooks.bills
    assert (bill["id"], bill["reason"], bill["partial"]) == (id_of(call), "gateway_lost", True)
    assert 0.9 < bill["slot_s"] < lived_s + 1 and texts(bill)[0] == "Hello" and bill["output_tokens"]


async def test_a_bill_outlasts_a_receiver_that_is_down_and_a_restart(tmp_path, monkeypatch, store_url):
    monkeypatch.setattr(webhooks, "LONGEST_PAUSE_S", 1)
    async with Receiver(*[503] * 1000).running() as hooks, worker(Echo()) as served:
        settings = {"tenants": hooked(tmp_path, hooks.url), "store": store_url}
        with monkeypatch.context() as long_ago:
            now = time.time
            long_ago.setattr(time, "time", lambda: now() - 71 * 3600)
            async with gateway(served.url, **settings) as server, as_caller(server, KEY) as call:
                await call.finish()
        tried = len(hooks.tries)
        async with gateway(served.url, **settings):
            await until(lambda: len(hooks.tries) >= tried + 2)
            hooks.statuses.clear()
            await until(lambda: len(hooks.events) == 2)
    assert [(bill["reason"], bill["partial"]) for bill in hooks.bills] == [("client_closed", False)]


async def test_the_default_file_is_private_and_forgets_what_was_delivered(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    async with Receiver().running() as hooks:
        flags = ["serve", "--worker", "echo", "--tenants", hooked(tmp_path, hooks.url), "--processes", 2]
        async with started(tmp_path, *flags) as server, as_caller(server, KEY) as call:
            await call.type("A secret.")
            await call.finish()
    (file,) = Path(os.environ["XDG_STATE_HOME"], "duplex-gateway").iterdir()
    assert texts(hooks.bills[0])[0] == "A secret." and b"A secret." not in file.read_bytes()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


async def test_a_file_that_cannot_be_written_stops_the_start(tmp_path):
    with pytest.raises(UserError, match="--webhook-queue"):
        async with gateway_for(
            Echo(), tenants=hooked(tmp_path, "http://127.0.0.1:9"), webhook_queue=tmp_path
        ):
            pass


async def test_a_drain_that_ends_eighty_calls_delivers_all_their_bills_to_a_slow_receiver(tmp_path):
    async with Receiver(delay_s=1).running() as hooks, AsyncExitStack() as calls:
        async with gateway_for(Echo(), tenants=hooked(tmp_path, hooks.url)) as server:
            ids = [id_of(await calls.enter_async_context(as_caller(server, KEY))) for _ in range(80)]
        assert sorted(bill["id"] for bill in hooks.bills) == sorted(ids)


async def test_time_without_a_worker_is_not_billed(tmp_path):
    async with Receiver().running() as hooks, AsyncExitStack() as alive:
        served = await alive.enter_async_context(worker(Echo()))
        async with gateway(served.url, tenants=hooked(tmp_path, hooks.url)) as server:
            began = time.monotonic()
            async with as_caller(server, KEY) as call:
                await asyncio.sleep(1)
                await alive.aclose()
                await call.next("gateway.warning")
                on_worker_s = time.monotonic() - began
                await asyncio.sleep(2)
    assert 0.99 <= hooks.bills[0]["slot_s"] <= on_worker_s + 0.01


async def test_time_away_is_billed_only_to_a_client_that_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(resumable, "RESUME_GRACE_S", 3)
    async with billing(tmp_path, Echo()) as server:
        began = time.monotonic()
        async with live(server, f"?key={KEY}", sessionResumption={}):
            (left,) = server.registry.calls.values()
        await until(lambda: left.state.left_at is not None)
        there_s = time.monotonic() - began
        async with as_caller(server, KEY, "&resumable=1") as call:
            call.socket.transport.abort()
            await asyncio.sleep(1)
            assert await follow(call, KEY, server)
            await call.finish()
        await until(lambda: len(server.hooks.bills) == 2)
    seconds = {bill["id"]: bill["slot_s"] for bill in server.hooks.bills}
    assert seconds[left.id] <= there_s + 0.01 and seconds[id_of(call)] >= 0.99


class Counting(Echo):
    async def respond(self, prompt):
        yield {"text": f"Reply to {prompt.history[-1].text}", "end_of_turn": True}


@pytest.mark.parametrize("is_cut", [False, True])
async def test_the_transcript_of_a_long_call_is_whole_or_says_that_it_is_not(tmp_path, monkeypatch, is_cut):
    if is_cut:
        monkeypatch.setattr(conversation, "MAX_ARCHIVED_CHARACTERS", 1000)
    async with billing(tmp_path, Counting()) as server, as_caller(server, KEY) as call:
        await call.configure(output_modalities=["text"])
        for number in range(312):
            await call.type(str(number))
            await call.next("response.done")
        await call.finish()
        bill = await bill_of(server)
    whole = [text for number in range(312) for text in (str(number), f"Reply to {number}")]
    assert (texts(bill) == whole, bill["transcript_cut"]) == (not is_cut, is_cut)
    assert texts(bill)[:10] + texts(bill)[-10:] == whole[:10] + whole[-10:]


class SlowToTranscribe(Answerer):
    def cue(self, cue):
        time.sleep(1)
        yield from super().cue(cue)


class SlowListener(Model):
    """A duplex model."""

    def listen(self, unit):
        time.sleep(1)
        yield {"transcript": "a question"}


@pytest.mark.parametrize("model", [SlowListener, SlowToTranscribe])
async def test_the_last_turn_is_there_although_the_caller_hung_up_before_its_transcript(tmp_path, model):
    async with billing(tmp_path, model()) as server:
        async with as_caller(server, KEY) as call:
            await call.configure(turn_detection=None)
            await call.append(level(1000, 0.6))
            if model is SlowToTranscribe:
                await call.send("input_audio_buffer.commit")
        assert texts(await bill_of(server)) == ["a question"]


class Talker(Model):
    capabilities = Capabilities(sample_rate=16_000)

    def listen(self, unit):
        for second in range(26):
            yield {"audio": tone(1), "text": f" {second}", "end_of_turn": second == 25}


@pytest.mark.parametrize("query", ["", "&resumable=1"])
async def test_the_transcript_has_only_what_was_played_before_the_caller_left(tmp_path, monkeypatch, query):
    monkeypatch.setattr(resumable, "RESUME_GRACE_S", 4)
    async with billing(tmp_path, Talker()) as server:
        async with as_caller(server, KEY, query) as call:
            await call.configure()
            began = time.monotonic()
            await call.append(level(1000))
            await call.next("response.done")
            await asyncio.sleep(2.1)
        played_s = time.monotonic() - began
        (heard,) = texts(await bill_of(server))
    assert heard.startswith(" 0 1") and len(heard.split()) <= played_s + 1


async def test_both_queues_keep_the_newest_version_lend_it_once_and_bound_each_tenant(
    tmp_path, monkeypatch, store_url
):
    async def exchange(*writes, busy=(), checkpoints=False):
        answer = await waiting.exchange(writes, Counter(busy), checkpoints)
        return sorted((each.id, each.version, each.body) for each in answer.due), answer.refused

    monkeypatch.setattr(queue, "MAX_TENANT_BYTES", 10)
    async with aclosing(ValkeyStore(store_url or "redis://unused")) as store:
        waiting = ValkeyQueue(store) if store_url else SqliteQueue(tmp_path / "queue")
        bill = Webhook("a", "shop", version := 3 << 32, "ünï")
        assert await exchange(replace(bill, is_checkpoint=True), replace(bill, version=1)) == ([], [])
        assert await exchange(checkpoints=True) == ([("a", version, "ünï")], [])
        assert await exchange(checkpoints=True) == ([], [])
        large = Webhook("b", "shop", 0, "123456")
        other = replace(large, id="c", tenant_id="other")
        assert await exchange(bill, large, other, busy=["shop"] * 32) == ([("c", 0, "123456")], ["b"])
        delivered = replace(bill, version=version + 1, body="", due_at=time.time() + 60)
        assert await exchange(delivered, bill, large) == ([("b", 0, "123456")], [])
