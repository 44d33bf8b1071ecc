import asyncio
import logging

import pytest
from hypothesis import settings

from gateway.models.echo import Echo
from tests.support.servers import SMALLEST_CASCADE, command, gateway_for

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_gateway_bugs(caplog):
    yield
    bugs = [
        r
        for r in caplog.get_records("call")
        if r.levelno >= logging.ERROR
        and r.name in ("gateway.call", "gateway.switchboard", "uvicorn.error", "asyncio")
    ]
    assert not bugs


@pytest.fixture
async def echo():
    """A gateway on an echo worker. It must leave no task behind."""
    before = asyncio.all_tasks()
    started, stop = asyncio.get_running_loop().create_future(), asyncio.Event()

    async def hold():  # Task groups must be left by the task that entered them.
        async with gateway_for(Echo()) as running:
            started.set_result(running)
            await stop.wait()

    holder = asyncio.create_task(hold())
    yield await started
    stop.set()
    await holder
    await asyncio.sleep(0.01)
    assert asyncio.all_tasks() - before <= {asyncio.current_task()}


@pytest.fixture(scope="module")
def cascade(tmp_path_factory):
    """The real models behind the real command. The first run downloads them."""
    with command(
        tmp_path_factory.mktemp("cascade"), "serve", "--worker", SMALLEST_CASCADE, timeout_s=600
    ) as server:
        yield server
