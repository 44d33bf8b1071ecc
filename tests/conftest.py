import asyncio
import gc
import logging

import pytest
from hypothesis import settings

from gateway.models.echo import Echo
from tests.support.hasty import SHORTER
from tests.support.servers import SMALLEST_CASCADE, command, gateway_for

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


WATCHED_LOGGERS = ("gateway", "duplex", "duplex_codecs", "uvicorn", "asyncio")


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """As `serve` does. A full collection of all that the tests import stalls every server in this process."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_logged_errors(caplog, request):
    """A test that causes an error on purpose names it with `@pytest.mark.logs_error("some of its words")`."""
    yield
    expected = [words for mark in request.node.iter_markers("logs_error") for words in mark.args]
    errors = [
        record.getMessage()
        for record in caplog.get_records("call")
        if record.levelno >= logging.ERROR and record.name.partition(".")[0] in WATCHED_LOGGERS
    ]
    assert not [error for error in errors if not any(words in error for words in expected)]


@pytest.fixture(autouse=True)
def own_state_folder(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture
def hasty_bills(monkeypatch):
    for change in SHORTER:
        monkeypatch.setattr(*change)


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
