import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from gateway.errors import first_cause

Job = Coroutine[Any, Any, object]


@asynccontextmanager
async def beside(*jobs: Job) -> AsyncIterator[None]:
    """Run `jobs` for as long as the block does. The first failure ends all and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as failures:
        cause = first_cause(failures)
        raise cause from cause.__cause__


async def race(*jobs: Job) -> None:
    """Run `jobs` until the first of them ends."""
    finished = asyncio.Event()

    async def run(job: Job) -> None:
        await job
        finished.set()

    try:
        async with beside(*map(run, jobs)):
            await finished.wait()
    finally:
        for job in jobs:
            job.close()  # It may have been cancelled before it could start.
