"""An event loop whose clock steps straight to the next timer."""

import asyncio
import selectors
from unittest import mock


class _Stepping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and none has a deadline"
        self.now += timeout
        return []


def run_stepped(job):
    clock = _Stepping()
    with (
        mock.patch("time.monotonic", lambda: clock.now),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner,
    ):
        return runner.run(job)
