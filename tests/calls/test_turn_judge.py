"""The turn model when many callers pause at once."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest

from duplex.effects import JudgeTurn
from gateway.base.tasks import in_background
from gateway.calls import turn_judge
from gateway.calls.turn_judge import TurnJudge
from tests.support.servers import until


@pytest.mark.parametrize("why", ["late", "dropped"])
async def test_it_holds_up_no_other_work_and_skips_verdicts_that_are_of_no_use(monkeypatch, why):
    entered, release, verdicts, clock = threading.Event(), threading.Event(), [], [time.monotonic()]
    monkeypatch.setattr(turn_judge, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def probability(pcm):
        entered.set()
        release.wait(30)
        return 0.9

    judges = [TurnJudge(SimpleNamespace(loaded=SimpleNamespace(probability=probability))) for _ in range(60)]
    async with in_background(*(judge.run(verdicts.append) for judge in judges)):
        for judge in judges:
            judge.ask(JudgeTurn(b"", 0))
        await until(entered.is_set)
        assert await asyncio.to_thread(list, verdicts) == []  # The default threads are free.
        if why == "late":
            clock[0] += turn_judge.LATE_S + 1
        else:
            for judge in judges:
                judge.drop()
        release.set()
        await until(lambda: len(verdicts) == 60)
    assert [verdict.probability for verdict in verdicts] == [0.9] + [None] * 59
