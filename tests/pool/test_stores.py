"""One contract for every store, on a stepped clock."""

import asyncio
import random
import time
from contextlib import aclosing

import pytest
import redis
import trustme
from msgspec.structs import replace

from gateway.pool.memory import MemoryStore
from gateway.pool.store import LEASE_S, Group, Listing, StoreError, Ticket, TicketStatus
from gateway.pool.valkey import GRACE_S, PREFIX, TIMEOUT_S, ValkeyStore
from tests.support.network import Relay
from tests.support.stores import StoreServer


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now

    async def advance(self, seconds, store, tickets=(), listings=()):
        """With one gateway that goes on renewing these."""
        for _ in range(int(seconds)):
            self.now += 1
            await store.register_workers(listings)
            await store.sync(tickets)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def server():
    with StoreServer() as running:
        yield running


@pytest.fixture
async def valkey(server, clock):
    async with aclosing(ValkeyStore(server.url, clock)) as store:
        await clock.advance(GRACE_S + 1, store)
        yield store


@pytest.fixture(params=["memory", "valkey"])
def store(request, clock):
    return MemoryStore(clock) if request.param == "memory" else request.getfixturevalue("valkey")


def ticket(name, group="", **fields):
    return Ticket(name, group, **{"max_waiting": 10} | fields)


async def test_overflow_workers_take_only_what_the_others_cannot_and_only_after_their_wait(store, clock):
    listings = [Listing("late", "", 5, overflow_after_s=3), Listing("now", "", 1, overflow_after_s=0)]
    listings.append(Listing("own", "", 2))
    await store.register_workers(listings)
    tickets = [ticket(name) for name in "abcde"]
    assert [each.worker for each in await store.sync(tickets)] == ["own", "own", "now", None, None]
    await clock.advance(2, store, tickets, listings)
    await store.release(tickets.pop(0).id)
    assert [each.worker for each in await store.sync(tickets)] == ["own", "now", "own", None]
    await clock.advance(2, store, tickets, listings)
    statuses = await store.sync([*tickets, ticket("new")])
    assert [each.worker for each in statuses] == ["own", "now", "own", "late", None]


async def test_slots_go_to_the_least_loaded_worker_and_the_rest_wait_in_order(store):
    await store.register_workers([Listing("a", "", 1), Listing("b", "", 2), Listing("other", "model é", 5)])
    tickets = [ticket(name) for name in "zyxwv"]
    statuses = await store.sync(tickets)
    assert [(each.worker, each.position) for each in statuses] == [
        ("a", 0),
        ("b", 0),
        ("b", 0),
        (None, 1),
        (None, 2),
    ]
    assert await store.groups() == {"": Group(3, 3, 2), "model é": Group(5, 0, 0)}
    await store.release("z")
    assert await store.sync([ticket("late"), ticket("v")]) == [
        TicketStatus(6, None, 2, 2),
        TicketStatus(5, None, 1, 2),
    ]
    assert (await store.sync([ticket("w")]))[0].worker == "a"


async def test_a_worker_offered_by_several_gateways_counts_once_and_keeps_its_calls_when_withdrawn(store):
    for _ in range(3):
        await store.register_workers([Listing("a", "", 1)])
    await store.sync([ticket("first", owner="http://one"), ticket("second")])
    await store.withdraw("a")
    await store.register_workers([Listing("a", "", 1)])
    assert await store.groups() == {"": Group(1, 1, 1)}
    assert [await store.owner(name) for name in ("first", "second", "none")] == ["http://one", None, None]


async def test_the_line_and_each_key_are_bounded(store):
    await store.register_workers([Listing("a", "", 1)])
    statuses = await store.sync(
        [ticket(str(n), max_waiting=1, key=key, key_limit=1) for n, key in enumerate("aabc")]
    )
    assert [each.refusal for each in statuses] == [None, "too_many_calls", None, "queue_full"]
    await store.release("0")
    assert not (await store.sync([ticket("4", max_waiting=1, key="a", key_limit=1)]))[0].refusal


async def test_what_is_not_renewed_expires(store, clock):
    listings, waiting = [Listing("a", "", 1)], [ticket("waiting")]
    await store.register_workers([*listings, Listing("dead", "elsewhere", 1)])
    await store.sync([ticket("killed"), *waiting])
    await clock.advance(LEASE_S - 1, store, waiting, listings)
    assert await store.groups() == {"": Group(1, 1, 1), "elsewhere": Group(1, 0, 0)}
    await clock.advance(1, store, waiting, listings)
    assert await store.groups() == {"": Group(1, 1, 0)}


async def test_a_call_that_lost_its_worker_goes_to_the_head_of_the_line(store):
    await store.register_workers([Listing("a", "", 1)])
    moved, _ = await store.sync([ticket("moved"), ticket("waiting")])
    await store.withdraw("a")
    await store.release("moved")
    assert (await store.sync([ticket("moved", order=moved.order)]))[0].position == 1


