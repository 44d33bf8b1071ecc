"""Whatever fails in a move, one gateway has the call afterwards or it has ended, and it is billed once."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest

from gateway.base.tasks import in_background
from gateway.models.echo import Echo
from gateway.moves import mover, saved_call
from gateway.transports.forwarding import Forwarder
from gateway.transports.websocket import journal
from tests.support.backends import Receiver, as_caller, follow, hooked, id_of, secret
from tests.support.media import level, solid
from tests.support.models import Witness
from tests.support.network import Relay
from tests.support.servers import gateway, hasty, started, until, worker
from tests.support.stores import StoreServer

KEY = "shop-key"
STEPS = ["before the check", "once frozen", "with the answer lost"]
pytestmark = pytest.mark.logs_error("the store is unreachable")


@asynccontextmanager
async def fleet(folder, model=None, slots=None, delay_s=0):
    """Two gateways, and their store, worker and webhook receiver."""
    async with AsyncExitStack() as stack:
        enter, store = stack.enter_async_context, stack.enter_context(StoreServer())
        address = f"127.0.0.1:{store.port}"
        url = store.url.replace(address, (await enter(Relay(address, delay_s=delay_s / 2))).address)
        hooks, served = await enter(Receiver().running()), await enter(worker(model or Echo(), slots=slots))
        settings = {"store": url if delay_s else store.url, "tenants": hooked(folder, hooks.url)}
        old, new = [await enter(gateway(served.url, **settings)) for _ in range(2)]
        await until(lambda: old.app._running[1].mover._adopters)
        flags = ["serve", "--store", store.url, "--worker", served.url, "--tenants", settings["tenants"]]
        yield SimpleNamespace(store=store, hooks=hooks, old=old, new=new, enter=enter, flags=flags)


def inject(monkeypatch, step, fault):
    """Once, at that step of the first move."""
    post, happened = Forwarder.post, asyncio.Event()

    async def faulty(self, url, *rest):
        if happened.is_set() or url.endswith("check") != (step == STEPS[0]):
            return await post(self, url, *rest)
        happened.set()
        if step == STEPS[2]:
            assert (await post(self, url, *rest)).is_success
        await fault()
        if step == STEPS[2]:
            raise httpx.ReadTimeout("lost")
        return await post(self, url, *rest)

    monkeypatch.setattr(Forwarder, "post", faulty)
    return happened


async def echoes(call, value):
    await call.append(level(value))
    while level(value, 0.1) not in call.audio():
        await call.next("response.output_audio.delta")


async def talking(running):
    call = await running.enter(as_caller(running.old, KEY, "&resumable=1"))
    await call.configure()
    await echoes(call, 5)
    return call


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("fault", ["freezes", "fills", "restarts"])
async def test_the_move_is_tried_again_after_the_store(tmp_path, monkeypatch, fault, step):
    monkeypatch.setattr(mover, "QUIET_WITHIN_S", 0)
    async with fleet(tmp_path) as running:
        store, old, new = running.store, running.old, running.new

        async def for_a_moment():
            {"freezes": store.freeze, "fills": store.fill, "restarts": store.kill}[fault]()
            mend = {"freezes": lambda: store.freeze(False), "fills": lambda: store.fill(False)}
            asyncio.get_running_loop().call_later(3, mend.get(fault, store.start))

        call, happened = await talking(running), inject(monkeypatch, step, for_a_moment)
        await old.app.drain(60)
        assert happened.is_set() and list(new.registry.calls) == [id_of(call)]
        await call.rest()
        assert call.socket.close_code == 1012 and await follow(call, KEY, new)
        await echoes(call, 6)
        await call.finish()
        await until(lambda: running.hooks.bills)
    (bill,) = running.hooks.bills
    assert (bill["reason"], bill["partial"]) == ("client_closed", False)


@pytest.mark.parametrize("step", STEPS)
async def test_the_call_goes_to_another_when_its_target_dies(tmp_path, monkeypatch, step):
    monkeypatch.setattr(mover, "QUIET_WITHIN_S", 0)
    async with fleet(tmp_path) as running, hasty(tmp_path, *running.flags) as doomed:
        await until(lambda: len(running.old.app._running[1].mover._adopters) == 2)
        monkeypatch.setattr(
            mover.random, "sample", lambda all, _: sorted(all, key=lambda a: a.url != doomed.http)
        )

        async def die():
            doomed.kill()
            await asyncio.to_thread(doomed.wait)

        call, happened = await talking(running), inject(monkeypatch, step, die)
        await running.old.app.drain(60)
        await call.rest()
        assert happened.is_set() and await follow(call, KEY, running.new)
        await echoes(call, 6)
        await call.finish()
        await until(lambda: running.hooks.bills)
    assert [bill["reason"] for bill in running.hooks.bills] == ["client_closed"]


@pytest.mark.parametrize("step", STEPS)
async def test_there_is_one_bill_when_the_drain_runs_out(tmp_path, monkeypatch, hasty_bills, step):
    monkeypatch.setattr(mover, "QUIET_WITHIN_S", 0)
    async with fleet(tmp_path) as running:
        call, happened = await talking(running), inject(monkeypatch, step, asyncio.Event().wait)
        await running.old.app.drain(3)
        await call.rest()
        assert happened.is_set() and bool(running.new.registry.calls) == (step == STEPS[2])
        if step == STEPS[2]:
            assert await follow(call, KEY, running.new)
            await asyncio.sleep(12)  # The first gateway's checkpoint would be due now.
            await call.finish()
        await until(lambda: running.hooks.bills, 40)
    (bill,) = running.hooks.bills
    assert bill["reason"] == ["server_shutdown", "gateway_lost", "client_closed"][STEPS.index(step)]


async def test_a_gateway_that_took_a_call_too_late_drops_it_without_a_bill(tmp_path, monkeypatch):
    monkeypatch.setattr(mover, "QUIET_WITHIN_S", 0)
    async with fleet(tmp_path) as running:
        old, new = running.old, running.new

        async def stop_moving():
            monkeypatch.setattr(mover, "RETRY_S", 60)

        call = await talking(running)
        inject(monkeypatch, STEPS[2], stop_moving)
        async with in_background(old.app.drain(60)):
            await call.rest()
            assert await follow(call, KEY, new)  # It is forwarded to the gateway that took the call back.
            await echoes(call, 6)
            assert not new.registry.calls
            await call.finish()
            await until(lambda: running.hooks.bills)
    assert [bill["reason"] for bill in running.hooks.bills] == ["client_closed"]


@pytest.mark.logs_error("cannot be saved")
@pytest.mark.parametrize("flaw", ["later version", "unsavable"])
async def test_a_call_that_cannot_move_stays_undisturbed_and_the_others_move(tmp_path, monkeypatch, flaw):
    async with fleet(tmp_path) as running:
        stuck, other = await talking(running), await talking(running)
        encode = saved_call.SavedCall.encode

        def flawed(saved):
            if saved.ticket.id == id_of(stuck):
                saved.version = saved.version + 1 if flaw == "later version" else 1 << 70
            return encode(saved)

        monkeypatch.setattr(saved_call.SavedCall, "encode", flawed)
        monkeypatch.setattr(mover, "QUIET_WITHIN_S", 0)
        async with in_background(running.old.app.drain(60)):
            while "server_draining" not in stuck.warnings():
                await stuck.next("gateway.warning")
            await echoes(stuck, 6)
            await other.rest()
            assert list(running.new.registry.calls) == [id_of(other)]


async def move_all(running, leave, count, source):
    calls = [await running.enter(as_caller(source, KEY, "&resumable=1", first=None)) for _ in range(count)]
    await asyncio.gather(*(call.next("session.created") for call in calls))

    async def go_on(call):
        await call.rest()
        assert call.socket.close_code == 1012 and await follow(call, KEY, running.new)
        await call.finish()

    await asyncio.gather(leave(), *map(go_on, calls))
    await until(lambda: len(running.hooks.bills) >= count)
    return sorted(map(id_of, calls))


async def test_eighty_calls_move_within_the_drain_although_the_store_is_slow(tmp_path):
    async with fleet(tmp_path, delay_s=0.3) as running:
        ids = await move_all(running, lambda: running.old.app.drain(20), 80, running.old)
    assert sorted(bill["id"] for bill in running.hooks.bills) == ids


async def test_six_processes_that_drain_together_give_their_calls_to_a_gateway_that_stays(tmp_path):
    async with fleet(tmp_path) as running:
        await running.old.app.drain(0)
        source = await running.enter(started(tmp_path, *running.flags, "--processes", 6, timeout_s=120))
        ids = await move_all(running, lambda: asyncio.to_thread(source.terminate), 60, source)
    assert sorted(bill["id"] for bill in running.hooks.bills) == ids


async def test_a_client_that_is_away_during_the_move_gets_what_it_missed(tmp_path, monkeypatch):
    async with fleet(tmp_path) as running:
        call = await talking(running)
        await call.append(level(6))
        held = running.old.app._running[1].mover._resumables.by_id[id_of(call)]
        await until(lambda: "unit 1" in "".join(held.journal.since(0)))
        call.socket.transport.abort()
        monkeypatch.setattr(journal, "time", SimpleNamespace(time=lambda: time.time() + 12))
        await running.old.app.drain(20)
        assert await follow(call, KEY, running.new)
        while "unit 1" not in call.text():
            await call.next("response.output_audio_transcript.delta")


async def test_queued_callers_keep_their_places_and_what_they_have_sent(tmp_path):
    async with fleet(tmp_path, model := Witness(), slots=1) as running:
        old, new, enter = running.old, running.new, running.enter
        ahead = await enter(as_caller(new, KEY))
        token = await secret(old, KEY, one_call=True)
        queued = await enter(as_caller(old, token, "&resumable=1", first="session.queued"))
        plain = await enter(as_caller(old, KEY, first="session.queued"))
        behind = await enter(as_caller(new, KEY, first="session.queued"))
        await queued.send("session.update", session={"instructions": "Be kind."})
        await queued.frame(solid("red"))
        await queued.append(level(7, 2))
        await queued.send("session.event_ack", server_event_seq=1)
        await queued.send("session.heartbeat")
        await queued.next("session.heartbeat_ack")

        await old.app.drain(20)
        await queued.rest()
        assert (await plain.rest())[-1]["reason"] == "server_draining" and await follow(queued, token, new)
        assert (await queued.next("session.queue_update"))["position"] == 1
        async with as_caller(new, token, first="error") as second_use:
            assert second_use.errors() == ["invalid_api_key"]
        await ahead.finish()
        await queued.next("response.output_audio.delta")
        assert not behind.all("session.created")
    assert model.openings[-1].persona.instructions == "Be kind." and model.units[0].base


async def test_an_event_that_is_sent_again_after_a_move_counts_once(tmp_path):
    async def say(call, seq):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": f"No. {seq}"}]}
        await call.send("conversation.item.create", item=item, client_event_seq=seq)

    async with fleet(tmp_path) as running:
        await say(call := await talking(running), 1)
        await call.next("conversation.item.done")
        await running.old.app.drain(4)
        await call.rest()
        assert await follow(call, KEY, running.new)
        for seq in (1, 2):
            await say(call, seq)
        await call.send("session.heartbeat")
        assert (await call.next("session.heartbeat_ack"))["client_event_seq"] == 2
        await call.finish()
        await until(lambda: running.hooks.bills)
    transcript = running.hooks.bills[0]["transcript"]
    assert [turn["text"] for turn in transcript if turn["role"] == "user"] == ["No. 1", "No. 2"]


async def test_only_a_gateway_of_the_same_store_may_hand_over_a_call(tmp_path):
    async with fleet(tmp_path) as running, httpx.AsyncClient() as http:
        for token in (KEY, ""):
            headers = {"Authorization": f"Bearer {token}".strip()}
            assert (await http.post(running.new.http + mover.PATH, headers=headers)).status_code == 401
