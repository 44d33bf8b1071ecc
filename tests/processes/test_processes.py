"""The same faults with real processes and real signals."""

import asyncio
import signal
from contextlib import ExitStack

import httpx
import psutil
import pytest

from gateway.recording.reader import read_recording
from tests.support.clients import client
from tests.support.media import level
from tests.support.servers import command, gateway, until

SECONDS = [level(n + 1) for n in range(6)]


def gone(processes):
    try:
        return all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes)
    except psutil.NoSuchProcess:
        return False


async def converse_across(call, fault):
    await call.configure(instructions="Be kind.")
    await call.append(b"".join(SECONDS[:2]))
    for _ in range(2):
        await call.next("response.output_audio.delta")
    fault()
    await call.append(b"".join(SECONDS[2:]))
    while len(call.audio()) < 32_000 * len(SECONDS):
        await call.next("response.output_audio.delta", timeout_s=60)
    await call.finish()
    assert call.audio() == b"".join(SECONDS) and not call.errors() and "worker_lost" in call.warnings()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_call_moves_to_another_worker_with_every_sample(tmp_path, fault):
    with ExitStack() as stack:
        workers = [stack.enter_context(command(tmp_path, "worker", "--model", "echo")) for _ in range(2)]
        async with gateway(*(worker.url for worker in workers)) as server:
            await until(lambda: server.registry.pool.groups[""].slots == 2000)
            async with client(server) as call:
                (running,) = server.registry.calls.values()
                (serving,) = (
                    worker for worker in workers if worker.url == running._worker.lease.ticket.worker
                )
                await converse_across(call, lambda: serving.send_signal(fault))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_call_waits_for_its_restarted_child(tmp_path, fault):
    with command(tmp_path, "serve", "--worker", "echo") as server:
        (child,) = psutil.Process(server.pid).children()
        async with client(server) as call:
            await converse_across(call, lambda: child.send_signal(fault))
        assert gone([child])


@pytest.mark.parametrize("processes", [1, 2])
async def test_sigterm_lets_every_call_finish_and_closes_its_recording(tmp_path, processes):
    flags = ["--worker", "echo", "--record", tmp_path / "calls", "--processes", processes]
    with command(tmp_path, "serve", *flags) as server:
        family = psutil.Process(server.pid).children()
        async with client(server) as first, client(server) as second:
            await second.configure()
            server.terminate()
            for call in (first, second):
                assert (await call.next("gateway.warning"))["code"] == "server_draining"
            if processes == 1:  # A sibling with no call has left already.
                assert httpx.get(f"{server.http}/readyz").status_code == 503
                async with client(server, first=None) as late:
                    await late.rest()
                assert late.errors() == ["server_draining"]
            await first.finish()
            await asyncio.sleep(0.5)
            await second.append(level(7))
            await second.finish()
        assert second.audio() == level(7) and server.wait(20) == 0
    await until(lambda: gone(family))
    endings = [list(read_recording(file))[-1][1].fields for file in (tmp_path / "calls").iterdir()]
    assert endings == [{"reason": "client_closed"}] * 2 and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_ctrl_c_or_the_drain_deadline_ends_the_calls_by_name(tmp_path, stop):
    drain_s = 600 if stop == signal.SIGINT else 0.3
    with command(tmp_path, "serve", "--worker", "echo", "--drain-timeout", drain_s) as server:
        async with client(server) as call:
            server.send_signal(stop)
            assert (await call.next("session.closed"))["reason"] == "server_shutdown"
        assert server.wait(20) == 0 and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("processes", [1, 2])
async def test_a_killed_gateway_leaves_no_child(tmp_path, processes):
    with command(tmp_path, "serve", "--worker", "echo", "--processes", processes) as server:
        family = psutil.Process(server.pid).children()
        server.kill()
        await until(lambda: gone(family))
    assert len(family) >= processes
