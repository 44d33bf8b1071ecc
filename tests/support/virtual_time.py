"""An event loop whose clock steps straight to the next timer."""

import asyncio
import selectors
from contextlib import contextmanager
from unittest import mock


class _Stepping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and none has a deadline"
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor, function, *arguments):
        """A thread would finish at a moment that the stepped clock knows nothing of."""

        async def run():
            return function(*arguments)

        return self.create_task(run())


@contextmanager
def stepped_runner():
    clock = _Stepping()
    with (
        mock.patch("time.monotonic", lambda: clock.now),
        asyncio.Runner(loop_factory=lambda: _Loop(clock)) as runner,
    ):
        yield runner


def run_stepped(job):
    with stepped_runner() as runner:
        return runner.run(job)
