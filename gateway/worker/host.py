"""Runs one call on a model: requests in, answers out."""

import asyncio
import copy
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from duplex.contract import (
    Answer,
    Capabilities,
    Cue,
    Done,
    Failure,
    Open,
    Output,
    Prompt,
    Request,
    Stop,
    Summary,
    Transcript,
    Unit,
)
from duplex.errors import CallError
from duplex.model import Model
from gateway.base.errors import first_cause
from gateway.worker.envelope import Normaliser
from gateway.worker.metadata import EnvelopeError
from gateway.worker.model_thread import ModelThread

log = logging.getLogger(__name__)

# A gateway keeps far fewer than this in flight.
MAX_REQUESTS = 4096

Work = Open | Unit | Cue | Prompt


class Host:
    """Owns the epoch in the worker: output of an older one than the last `Stop` does not leave."""

    def __init__(
        self, model: Model, capabilities: Capabilities, answer: Callable[[Answer], Awaitable[None]]
    ) -> None:
        self._model = copy.copy(model)
        self._capabilities = capabilities
        self._answer = answer
        self._requests: asyncio.Queue[tuple[Work, float]] = asyncio.Queue(MAX_REQUESTS)
        self._listening, self._replying, self._summarising = ModelThread(), ModelThread(), ModelThread()
        self._normaliser = Normaliser(capabilities)
        self._reply: asyncio.Task[None] | None = None
        self._epoch = self._unit = 0
        self._context_tokens: int | None = None
        self._transcripts: dict[str, str] = {}
        self._newest_cue: Cue | None = None
        self._heard: Transcript | None = None  # Of the cue that is being handled.
        self._memo = ""

    async def submit(self, request: Request) -> None:
        """A `Stop` overtakes everything that is waiting."""
        if not isinstance(request, Stop):
            if isinstance(request, Cue) and request.kind != "started":
                self._newest_cue = request
            await self._requests.put((request, time.monotonic()))
            return
        self._epoch = request.epoch
        if self._reply:
            self._reply.cancel()

    async def run(self) -> None:
        """Until cancelled, or until the model raises, which ends this call and no other."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await self._serve(*await self._requests.get(), tasks)
        except ExceptionGroup as failures:
            await self._answer(_failure(first_cause(failures)))

    async def close(self) -> None:
        await self._replying.close()
        await self._summarising.close()
        try:
            await self._hook("close")
        except Exception:
            log.exception("the model failed to close a call")
        await self._listening.close()

    async def _hook(self, name: str, *arguments: object) -> None:
        if getattr(type(self._model), name) is not getattr(Model, name):  # The default needs no thread.
            await self._listening.call(getattr(self._model, name), *arguments)

    async def _serve(self, request: Work, arrived: float, tasks: asyncio.TaskGroup) -> None:
        match request:
            case Open():
                self._memo = request.memo
                await self._hook("open", request)
            case Unit():
                self._unit, started = request.index, time.monotonic()
                if request.force_listen:
                    self._normaliser.new_reply()
                await self._relay(self._listening, self._model.listen, request, self._normaliser)
                await self._answer(
                    Done(request.index, time.monotonic() - started, self._context_tokens, started - arrived)
                )
            case Cue() if not request.is_outdated_by(self._newest_cue):
                await self._cue(request)
            case Prompt(task="summarise"):
                tasks.create_task(self._summarise(request))
            case Prompt() if request.epoch >= self._epoch:
                self._reply = tasks.create_task(self._respond(request))

    async def _cue(self, cue: Cue) -> None:
        self._heard = None
        await self._relay(self._listening, self._model.cue, cue, self._normaliser)
        heard, features = self._heard, self._capabilities.features
        if heard:
            self._transcripts = dict([*self._transcripts.items(), (cue.item_id, heard.text)][-16:])
        # The gateway waits for the transcript of a turn-based model, so one is sent even if it is empty.
        if cue.kind == "committed":
            is_awaited = "transcription" in features and not self._capabilities.duplex
            if is_awaited or cue.item_id in self._transcripts:
                text = self._transcripts.get(cue.item_id, "")
                await self._answer(Transcript(cue.item_id, text, failure=heard.failure if heard else ""))
        elif (heard and heard.text) or (cue.kind == "paused" and "partial_transcripts" in features):
            heard = heard or Transcript("", "", failure="the model gave no transcript")
            await self._answer(replace(heard, item_id=cue.item_id, partial_to=cue.end))

    async def _respond(self, prompt: Prompt) -> None:
        # The gateway may have sent the prompt before it got the last turn's transcript.
        history = tuple(
            replace(turn, text=turn.text or self._transcripts.get(turn.id, "")) for turn in prompt.history
        )
        prompt = replace(prompt, history=history)
        try:
            await self._relay(self._replying, self._model.respond, prompt, Normaliser(self._capabilities))
        except CallError as refusal:
            await self._answer(Failure(refusal.code, refusal.message, prompt.epoch))
        else:
            await self._answer(Output(prompt.epoch, end_of_turn=True))

    async def _summarise(self, prompt: Prompt) -> None:
        texts = []
        try:
            outputs = self._summarising.stream(
                self._model.respond, prompt, Normaliser(self._capabilities).normalise
            )
            async with aclosing(outputs):
                async for output, _ in outputs:
                    texts.append(output.text)
                    if output.warning:
                        await self._answer(Output(prompt.epoch, warning=output.warning, unit=self._unit))
        except CallError as refusal:
            await self._answer(Summary("", refusal.message))
        else:
            await self._answer(Summary("".join(texts)))

    async def _relay(
        self,
        thread: ModelThread,
        method: Callable[..., object],
        request: Unit | Cue | Prompt,
        normaliser: Normaliser,
    ) -> None:
        unit = None if isinstance(request, Prompt) else self._unit
        convert = partial(normaliser.normalise, epoch=request.epoch, unit=unit)
        async with aclosing(thread.stream(method, request, convert)) as outputs:
            async for output, transcript in outputs:
                if transcript is not None and isinstance(request, Cue):
                    self._heard = replace(transcript, failure="" if transcript.text else output.warning)
                elif transcript and transcript.text:
                    await self._answer(transcript)
                self._context_tokens = (
                    output.metadata.get("usage", {}).get("context_tokens") or self._context_tokens
                )
                if isinstance(request, Prompt):
                    output = replace(output, end_of_turn=False)  # The reply ends when the generator does.
                if output.epoch < self._epoch:  # An interrupt silences speech, and nothing else.
                    output = Output(
                        output.epoch,
                        warning=output.warning,
                        speak_up=output.speak_up,
                        busy=output.busy,
                        memo=output.memo,
                    )
                if output.memo == self._memo:
                    output = replace(output, memo=None)
                if output != Output(output.epoch, rate=output.rate, unit=output.unit):
                    self._memo = self._memo if output.memo is None else output.memo
                    await self._answer(output)


def _failure(error: BaseException) -> Failure:
    if isinstance(error, CallError):
        return Failure(error.code, error.message)
    if isinstance(error, EnvelopeError):
        log.error("the model yielded a bad envelope: %s", error)
        return Failure("invalid_model_output", str(error))
    log.error("the model raised, which ends its call", exc_info=error)
    # The text of an exception may hold anything, so only its type leaves the worker.
    return Failure(
        "model_error", f"the model raised {type(error).__name__}; the worker's log has the details"
    )
