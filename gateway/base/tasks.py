"""Ways to run things together, each with an owner."""

import asyncio
import math
import signal
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from gateway.base.errors import first_cause

Job = Coroutine[Any, Any, object]

TICK_S = 0.1


@asynccontextmanager
async def in_background(*jobs: Job) -> AsyncIterator[None]:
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
    """Run `jobs` until the first of them ends.

    Not a task group: before Python 3.13 that loses a cancellation which comes together with a failure.
    """
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        first, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in sorted(tasks, key=lambda task: task not in first):
        if not task.cancelled():
            task.result()


@asynccontextmanager
async def peer_timeout(seconds: float) -> AsyncIterator[None]:
    """A timeout for another process's answer. It counts ticks, so a stall of this process costs only one."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(TICK_S, tick, left - 1)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(TICK_S, tick, math.ceil(seconds / TICK_S) - 1)
        try:
            yield
        finally:
            timer.cancel()


class Alarm:
    """Rings at a time that may change at any moment."""

    def __init__(self) -> None:
        self._at = math.inf
        self._changed = asyncio.Event()

    def set(self, at: float) -> None:
        if at < self._at:  # For a later time, it is cheaper to ring too early.
            self._at = at
            self._changed.set()

    async def run(self, ring: Callable[[], None]) -> None:
        while True:
            self._changed.clear()
            try:
                # The event loop rounds times to the millisecond.
                async with asyncio.timeout(
                    None if self._at == math.inf else self._at - time.monotonic() + 0.001
                ):
                    await self._changed.wait()
            except TimeoutError:
                self._at = math.inf
                ring()


async def on_hangup(job: Callable[[], object]) -> None:
    """Run `job` on a thread after each SIGHUP."""
    received = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, received.set)
    while await received.wait():
        received.clear()
        await asyncio.to_thread(job)


def signals() -> "asyncio.Queue[signal.Signals]":
    """From now on, SIGINT and SIGTERM arrive in the queue."""
    received: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
    return received
