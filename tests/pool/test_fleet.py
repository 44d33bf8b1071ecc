"""GPUs come and go without a restart."""

import asyncio
import signal
from contextlib import AsyncExitStack

import httpx
import pytest

from duplex import Capabilities, Model
from gateway.base.errors import UserError
from gateway.base.fleet import Fleet
from gateway.links.base import LinkOptions
from gateway.links.schemes import make_endpoint
from gateway.models.echo import Echo
from tests.pool.test_scale_out import nginx
from tests.support.clients import client, microphone
from tests.support.media import level, tone
from tests.support.models import Answerer, Witness
from tests.support.servers import gateway, started, until, worker


def write(path, **workers):
    """Each is a URL, or a URL and whether to drain it."""
    entries = {name: (each, False) if isinstance(each, str) else each for name, each in workers.items()}
    tables = (
        f'[workers.{name}]\nurl = "{url}"\ndrain = {str(drain).lower()}\n'
        for name, (url, drain) in entries.items()
    )
    path.write_text("[workers]\n" + "".join(tables))
    return path


async def get(server, path):
    async with httpx.AsyncClient() as http:
        return await http.get(server.http + path)


class Greeter(Model):
    """Duplex, at Moshi's pace. It speaks once, and keeps what it was opened with."""

    capabilities = Capabilities(step_ms=80, slots=4, features=frozenset({"instructions"}))

    def __init__(self):
        self.openings, self.units = [], []

    def open(self, call):
        self.openings.append(call)

    def listen(self, unit):
        self.units.append(unit)
        if unit.index == 3:
            yield {"audio": tone(0.3, 24_000), "text": "Hello there.", "end_of_turn": True}


async def test_a_duplex_call_leaves_a_drained_worker_in_a_quiet_moment_and_only_if_another_has_room(tmp_path):
    old, new, file = Greeter(), Greeter(), tmp_path / "workers.toml"
    async with (
        worker(old) as first,
        worker(new) as second,
        gateway(workers_file=write(file, one=first.url)) as server,
        client(server) as call,
        microphone(call) as say,
    ):
        await call.configure(instructions="Be kind.")
        await call.next("response.done")
        write(file, one=(first.url, True))
        server.app.reload()
        await until(lambda: not server.app.ready)
        heard = len(old.units)
        await until(lambda: len(old.units) > heard + 15)
        assert 'duplex_worker_draining{worker="one"} 1' in (await get(server, "/metrics")).text
        say(tone(2))
        await until(lambda: old.units[-1].audio.max() > 0.1)
        write(file, two=second.url)
        server.app.reload()
        await until(lambda: new.units)
        await until(lambda: server.registry.pool.groups[""].busy == 1)
        metrics = (await get(server, "/metrics")).text
        await call.finish()
    assert (
        'duplex_worker_calls{worker="one"} 0' in metrics and 'duplex_worker_calls{worker="two"} 1' in metrics
    )
    assert new.units[0].index == old.units[-1].index + 1 and max(unit.audio.max() for unit in new.units) < 0.1
    assert (new.openings[0].persona.instructions, new.openings[0].history[-1].text) == (
        "Be kind.",
        "Hello there.",
    )
    assert call.warnings() == ["model_reopening"]


async def test_a_turn_based_call_with_no_microphone_moves_too_and_a_bad_file_changes_nothing(tmp_path):
    new, file = Answerer(), tmp_path / "workers.toml"
    async with worker(Answerer()) as first, worker(new) as second:
        flags = "--workers-file", write(file, one=first.url), "--processes", 2
        async with started(tmp_path, "serve", *flags) as server, client(server) as call:
            await call.type("One.")
            await call.next("response.done")
            file.write_text("")
            server.send_signal(signal.SIGHUP)
            await until(lambda: "the workers stay as they were" in server.log.read_text())
            write(file, two=second.url)
            server.send_signal(signal.SIGHUP)
            async with asyncio.timeout(30):
                while 'duplex_worker_calls{worker="two"} 1' not in (await get(server, "/metrics")).text:
                    await asyncio.sleep(0.2)
            await call.type("Two.")
            await call.next("response.done")
    assert [turn.text for turn in new.prompts[0].history] == [
        "One.",
        "First sentence. Second sentence.",
        "Two.",
    ]