async def test_only_the_gateway_that_a_call_moved_to_last_may_renew_its_ticket(store):
    await store.register_workers([Listing("a", "", 1)])
    first, second, third = (ticket("call", owner=f"http://{n}", moves=n) for n in range(3))
    await store.sync([first])
    assert await store.sync([third]) == [TicketStatus(1, "a")]
    for late in (first, replace(second, order=1, worker="b")):
        assert await store.sync([late]) == [TicketStatus(refusal="moved")]
    assert await store.owner("call") == "http://2" and await store.groups() == {"": Group(1, 1, 0)}


async def test_both_stores_agree_on_a_random_history(valkey, clock):
    memory, chance, tickets = MemoryStore(clock), random.Random(1), {}
    for step in range(3000):
        name, url, group = f"t{chance.randrange(25)}", f"w{chance.randrange(5)}", chance.choice(["", "m"])
        held = tickets.setdefault(
            name, ticket(name, group, max_waiting=4, key=chance.choice("ab"), key_limit=8)
        )
        method, *arguments = chance.choice(
            [
                ("register_workers", [Listing(url, "m" * (url > "w2"), chance.randint(1, 3))]),
                ("groups",),
                ("release", name),
                ("withdraw", url),
            ]
            + [("sync", [replace(held, moves=chance.choice([0, 0, 0, 1]))])] * 5
        )
        clock.now += chance.choice([0, 0, 0.25])
        answer = await getattr(memory, method)(*arguments)
        assert await getattr(valkey, method)(*arguments) == answer, step
        if method == "sync":
            tickets[name] = replace(held, order=answer[0].order or None, worker=answer[0].worker)
        elif method == "release":
            del tickets[name]


async def test_a_store_that_restarts_empty_learns_every_lease_before_it_admits_anyone(server, valkey, clock):
    listings = [Listing("a", "", 1)]
    server.kill()
    with pytest.raises(StoreError):
        await valkey.groups()
    server.start()
    await valkey.register_workers(listings)
    with pytest.raises(StoreError, match="starting"):
        await valkey.owner("holder")
    waiting, holder = ticket("waiting", order=8), ticket("holder", order=7, worker="a")
    assert await valkey.sync([waiting, ticket("new")]) == [
        TicketStatus(8, None, 1, 1),
        TicketStatus(refusal="store_unavailable"),
    ]
    await clock.advance(GRACE_S, valkey, [holder, waiting], listings)
    assert await valkey.sync([ticket("new"), holder]) == [TicketStatus(9, None, 2, 2), TicketStatus(7, "a")]


async def test_a_gateway_that_stalls_does_not_blame_the_store(server):
    address = f"127.0.0.1:{server.port}"
    async with (
        Relay(address, delay_s=0.05) as relay,
        aclosing(ValkeyStore(server.url.replace(address, relay.address))) as store,
    ):
        asyncio.get_running_loop().call_later(0.01, time.sleep, TIMEOUT_S + 0.1)
        assert await store.groups() == {}
        server.freeze()
        with pytest.raises(StoreError, match="did not answer in time"):
            await store.groups()


async def test_tls_and_a_wrong_password(tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = ["--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
    with StoreServer("--port", 0, "--tls-port", "{port}", *tls) as server:
        url = server.url.replace("redis", "rediss") + f"?ssl_ca_certs={ca}"
        async with (
            aclosing(ValkeyStore(url)) as store,
            aclosing(ValkeyStore(url.replace("secret", "x"))) as wrong,
        ):
            assert await store.groups() == {}
            with pytest.raises(StoreError, match="password"):
                await wrong.groups()


async def test_the_ledger_heals_whichever_key_is_evicted_and_the_policy_is_warned_of(server, clock, caplog):
    workers = [Listing("a", "", 1), Listing("b", "other", 1)]
    async with aclosing(ValkeyStore(server.url, clock)) as store:
        with redis.Redis.from_url(server.url) as client:
            tickets = [Ticket("one", "", 5, "key", order=1, worker="a"), Ticket("two", "", 5, "key", order=2)]
            await clock.advance(GRACE_S + 2, store, tickets, workers)
            keys, whole = client.keys(f"{PREFIX}:*"), await store.groups()
            assert len(keys) == 12 and whole == {"": Group(1, 1, 1), "other": Group(1, 0, 0)}
            for key in keys:
                client.delete(key)
                await clock.advance(GRACE_S + 2, store, tickets, workers)
                assert await store.groups() == whole and set(client.keys(f"{PREFIX}:*")) == set(keys), key
            await store.release("one")
            assert (await store.sync(tickets[1:]))[0].worker == "a"
            client.config_set("maxmemory", 10**8, "maxmemory-policy", "allkeys-lru")
        await store.warn_of_eviction()
    assert "allkeys-lru" in caplog.text


async def test_with_a_fill_order_each_worker_is_full_before_the_next_gets_a_call(store):
    await store.register_workers([Listing("b", "", 2, fill_order=0), Listing("a", "", 2, fill_order=1)])
    tickets = [ticket(name, about=name, key=name) for name in "vwxyz"]
    assert [each.worker for each in await store.sync(tickets)] == ["b", "b", "a", "a", None]
    await store.release("v", "x", "z")
    assert [each.worker for each in await store.sync([ticket("s"), ticket("t"), ticket("u")])] == [
        "b",
        "a",
        None,
    ]
    assert (sorted(await store.calls_of(None)), await store.calls_of("w")) == (["w", "y"], ["w"])
