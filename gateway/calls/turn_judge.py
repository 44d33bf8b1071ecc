"""Runs the turn model for every call, off the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from duplex.effects import JudgeTurn
from duplex.events import TurnJudged
from gateway.models.smart_turn import SmartTurn

log = logging.getLogger(__name__)

# After this long, a verdict would no longer shorten the wait for the end of the turn.
LATE_S = 1.0

# With a thread of its own, many pauses at once delay only other verdicts. Each call has at most one job here.
_thread = ThreadPoolExecutor(1, "turn-model")


class TurnModel:
    """It is fetched when it is first wanted. Until it is there, turns are judged without it."""

    def __init__(self, name: str) -> None:
        self.loaded: SmartTurn | None = None
        self._name = name
        # A daemon, because a download must not hold up the gateway's exit.
        self._loader = threading.Thread(target=self._load, daemon=True)

    def want(self) -> None:
        if self._name and self._loader.ident is None:
            self._loader.start()

    def _load(self) -> None:
        try:
            self.loaded = SmartTurn(self._name)
        except Exception as error:  # The hub's and onnxruntime's errors share no narrower base.
            log.warning(
                "cannot load the turn model %s (%s), so semantic_vad goes by the transcript and a longer "
                "wait; give --turn-model a local copy",
                self._name,
                type(error).__name__,
            )


class TurnJudge:
    """One call's questions to the model, one at a time. Only the newest is worth an answer."""

    def __init__(self, model: TurnModel) -> None:
        self.model = model
        self._waiting: asyncio.Queue[tuple[JudgeTurn, float]] = asyncio.Queue(1)
        self._wanted: JudgeTurn | None = None

    def ask(self, request: JudgeTurn) -> None:
        if self._waiting.full():
            self._waiting.get_nowait()
        self._wanted = request
        self._waiting.put_nowait((request, time.monotonic() + LATE_S))

    def drop(self) -> None:
        self._wanted = None

    async def run(self, answer: Callable[[TurnJudged], None]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            request, late_at = await self._waiting.get()
            answer(
                TurnJudged(request.end, await loop.run_in_executor(_thread, self._judge, request, late_at))
            )

    def _judge(self, request: JudgeTurn, late_at: float) -> float | None:
        model, is_wanted = self.model.loaded, request is self._wanted and time.monotonic() < late_at
        return model.probability(request.pcm) if model and is_wanted else None