async def test_a_caller_reaches_the_queue_with_no_worker_and_is_served_by_the_first_that_comes(tmp_path):
    async with (
        worker(Echo()) as gpu,
        gateway(workers_file=write(file := tmp_path / "w"), wait=False) as server,
    ):
        with nginx(tmp_path, server) as front:
            statuses = [(await get(front, path)).status_code for path in ("/readyz", "/readyz?queue")]
            async with client(front, "/v1/realtime?model=large", "session.queued") as call:
                await until(lambda: server.registry.pool.has_queue(""))
                assert 'duplex_waiting_calls{model="default"} 1' in (await get(front, "/metrics")).text
                write(file, gpu=f"{gpu.url}?model=large")
                server.app.reload()
                await call.next("session.created")
        await server.app.drain(0)
        statuses.append((await get(server, "/readyz?queue")).status_code)
    assert statuses == [503, 200, 503] and call.events[0]["slots"] == 0


async def test_an_idle_worker_shows_no_calls_and_a_misspelt_option_is_named(tmp_path, caplog):
    caplog.set_level("INFO")
    async with (
        worker(Echo()) as gpu,
        gateway(workers_file=write(tmp_path / "w", gpu=f"{gpu.url}?slotz=sesame")) as server,
    ):
        assert 'duplex_worker_calls{worker="gpu"} 0' in (await get(server, "/metrics")).text
    (ready,) = [line for line in caplog.messages if "is ready" in line]
    assert ready.endswith("passed to the server: ?slotz") and "sesame" not in ready


async def test_workers_are_filled_in_their_order():
    models = [Witness(slots=2), Witness(slots=2)]
    async with AsyncExitStack() as stack:
        urls = [(await stack.enter_async_context(worker(model))).url for model in models]
        server = await stack.enter_async_context(gateway(*urls, fill_workers=True))
        await until(lambda: server.registry.pool.slots_of("") == 4)
        for count in (1, 2, 3):
            await (call := await stack.enter_async_context(client(server))).configure()
            await call.append(level(1))
            await until(lambda count=count: sum(len(model.units) for model in models) == count)
            assert len(models[0].units) == min(2, count)


async def test_a_live_call_whose_worker_dies_waits_longer_than_a_new_caller_may():
    async with worker(Echo()) as spare:
        spare.draining = True
        served = await (first := worker(Echo())).__aenter__()
        async with gateway(served.url, spare.url, max_wait_s=0.5) as server, client(server) as call:
            await first.__aexit__(None, None, None)
            await call.next("gateway.warning")
            async with client(server, first="error") as late:
                assert "no model became available" in late.events[-1]["error"]["message"]
            await asyncio.sleep(0.5)
            spare.draining = False
            assert (await call.next("gateway.worker_back", "error"))["type"] == "gateway.worker_back"


async def test_the_operators_key_lists_every_tenants_calls(tmp_path):
    (tenants := tmp_path / "tenants").write_text('[tenants.a]\nkeys = ["a"]\n[tenants.b]\nkeys = ["b"]')
    async with worker(Echo()) as served, AsyncExitStack() as stack:
        server = await stack.enter_async_context(
            gateway(served.url, tenants=tenants, api_keys=["operator", "other"])
        )
        for key in ("a", "b", "operator", "other"):
            await stack.enter_async_context(client(server, f"/v1/realtime?key={key}"))
        lists = [
            (await get(server, f"/v1/realtime/calls?key={key}")).json()["data"] for key in ("operator", "a")
        ]
    assert [[each["tenant"] for each in calls] for calls in lists] == [["a", "b", None], ["a"]]


GOOD = '# The GPUs.\n[workers.gpu-1]\nurl = "ws://:sesame@one:1"\n\n[workers.gpu-10]\n'


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("url = ws://two:1", "line 6"),
        ('url = "ws://two:1"\ndrian = true', "line 7: .*`drian`"),
        ('url = "ws://two:1"\ndrain = "yes"', "line 7: .*`drain`"),
        ('drain = true\nurl = "http://:sesame@two:1"', "line 7: .*give SCHEME"),
        ('url = "cascade"', "line 6: .*must be a URL"),
        ('url = "ws://ONE:1/"', "line 6: .*that of gpu-1"),
        ("drain = true", "line 5: .*`url`"),
        ('url = "ws://two:1"\n[worker.x]', "line 7: .*only"),
        ('url = "ws://two:1"\n[worker.x]\nurl = "ws://three:1"', "line 7: .*only"),
        ('url = "ws://two:1?slots=many"', "line 6: .*slots must be"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_its_line(tmp_path, rest, words):
    (file := tmp_path / "w").write_text(GOOD + rest, "utf-8-sig", newline="\r\n")
    with pytest.raises(UserError, match=words) as raised:
        Fleet([], file, lambda url: make_endpoint(url, LinkOptions()))
    assert "sesame" not in str(raised.value)
